"""Search and scoring."""
