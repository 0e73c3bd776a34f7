"""Fused kernels for a CPU, compiled as they are first used. Each has a plain torch twin in the package above."""
