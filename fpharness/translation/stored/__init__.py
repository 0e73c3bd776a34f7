"""A trained run's folder: making it, opening it, and what it may be trusted with."""
