"""Reads a comparison's run folders, and builds ``comparison.json`` from them. Start at ``metrics.py``."""
