"""The loop, the trainer and the parallel strategies."""
