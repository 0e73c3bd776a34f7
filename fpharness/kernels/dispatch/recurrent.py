"""Runs torch's multi-layer LSTM, GRU and RNN functions in half precision."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.kernels.matmul import Matmul
from fpharness.kernels.ops.lstm import lstm_stack, prefers_our_layer
from fpharness.numerics.nested import floats_in


def run_stack(function: Callable[..., Any], args: Sequence[Any], matmul: Matmul) -> Any:
    """Call ``torch.lstm``, ``torch.gru`` or an RNN. A CPU runs one layer at a time, to round each layer's output."""
    if not args[0].is_cpu:
        return _on_accelerator(function, args, matmul)
    packed = isinstance(args[3], list | tuple)  # a packed call has batch_sizes after the input
    values, *batch_sizes = args[: 1 + packed]
    state, weights, has_bias, layers, dropout, training, bidirectional, *layout = args[1 + packed :]
    if layers == 1:
        return _one_layer(function, args, matmul)
    weights_per_layer, directions = len(weights) // layers, 1 + bidirectional
    final_states = []
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        layer_state = state[rows] if isinstance(state, Tensor) else [part[rows] for part in state]
        layer_weights = weights[layer * weights_per_layer : (layer + 1) * weights_per_layer]
        values = F.dropout(values, dropout, training) if layer else values
        options = has_bias, 1, 0.0, training, bidirectional, *layout  # one layer, with no dropout
        values, *final = _one_layer(function, (values, *batch_sizes, layer_state, layer_weights, *options), matmul)
        final_states.append(final)
    return (values, *(torch.cat(parts) for parts in zip(*final_states, strict=True)))


def _one_layer(function: Callable[..., Any], args: Sequence[Any], matmul: Matmul) -> Any:
    state = next(arg for arg in args if isinstance(arg, list | tuple))
    plain_lstm = function is torch.lstm and state[0].shape == state[1].shape  # without a projection
    if plain_lstm and prefers_our_layer(matmul.mode, *floats_in(args)):
        return lstm_stack(args, matmul.mode)
    return matmul.call_torch(function, args, {})


def _on_accelerator(function: Callable[..., Any], args: Sequence[Any], matmul: Matmul) -> Any:
    if matmul.mode.autocast and matmul.mode.scaled:  # autocast copies the weights straight into cuDNN's layout
        with torch.autocast(args[0].device.type, torch.float16, cache_enabled=False):
            return function(*args)
    # Other modes avoid autocast, because it runs cuDNN's recurrent layers in FP16 even when asked for BF16. A BF16 mode
    # has no loss scale to protect FP16 gradients.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of")  # they are copies for this pass
        return matmul.call_torch(function, args, {})
