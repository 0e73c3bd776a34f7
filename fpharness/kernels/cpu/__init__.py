"""Fused CPU kernels, which are compiled on first use. Read ``jit/language.py`` first, to see how one is written.

Each kernel has a reference in plain torch, next to the code that calls it. ``availability.py`` chooses between the two.
"""
