"""The writers for each export format."""
