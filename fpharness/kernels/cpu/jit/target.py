"""What the kernels are compiled for: this CPU's vectors, torch's threads, and plain arrays."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.torch_compat import LIBRARY_PATH, has_storage

CPU_FEATURES: dict[str, Any] = dict(torch.cpu.get_capabilities()) if hasattr(torch.cpu, "get_capabilities") else {}
CPU_VECTORS = torch.backends.cpu.get_cpu_capability()
if CPU_VECTORS != "AVX512":  # as after ATEN_CPU_CAPABILITY=avx2
    CPU_FEATURES = {name: value for name, value in CPU_FEATURES.items() if not name.startswith(("avx512", "amx"))}
LANES = 16 if CPU_VECTORS == "AVX512" else 8  # FP32 values in a vector
_CLASSES = (Tensor, nn.Parameter)


class OpenMP:
    """The way to torch's own threads. A second pool would fight those for the cores, as they spin idly."""

    def __init__(self) -> None:
        library = ctypes.CDLL(LIBRARY_PATH)
        self.run, self.run.restype = library.GOMP_parallel, None
        self.run.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
        names = ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")  # for a kernel to call
        self.addresses = {name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value for name in names}


openmp = cache(OpenMP)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an array in the CPU's memory. A sparse tensor has no storage, and nor has one of vmap's."""
    return type(tensor) in _CLASSES and tensor.is_cpu and has_storage(tensor)
