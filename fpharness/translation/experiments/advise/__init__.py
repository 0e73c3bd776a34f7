"""``advise`` for a translation run, which finds the lowest precision that each layer can use."""
