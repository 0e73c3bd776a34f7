"""Which formats a device can multiply natively.

We go by the device's capabilities, and never time it. Timings vary, and a resumed run must round as it did before.
"""

import torch

from fpharness.errors import InputError
from fpharness.kernels.cpu.jit.target import CPU_FEATURES
from fpharness.numerics.formats import BFLOAT16, E4M3, E5M2, INT8, Format
from fpharness.numerics.modes import MODES
from fpharness.numerics.plans import Plan
from fpharness.numerics.tensors import HALF_TYPES
from fpharness.torch_compat import constant_when_compiled

CPU_HALF_INSTRUCTIONS = {
    torch.float16: bool(CPU_FEATURES.get("amx_fp16")),
    torch.bfloat16: bool(CPU_FEATURES.get("amx_bf16") or CPU_FEATURES.get("avx512_bf16")),
}
CPU_IS_AMD = "AMD" in CPU_FEATURES.get("cpu_name", "")
CPU_TYPES = {"cpu"}
_MIN_CAPABILITY: dict[Format | None, int] = {E4M3: 89, E5M2: 89, INT8: 80}


def is_accelerator(device: torch.device) -> bool:
    """Return True for a device on which each operation costs a kernel launch.

    On such a device, a few large operations are faster than many cache-sized ones.
    """
    return device.type not in CPU_TYPES


def has_half_hardware(device_type: str, dtype: torch.dtype) -> bool:
    """Return True if matmuls in the half type ``dtype`` are faster than FP32 ones."""
    return device_type != "cpu" or CPU_HALF_INSTRUCTIONS[dtype]


@constant_when_compiled
def _capability(device: torch.device) -> int:
    """Return a CUDA GPU's compute capability as one number, such as 89 for 8.9."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def has_quantized_hardware(device: torch.device, element: Format | None) -> bool:
    """Return True if the GPU has tensor cores for ``element``.

    An AMD GPU always gets False, and emulates the format, because its FP8 formats are different.
    """
    if device.type != "cuda" or torch.version.hip or element not in _MIN_CAPABILITY:
        return False
    return _capability(device) >= _MIN_CAPABILITY[element]


def native_quantized_modes(device: torch.device) -> list[str]:
    """Return the quantized modes that run on this GPU's tensor cores. We always emulate the block-scaled ones."""
    return [
        name
        for name, mode in MODES.items()
        if (scaling := mode.roles.scaling)
        and isinstance(scaling.group, str)
        and has_quantized_hardware(device, mode.roles.inputs)
    ]


def unit_type(device_type: str, dtype: torch.dtype) -> torch.dtype:
    """Return the type in which the device multiplies values of ``dtype`` fastest."""
    return torch.float32 if dtype in HALF_TYPES and not has_half_hardware(device_type, dtype) else dtype


def check_device(plan: Plan, device: torch.device) -> None:
    ampere = device.type == "cuda" and _capability(device) >= 80
    for mode in plan.modes:
        if mode.tf32 and not ampere:
            raise InputError(f"tf32 needs a CUDA GPU of the Ampere generation or later, not {device}. Use fp32 here.")
        if mode.compute == BFLOAT16 and device.type == "cuda" and not ampere:
            raise InputError(f"{mode.name} needs a GPU of the Ampere generation or later. Use fp16 or amp on this one.")
