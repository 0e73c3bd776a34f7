"""Readers: from a file in any format to pairs."""
