"""Exporting a run's precision plan, so that torchao can train under it on a GPU."""
