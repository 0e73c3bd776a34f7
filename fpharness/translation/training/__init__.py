"""Training a translation model from a recipe. Start at ``session.py``, which calls ``loop.py`` and ``trainer.py``."""
