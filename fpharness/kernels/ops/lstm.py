"""LSTMs through ``lstm_layer``: our models' own, and the calls that torch's modules make."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fpharness.kernels.cpu import lstm_cell as kernel
from fpharness.kernels.cpu.availability import fusable, is_transformed
from fpharness.kernels.dispatch.scope import as_written, current_mode, mode_for, through_the_scope
from fpharness.kernels.matmul import Matmul, linear
from fpharness.kernels.ops.lstm_layer import State, lstm_layer, next_state
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import map_floats

# Without the fused cell, torch's own layer is the faster on a CPU. But it keeps a workspace several times as large as
# the gates, and from this width on the matrix products take nearly all the time.
LEAN_FROM_WIDTH = 512


def prefers_our_layer(mode: Mode, inputs: Tensor, *others: Tensor) -> bool:
    """Where it is faster, and where torch's would round less: on a CPU, that runs in FP32, and cannot underflow."""
    if mode.operands is not None or fusable(inputs, *others):
        return True
    return mode.scaled and inputs.is_cpu and inputs.numel() > 0 and not (is_compiling() or is_transformed())


def lstm_outputs(inputs: Tensor, weights: Sequence[Tensor], padding: Tensor | None, training: bool) -> Tensor:
    """The outputs [B, T, H] for ``inputs`` [B, T, I], from the four weights of one layer, on the kernel that suits.

    The outputs at ``padding`` [B, T], which comes last, mean nothing.
    """
    mode, width = mode_for(current_mode(), (inputs, *weights)), weights[1].shape[1]
    if not (prefers_our_layer(mode, inputs, *weights) or (inputs.is_cpu and width >= LEAN_FROM_WIDTH)):
        zeros = inputs.new_zeros(1, len(inputs), width)
        with through_the_scope():
            return torch.lstm(inputs, (zeros, zeros), list(weights), True, 1, 0.0, training, False, True)[0]
    with as_written(inputs.device):
        zeros = inputs.new_zeros(len(inputs), width)
        padding = None if padding is None or mode.operands is None else padding.T[:, :, None]  # only scales see it
        return lstm_layer(inputs.transpose(0, 1), (zeros, zeros), weights, padding, mode)[0].transpose(0, 1)


def lstm_step(inputs: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
    """``torch.lstm_cell``, for a search."""
    if torch.is_grad_enabled() or not fusable(inputs, *state, *weights):
        return torch.lstm_cell(inputs, list(state), *weights)
    mode = mode_for(current_mode(), (inputs, *weights))
    with as_written(inputs.device):
        product = Matmul(mode, inputs.device)
        dtype = None if mode.operands else torch.float32
        sums = [
            product.multiply(product.inputs(rows), product.reused_weights(weight, 1), product.result(bias), dtype)
            for rows, weight, bias in zip((inputs, state[0]), weights[:2], weights[2:], strict=True)
        ]
        return kernel.step(sums[0], sums[1], product.result(state[1]))


def lstm_cell(inputs: Tensor, state: Sequence[Tensor], weights: Sequence[Any], mode: Mode) -> State:
    """``torch.lstm_cell``, as two products of the mode, whose results and gradients are rounded."""
    (w_input, w_hidden), (b_input, b_hidden) = weights[:2], weights[2:] or (None, None)
    gates = linear(inputs, w_input, b_input, mode).float() + linear(state[0], w_hidden, b_hidden, mode)
    return map_floats(Matmul(mode, inputs.device).result, next_state(gates, state[1]))


def lstm_stack(args: Sequence[Any], mode: Mode) -> tuple[Tensor, Tensor, Tensor]:
    """``torch.lstm``, without projections."""
    packed = isinstance(args[3], list | tuple)  # a packed call has batch_sizes after the input
    (hidden, cell), weights, _, layers, dropout, training, bidirectional, *batch_first = args[1 + packed :]
    values, padding = args[0].transpose(0, 1) if any(batch_first) else args[0], None
    if packed:
        values, lengths = pad_packed_sequence(PackedSequence(values, args[1]))
        padding = (torch.arange(len(values))[:, None] >= lengths)[:, :, None].to(values.device)
    directions, finals = 1 + bidirectional, []
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        values, outputs = F.dropout(values, dropout, training) if layer else values, []
        for index in range(layer * directions, (layer + 1) * directions):
            own, reverse = weights[index * count : (index + 1) * count], index % directions == 1
            output, final = lstm_layer(values, (hidden[index], cell[index]), own, padding, mode, reverse)
            outputs.append(output)
            finals.append(final)
        values = torch.cat(outputs, 2)
    values = pack_padded_sequence(values, lengths).data if packed else values
    hidden, cell = (torch.stack(parts) for parts in zip(*finals, strict=True))
    return values.transpose(0, 1) if any(batch_first) else values, hidden, cell
