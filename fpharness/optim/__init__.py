"""Optimizers, learning-rate schedules, and the rules by which a wrapper steps an optimizer."""
