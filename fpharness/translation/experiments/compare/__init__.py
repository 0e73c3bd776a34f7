"""``compare``: training a recipe in several arms."""
