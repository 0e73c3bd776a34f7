"""``Run``: the run folder, the verdict and the advice for a loop of one's own."""
