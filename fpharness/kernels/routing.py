"""Half-precision matrix products that are real and fast on any device.

A tensor core reads half operands, accumulates in FP32 and rounds the result to half. Most CPUs have no such unit,
and torch's half products are many times slower there than FP32. Widening the operands, calling the FP32 kernel and
rounding the result is the same arithmetic. Autograd mirrors the casts, so gradients are rounded to half as well.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fpharness.numerics.nested import floats_in, map_floats
from fpharness.numerics.tensors import widen

HALF_TYPES = (torch.float16, torch.bfloat16)


def _functions(names: str, *homes: object) -> frozenset[Any]:
    return frozenset(getattr(home, name) for name in names.split() for home in homes if hasattr(home, name))


_PRODUCTS = _functions(
    "linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv addmm addbmm baddbmm addmv einsum tensordot inner dot "
    "multi_dot conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "scaled_dot_product_attention multi_head_attention_forward",
    torch,
    Tensor,
    F,
    torch.linalg,
)
_STACKS = _functions("lstm gru rnn_tanh rnn_relu", torch)
_RECURRENT = _STACKS | _functions("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", torch)
_LOSSES = _functions(
    "cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div ctc_loss "
    "binary_cross_entropy binary_cross_entropy_with_logits",
    F,
)
_SUMS = _functions("sum", torch, Tensor)
_HANDLED = _PRODUCTS | _RECURRENT | _LOSSES | _SUMS
# A mode is switched off inside the calls that it sees. These hold further products, so it stays on for them.
_ENTERED = (
    frozenset({F.multi_head_attention_forward, torch.autograd.backward, torch.autograd.grad, Tensor.backward})
    if hasattr(torch.overrides, "redispatch_function")
    else frozenset()
)


@cache
def has_half_units(device_type: str, dtype: torch.dtype) -> bool:
    """Whether native products in ``dtype`` beat FP32 ones. It asks the CPU, because a timing would vary by run."""
    if device_type != "cpu":
        return True
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    units = ("amx_fp16",) if dtype == torch.float16 else ("amx_bf16", "avx512_bf16")
    return any(features.get(unit) for unit in units)


def compute_type(*tensors: Tensor) -> torch.dtype:
    """The type in which a product of these tensors runs here: autocast's, or else the narrowest among them."""
    device_type = tensors[0].device.type
    if torch.is_autocast_enabled(device_type) and all(tensor.dtype != torch.float64 for tensor in tensors):
        return torch.get_autocast_dtype(device_type)
    return min(tensors, key=Tensor.element_size).dtype


def operand(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """``tensor`` rounded to ``dtype``, in the type that this device multiplies fastest."""
    rounded = tensor.to(dtype)
    return rounded if has_half_units(tensor.device.type, dtype) else widen(rounded)


class HalfKernels(TorchFunctionMode):
    """Inside this mode, half products run on the fastest kernel, and losses and total sums run in FP32."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ENTERED:
            with self:
                return torch.overrides.redispatch_function(func, types, tuple(args), kwargs)
        if func is F.embedding:
            return _embedding(*args, **kwargs)
        if func not in _HANDLED or "out" in kwargs or "out_dtype" in kwargs:
            return func(*args, **kwargs)
        if func in _LOSSES or (func in _SUMS and len(args) == 1 and not kwargs):
            return func(*map_floats(widen, args), **map_floats(widen, kwargs))  # a sum soon passes 65,504
        operands = floats_in((args, kwargs))
        if func in _SUMS or not operands or (dtype := compute_type(*operands)) not in HALF_TYPES:
            return func(*args, **kwargs)

        device_type = operands[0].device.type
        if device_type != "cpu":
            return _on_accelerator(func, args, kwargs, dtype, device_type)
        with torch.autocast("cpu", enabled=False):
            if func in _STACKS and not kwargs:
                return _layer_by_layer(func, args, dtype)
            if func in _PRODUCTS and has_half_units("cpu", dtype):
                return _rounded(func, args, kwargs, dtype)
            return _widened(func, args, kwargs, dtype)


def _embedding(ids: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Add up the gradients of a repeated token in FP32, as a GPU does."""
    learning = weight.requires_grad and torch.is_grad_enabled()
    if not (learning and weight.is_cpu) or options.get("sparse") or options.get("max_norm"):
        return F.embedding(ids, weight, **options)
    return F.embedding(ids, widen(weight), **options).to(weight.dtype)


def _rounded(func: Callable[..., Any], args: Sequence[Any], kwargs: Any, dtype: torch.dtype) -> Any:
    args, kwargs = map_floats(lambda tensor: tensor.to(dtype), (args, kwargs))
    return func(*args, **kwargs)


def _widened(func: Callable[..., Any], args: Sequence[Any], kwargs: Any, dtype: torch.dtype) -> Any:
    args, kwargs = map_floats(lambda tensor: tensor.to(dtype).float(), (args, kwargs))
    return map_floats(lambda tensor: tensor.to(dtype), func(*args, **kwargs))


def _on_accelerator(func: Any, args: Sequence[Any], kwargs: Any, dtype: torch.dtype, device_type: str) -> Any:
    if not torch.is_autocast_enabled(device_type):
        return _rounded(func, args, kwargs, dtype)
    if func not in _RECURRENT or dtype == torch.float16:
        return func(*args, **kwargs)
    # Autocast runs cuDNN's recurrent layers in FP16 even when asked for BF16, and nothing would scale that loss.
    with torch.autocast(device_type, enabled=False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of")  # autocast copies them as well
        return _rounded(func, args, kwargs, dtype)


def _layer_by_layer(func: Callable[..., Any], args: Sequence[Any], dtype: torch.dtype) -> Any:
    """Run a stack of recurrent layers singly, so that what passes between them is rounded."""
    packed = isinstance(args[3], list | tuple)  # a packed call has batch_sizes after the input
    values, *batch_sizes = args[: 1 + packed]
    state, weights, has_bias, layers, dropout, training, bidirectional, *layout = args[1 + packed :]
    if layers == 1:
        return _widened(func, args, {}, dtype)
    count, directions = len(weights) // layers, 1 + bidirectional
    finals = []
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        own_state = state[rows] if isinstance(state, Tensor) else [part[rows] for part in state]
        own_weights = weights[layer * count : (layer + 1) * count]
        values = F.dropout(values, dropout, training) if layer else values
        call = (values, *batch_sizes, own_state, own_weights, has_bias, 1, 0.0, training, bidirectional, *layout)
        values, *final = _widened(func, call, {}, dtype)
        finals.append(final)
    return (values, *(torch.cat(parts) for parts in zip(*finals, strict=True)))
