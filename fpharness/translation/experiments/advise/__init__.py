"""``advise``: how few bits each layer of a trained run needs."""
