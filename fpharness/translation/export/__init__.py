"""Writing a run's model for another runtime."""
