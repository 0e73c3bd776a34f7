"""Questions that are answered by making or reading runs."""
