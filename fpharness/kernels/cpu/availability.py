"""Decides whether a call can use the fused CPU kernels, or must fall back to torch."""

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
from fpharness.torch_compat import forward_ad_is_active, functorch_is_active, without_function_modes

SWITCH = "FPHARNESS_KERNELS"
_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8)


def _why_unavailable() -> str | None:
    if platform.system() != "Linux" or CPU_VECTORS not in ("AVX2", "AVX512"):
        return "they need Linux, and an x86 CPU with AVX2"
    if torch_compat.missing:
        return f"this torch lacks {torch_compat.missing[0]}"
    try:
        import_module("llvmlite.binding")
        openmp()
    except (ImportError, OSError):
        return "llvmlite cannot be loaded. Install it with `pip install llvmlite`"
    except AttributeError:
        return "this build of torch has no OpenMP"
    return None


@cache
def available() -> bool:
    if os.environ.get(SWITCH) == "torch":
        return False
    if reason := _why_unavailable():
        logging.getLogger(NOTICES).warning(
            f"Running on torch's own kernels, which is slower. The fused CPU kernels are off because {reason}. "
            f"Set {SWITCH}=torch to hide this message."
        )
    return reason is None


def is_transformed() -> bool:
    """Return True under ``jit.trace``, a ``torch.func`` transform or forward-mode AD, which must see every operator."""
    return torch.jit.is_tracing() or functorch_is_active() or forward_ad_is_active()


def fusable(*tensors: Tensor | None) -> bool:
    """Return True if a kernel may read these tensors' memory directly, bypassing torch's dispatcher."""
    if torch.compiler.is_compiling() or under_foreign_mode() or is_transformed():
        return False
    with without_function_modes():  # a TorchFunctionMode would be called for each attribute below
        for tensor in tensors:
            if tensor is not None and not (is_plain(tensor) and tensor.dtype in _TYPES and tensor.numel()):
                return False
    return available()
