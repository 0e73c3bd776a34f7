"""The back end for a CPU with AVX2 or AVX-512: our own product, in ``cpu/gemm.py``."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from fpharness.kernels.backends import hardware, native
from fpharness.kernels.cpu import gemm as kernel
from fpharness.kernels.cpu.availability import fusable
from fpharness.numerics.operands import Operand
from fpharness.torch_compat import function_modes_enabled

_BF16_UNIT, _INT8_UNIT = (bool(hardware.CPU_FEATURES.get(name)) for name in ("avx512_bf16", "avx512_vnni"))
_AMX = bool(hardware.CPU_FEATURES.get("amx_bf16"))
_FEWEST_IN_FP32 = 2**20  # multiplications. With fewer, torch is done before we have begun


def _unit(left: torch.dtype, right: torch.dtype) -> torch.dtype:
    if left == right == torch.bfloat16 and _BF16_UNIT and hardware.CPU_HALF_INSTRUCTIONS[left]:
        return left
    return left if left == right == torch.int8 and _INT8_UNIT else torch.float32


def suits(left: Operand, right: Operand, dtype: torch.dtype) -> bool:
    for_intel = not hardware.CPU_IS_AMD and (dtype == torch.float32 or _AMX)  # its libraries serve its CPUs well
    small = dtype == torch.float32 and left.elements.numel() * right.elements.shape[1] < _FEWEST_IN_FP32
    if (for_intel or small) and right.packed is None and native.on_units(left, right, dtype):
        return False
    return dtype != torch.float64 and fusable(left.elements, right.elements)


def prepared(right: Operand) -> Operand:
    """For many products with left operands of its own type."""
    if not fusable(right.elements):
        return right
    return replace(right, packed=kernel.pack(right.elements, _unit(right.elements.dtype, right.elements.dtype)))


def _product(left: Operand, right: Operand, bias: Tensor | None, result: torch.dtype | Tensor) -> Tensor:
    unit = _unit(left.elements.dtype, right.elements.dtype)
    source = right.packed if right.packed is not None and right.packed.unit == unit else right.elements
    return kernel.matmul(left.elements, source, unit, result, bias, left.scales, right.scales)


def matmul(left: Operand, right: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if function_modes_enabled():  # as torch's own functions do, so that a watch sees the result
        return handle_torch_function(matmul, (left.elements,), left, right, bias, dtype)
    return _product(left, right, bias, dtype)


def add_matmul(total: Tensor, left: Operand, right: Operand) -> None:
    if total.is_contiguous() and left.scales is None and right.scales is None:
        _product(left, right, None, total)
    else:
        total.add_(_product(left, right, None, total.dtype))
