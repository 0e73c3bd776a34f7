"""The wrappers that train a model in a chosen precision. Start with ``update.py``."""
