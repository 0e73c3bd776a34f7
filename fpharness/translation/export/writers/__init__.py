"""Writing a model in each serving format."""
