"""``advise`` for a translation run: how few bits each of its layers needs."""
