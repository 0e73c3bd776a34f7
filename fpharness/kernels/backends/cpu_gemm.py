"""The back end for CPUs with AVX2 or AVX-512. It calls our own matmul, in ``cpu/gemm.py``."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from fpharness.kernels.backends import hardware, native
from fpharness.kernels.cpu import gemm as kernel
from fpharness.kernels.cpu.availability import fusable
from fpharness.numerics.operands import Operand
from fpharness.torch_compat import function_modes_enabled

_HAS_BF16, _HAS_INT8 = (bool(hardware.CPU_FEATURES.get(name)) for name in ("avx512_bf16", "avx512_vnni"))
_HAS_AMX = bool(hardware.CPU_FEATURES.get("amx_bf16"))
# An FP32 matmul with fewer multiplications than this is faster in torch, because of our kernel's launch overhead.
_FEWEST_IN_FP32 = 2**20


def _instruction_type(left: torch.dtype, right: torch.dtype) -> torch.dtype:
    if left == right == torch.bfloat16 and _HAS_BF16 and hardware.CPU_HALF_INSTRUCTIONS[left]:
        return left
    return left if left == right == torch.int8 and _HAS_INT8 else torch.float32


def suits(left: Operand, right: Operand, dtype: torch.dtype) -> bool:
    intel_is_faster = not hardware.CPU_IS_AMD and (dtype == torch.float32 or _HAS_AMX)  # MKL and oneDNN are fast there
    small = dtype == torch.float32 and left.elements.numel() * right.elements.shape[1] < _FEWEST_IN_FP32
    if (intel_is_faster or small) and right.packed is None and native.is_direct(left, right, dtype):
        return False
    return dtype != torch.float64 and fusable(left.elements, right.elements)


def prepared(right: Operand) -> Operand:
    """Prepack the operand for use in many matmuls. Their left operands should have the same dtype as this one."""
    if not fusable(right.elements):
        return right
    dtype = _instruction_type(right.elements.dtype, right.elements.dtype)
    return replace(right, packed=kernel.pack(right.elements, dtype))


def _matmul(left: Operand, right: Operand, bias: Tensor | None, result: torch.dtype | Tensor) -> Tensor:
    dtype = _instruction_type(left.elements.dtype, right.elements.dtype)
    source = right.packed if right.packed is not None and right.packed.dtype == dtype else right.elements
    return kernel.matmul(left.elements, source, dtype, result, bias, left.scales, right.scales)


def matmul(left: Operand, right: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if function_modes_enabled():  # let a TorchFunctionMode see this call, as it sees torch's own
        return handle_torch_function(matmul, (left.elements,), left, right, bias, dtype)
    return _matmul(left, right, bias, dtype)


def add_matmul(total: Tensor, left: Operand, right: Operand) -> None:
    if total.is_contiguous() and left.scales is None and right.scales is None:
        _matmul(left, right, None, total)
    else:
        total.add_(_matmul(left, right, None, total.dtype))
