"""The FLOPs of each ATen operator that multiplies matrices. A multiply-add counts as two."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from fpharness.torch_compat import stored_values

# A formula takes an operator's result and arguments, and returns its FLOPs and the operands that it multiplies.
Formula = Callable[..., tuple[int, list[Tensor]]]


def _matmul(left_index: int, result: Tensor, *args: Any) -> tuple[int, list[Tensor]]:
    left, right = args[left_index : left_index + 2]
    return 2 * stored_values(left) * (right.size(-1) if right.dim() > 1 else 1), [left, right]


def _linear(result: Tensor, inputs: Tensor, weight: Tensor, *args: Any) -> tuple[int, list[Tensor]]:
    return 2 * result.numel() * weight.size(-1), [inputs, weight]


def _convolution(result: Tensor, inputs: Tensor, weight: Tensor, *args: Any) -> tuple[int, list[Tensor]]:
    transposed = args[4]
    return 2 * (inputs if transposed else result).numel() * weight.shape[1:].numel(), [inputs, weight]


def _attention(result: Any, queries: Tensor, keys: Tensor, *args: Any) -> tuple[int, list[Tensor]]:
    return 4 * queries.numel() * keys.size(-2), [queries]


def _recurrent(inputs: Tensor, weights: list[Tensor]) -> tuple[int, list[Tensor]]:
    matrices = [weight for weight in weights if weight.dim() > 1]
    return 2 * inputs.shape[:-1].numel() * sum(matrix.numel() for matrix in matrices), [inputs, *matrices]


def _bilinear(result: Tensor, *args: Any) -> tuple[int, list[Tensor]]:
    return 2 * len(args[0]) * max(operand.numel() for operand in args[1:3]), list(args[:3])


_MATMULS = "mm bmm mv dot vdot _int_mm _scaled_mm _grouped_mm _scaled_grouped_mm"
_MATMULS_WITH_BIAS = "addmm addmm_ baddbmm baddbmm_ addbmm addbmm_ addmv addmv_ _addmm_activation _sparse_addmm"
_ATTENTION = "flash_attention flash_attention_for_cpu efficient_attention cudnn_attention attention_math_for_mps"
FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(_MATMULS.split(), partial(_matmul, 0)),
    **dict.fromkeys(_MATMULS_WITH_BIAS.split(), partial(_matmul, 1)),
    **{f"_scaled_dot_product_{name}": _attention for name in _ATTENTION.split()},
    "flex_attention": _attention,
    "linear": _linear,  # Apple's MPS has a kernel for it. Other devices turn it into addmm
    "convolution": _convolution,
    "_convolution": _convolution,
    "_trilinear": _bilinear,
    "mkldnn_rnn_layer": lambda result, inputs, *args: _recurrent(inputs, list(args[:2])),
    "_cudnn_rnn": lambda result, inputs, weights, *args: _recurrent(inputs, weights),
    "miopen_rnn": lambda result, inputs, weights, *args: _recurrent(inputs, weights),
    "_lstm_mps": lambda result, inputs, state, weights, *args: _recurrent(inputs, weights),
}
# A fused backward operator costs the FLOPs of its forward operator once for each operand that gets a gradient.
FUSED_BACKWARD = {f"{name}_backward" for name in FORMULAS} | {"lstm_mps_backward"}
MASKED_BACKWARD = ("convolution_backward", "linear_backward")  # their last argument says which gradients are wanted
