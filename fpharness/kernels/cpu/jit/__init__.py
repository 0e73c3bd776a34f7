"""The small compiler that the CPU kernels are written for. It imports nothing of fpharness but ``torch_compat``."""
