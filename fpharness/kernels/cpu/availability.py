"""Whether a call may use the CPU kernels."""

import logging
import os
import platform
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from fpharness import torch_compat
from fpharness.kernels.cpu.jit.target import CPU_VECTORS, is_plain, openmp
from fpharness.kernels.dispatch.passive import under_foreign_mode
from fpharness.observer import NOTICES
from fpharness.torch_compat import (
    forward_ad_is_active,
    functorch_is_active,
    without_function_modes,
)

SWITCH = "FPHARNESS_KERNELS"
_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8)


def _obstacle() -> str | None:
    if platform.system() != "Linux" or CPU_VECTORS not in ("AVX2", "AVX512"):
        return "they need Linux, and an x86 CPU with AVX2"
    if torch_compat.missing:
        return f"this torch lacks {torch_compat.missing[0]}"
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
    return torch.jit.is_tracing() or functorch_is_active() or forward_ad_is_active()


def fusable(*tensors: Tensor | None) -> bool:
    """Whether a kernel may read these tensors' memory, out of torch's sight."""
    if torch.compiler.is_compiling() or under_foreign_mode() or is_transformed():
        return False
    with without_function_modes():  # a scope would be called for each of these questions
        for tensor in tensors:
            if tensor is not None and not (is_plain(tensor) and tensor.dtype in _TYPES and tensor.numel()):
                return False
    return available()
