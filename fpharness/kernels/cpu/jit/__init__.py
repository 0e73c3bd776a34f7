"""The small JIT compiler behind the CPU kernels. The only other part of fpharness that it uses is ``torch_compat``."""
