"""What may be wrong with a corpus that was read rightly."""
