"""What the kernels are compiled for: this CPU's vector instructions, torch's threads, and dense CPU tensors."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.torch_compat import LIBRARY_PATH, has_storage

CPU_FEATURES: dict[str, Any] = dict(torch.cpu.get_capabilities()) if hasattr(torch.cpu, "get_capabilities") else {}
CPU_VECTORS = torch.backends.cpu.get_cpu_capability()
if CPU_VECTORS != "AVX512":  # the CPU may have AVX-512 even so, if ATEN_CPU_CAPABILITY=avx2 has turned it off
    CPU_FEATURES = {name: value for name, value in CPU_FEATURES.items() if not name.startswith(("avx512", "amx"))}
LANES = 16 if CPU_VECTORS == "AVX512" else 8  # FP32 values in a vector
_CLASSES = (Tensor, nn.Parameter)


class OpenMP:
    """The OpenMP runtime that torch has loaded. Its idle threads spin, so a second pool would compete with them."""

    def __init__(self) -> None:
        library = ctypes.CDLL(LIBRARY_PATH)
        self.run, self.run.restype = library.GOMP_parallel, None
        self.run.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
        names = ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")  # called from generated code
        self.addresses = {name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value for name in names}


openmp = cache(OpenMP)


def is_plain(tensor: Tensor) -> bool:
    """Return True for an ordinary CPU tensor. Sparse tensors and vmap's batched tensors have no storage."""
    return type(tensor) in _CLASSES and tensor.is_cpu and has_storage(tensor)
