"""Decide which columns of a table hold the source and the target. Nothing here depends on the file format."""
