"""Gathering the facts that a verdict needs, while a run trains. ``run/evidence.py`` has their fields."""
