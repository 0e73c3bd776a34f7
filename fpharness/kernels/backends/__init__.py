"""The matmul back ends, one in each file, and what the hardware supports."""
