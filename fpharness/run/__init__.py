"""``Run``, which writes the run folder for any training loop, with its events, evidence and alerts."""
