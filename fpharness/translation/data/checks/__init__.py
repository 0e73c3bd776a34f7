"""Look for problems in a corpus that was read correctly."""
