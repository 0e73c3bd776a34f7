"""Shows a comparison as a table, a figure or one HTML page."""
