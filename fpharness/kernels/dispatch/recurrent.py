"""torch's recurrent layers and cells, through the one product."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.kernels.matmul import Matmul
from fpharness.kernels.ops.lstm import lstm_stack, prefers_our_layer
from fpharness.numerics.nested import floats_in


def run_stack(function: Callable[..., Any], args: Sequence[Any], product: Matmul) -> Any:
    """Call ``torch.lstm`` or one of its kin. A CPU runs the layers singly, so that what passes between is rounded."""
    if not args[0].is_cpu:
        return _on_accelerator(function, args, product)
    packed = isinstance(args[3], list | tuple)  # a packed call has batch_sizes after the input
    values, *batch_sizes = args[: 1 + packed]
    state, weights, has_bias, layers, dropout, training, bidirectional, *layout = args[1 + packed :]
    if layers == 1:
        return _one_layer(function, args, product)
    count, directions = len(weights) // layers, 1 + bidirectional
    finals = []
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        own_state = state[rows] if isinstance(state, Tensor) else [part[rows] for part in state]
        own_weights = weights[layer * count : (layer + 1) * count]
        values = F.dropout(values, dropout, training) if layer else values
        call = (values, *batch_sizes, own_state, own_weights, has_bias, 1, 0.0, training, bidirectional, *layout)
        values, *final = _one_layer(function, call, product)
        finals.append(final)
    return (values, *(torch.cat(parts) for parts in zip(*finals, strict=True)))


def _one_layer(function: Callable[..., Any], args: Sequence[Any], product: Matmul) -> Any:
    state = next(arg for arg in args if isinstance(arg, list | tuple))
    plain_lstm = function is torch.lstm and state[0].shape == state[1].shape  # without a projection
    if plain_lstm and prefers_our_layer(product.mode, *floats_in(args)):
        return lstm_stack(args, product.mode)
    return product.through(function, args, {})


def _on_accelerator(function: Callable[..., Any], args: Sequence[Any], product: Matmul) -> Any:
    if product.mode.autocast and product.mode.scaled:  # autocast's own copy of the weights is in cuDNN's layout
        with torch.autocast(args[0].device.type, torch.float16, cache_enabled=False):
            return function(*args)
    # Autocast runs cuDNN's recurrent layers in FP16 even when asked for BF16, and nothing would scale that loss.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of")  # they are copies, made for this pass
        return product.through(function, args, {})
