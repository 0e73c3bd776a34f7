"""Which columns of a table hold the source and the target."""
