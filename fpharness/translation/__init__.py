"""Translation: the models, their data and recipes, and how they are trained, searched and exported."""
