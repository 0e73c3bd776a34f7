"""Recipes: the TOML files that describe a translation run, from its corpus to its scoring."""
