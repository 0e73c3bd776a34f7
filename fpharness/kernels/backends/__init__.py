"""The ways to multiply, one in each file, and what the hardware has."""
