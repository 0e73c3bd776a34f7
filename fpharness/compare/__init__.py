"""Training a model in several precisions, and judging each against a baseline. Start reading at ``comparison.py``."""
