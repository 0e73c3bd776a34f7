"""Read a file of any supported format as sentence pairs. Start at ``readers.py``."""
