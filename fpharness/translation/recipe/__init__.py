"""The schema of a recipe, and its files."""
