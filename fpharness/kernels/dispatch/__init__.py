"""Runs unmodified torch code in a precision mode, by intercepting its calls. Start with ``scope.py``."""
