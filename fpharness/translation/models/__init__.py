"""Translation models and their loss."""
