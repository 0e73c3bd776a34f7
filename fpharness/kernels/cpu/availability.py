"""What the kernels are compiled for, and whether a call may use them."""

import ctypes
import logging
import os
import platform
from functools import cache
from importlib import import_module

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction, _has_storage
from torch.autograd import forward_ad

from fpharness.kernels.backends.hardware import CPU_VECTORS
from fpharness.observer import NOTICES

LANES = 16 if CPU_VECTORS == "AVX512" else 8  # FP32 values in a vector
SWITCH = "FPHARNESS_KERNELS"
_CLASSES = (Tensor, nn.Parameter)
_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8)


class OpenMP:
    """The way to torch's own threads. A second pool would fight those for the cores, as they spin idly."""

    def __init__(self) -> None:
        library = ctypes.CDLL(torch._C.__file__)
        self.run, self.run.restype = library.GOMP_parallel, None
        self.run.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
        names = ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")  # for a kernel to call
        self.addresses = {name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value for name in names}


openmp = cache(OpenMP)


def _obstacle() -> str | None:
    if platform.system() != "Linux" or CPU_VECTORS not in ("AVX2", "AVX512"):
        return "they need Linux, and an x86 CPU with AVX2"
    try:
        import_module("llvmlite.binding")
        openmp()
    except (ImportError, OSError):
        return "llvmlite cannot be loaded. `pip install llvmlite` brings them back"
    except AttributeError:
        return "this build of torch has no OpenMP"
    return None


@cache
def available() -> bool:
    if os.environ.get(SWITCH) == "torch":
        return False
    if obstacle := _obstacle():
        logging.getLogger(NOTICES).warning(
            "Running on torch's own kernels, which is slower: the fused ones are off, because %s. "
            "Set %s=torch to hide this.",
            obstacle,
            SWITCH,
        )
    return obstacle is None


def is_transformed() -> bool:
    """Whether torch is following the arithmetic for a purpose of its own, as for vmap or a trace."""
    return torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an array in the CPU's memory. A sparse tensor has no storage, and nor has one of vmap's."""
    return type(tensor) in _CLASSES and tensor.is_cpu and _has_storage(tensor)


def fusable(*tensors: Tensor | None) -> bool:
    """Whether a kernel may read these tensors' memory, out of torch's sight."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or is_transformed():
        return False
    with DisableTorchFunction():  # a scope would be called for each of these questions
        for tensor in tensors:
            if tensor is not None and not (is_plain(tensor) and tensor.dtype in _TYPES and tensor.numel()):
                return False
    return available()
