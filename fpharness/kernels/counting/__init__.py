"""Counts the FLOPs of matmuls and convolutions by the format that they ran in."""
