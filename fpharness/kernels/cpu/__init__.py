"""Fused kernels for a CPU, compiled as they are first used. Each has a plain torch reference in the package above."""
