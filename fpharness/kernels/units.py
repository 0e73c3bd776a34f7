"""Which types a device multiplies natively.

We ask the device and never time it: a timing would vary by run, and a resumed run must round as it did before.
"""

from typing import Any

import torch

from fpharness.errors import InputError
from fpharness.numerics.formats import BFLOAT16
from fpharness.numerics.plans import Plan
from fpharness.numerics.tensors import HALF_TYPES

CPU_FEATURES: dict[str, Any] = dict(torch.cpu.get_capabilities()) if hasattr(torch.cpu, "get_capabilities") else {}
CPU_HALF_UNITS = {
    torch.float16: bool(CPU_FEATURES.get("amx_fp16")),
    torch.bfloat16: bool(CPU_FEATURES.get("amx_bf16") or CPU_FEATURES.get("avx512_bf16")),
}
CPU_TYPES = {"cpu"}


def is_accelerator(device: torch.device) -> bool:
    """There, each operation costs a launch, so few large ones beat many that fit a cache."""
    return device.type not in CPU_TYPES


def has_half_units(device_type: str, dtype: torch.dtype) -> bool:
    """Whether native products in the half type ``dtype`` beat FP32 ones."""
    return device_type != "cpu" or CPU_HALF_UNITS[dtype]


def unit_type(device_type: str, dtype: torch.dtype) -> torch.dtype:
    """The type in which the device multiplies values of ``dtype`` fastest."""
    return torch.float32 if dtype in HALF_TYPES and not has_half_units(device_type, dtype) else dtype


def check_device(plan: Plan, device: torch.device) -> None:
    ampere = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    for mode in plan.modes:
        if mode.tf32 and not ampere:
            raise InputError(f"tf32 needs a CUDA GPU of the Ampere generation or later, not {device}. Use fp32 here.")
        if mode.compute == BFLOAT16 and device.type == "cuda" and not ampere:
            raise InputError(f"{mode.name} needs a GPU of the Ampere generation or later. Use fp16 or amp on this one.")
