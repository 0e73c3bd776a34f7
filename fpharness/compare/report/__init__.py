"""Showing a comparison: as a table, and as one HTML page."""
