"""Gathering the facts that a verdict needs while a run trains. ``run/files/evidence.py`` has their fields."""
