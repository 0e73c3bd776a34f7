"""Comparing a user's own training script: each job runs their command, which opens a ``Run``."""
