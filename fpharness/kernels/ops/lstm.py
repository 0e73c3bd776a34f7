"""The entry points to ``lstm_layer``, for our own models and for the calls that torch's LSTM modules make."""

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

# Without our CPU kernels, torch's LSTM is faster than our layer, but its workspace is several times the size of the
# gates. At this hidden size and above, both spend nearly all their time in matmuls, so we use ours to save memory.
LEAN_FROM_WIDTH = 512


def prefers_our_layer(mode: Mode, inputs: Tensor, *others: Tensor) -> bool:
    """Return True if ``lstm_layer`` is faster than torch's LSTM, or if torch's cannot round as the mode requires.

    On a CPU, torch's LSTM would run in FP32, so it would not show the FP16 underflow that a GPU has.
    """
    if mode.operands is not None or fusable(inputs, *others):
        return True
    return mode.scaled and inputs.is_cpu and inputs.numel() > 0 and not (is_compiling() or is_transformed())


def lstm_outputs(inputs: Tensor, weights: Sequence[Tensor], padding: Tensor | None, training: bool) -> Tensor:
    """Run one LSTM layer over ``inputs`` [B, T, I] from a zero state, and return its outputs [B, T, H].

    ``padding`` [B, T] must be at the end of each sequence. The outputs at those positions are meaningless.
    """
    mode, width = mode_for(current_mode(), (inputs, *weights)), weights[1].shape[1]
    if not (prefers_our_layer(mode, inputs, *weights) or (inputs.is_cpu and width >= LEAN_FROM_WIDTH)):
        zeros = inputs.new_zeros(1, len(inputs), width)
        with through_the_scope():
            return torch.lstm(inputs, (zeros, zeros), list(weights), True, 1, 0.0, training, False, True)[0]
    with as_written(inputs.device):
        zeros = inputs.new_zeros(len(inputs), width)
        # Trailing padding needs masking only in a quantized mode, where it could change the quantization scales.
        padding = None if padding is None or mode.operands is None else padding.T[:, :, None]
        return lstm_layer(inputs.transpose(0, 1), (zeros, zeros), weights, padding, mode)[0].transpose(0, 1)


def lstm_step(inputs: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
    """Run ``torch.lstm_cell`` for one decoding step, with cached weights if the CPU kernel applies."""
    if torch.is_grad_enabled() or not fusable(inputs, *state, *weights):
        return torch.lstm_cell(inputs, list(state), *weights)
    mode = mode_for(current_mode(), (inputs, *weights))
    with as_written(inputs.device):
        matmul = Matmul(mode, inputs.device)
        dtype = None if mode.operands else torch.float32
        sums = [
            matmul.multiply(matmul.inputs(rows), matmul.packed_weights(weight, 1), matmul.result(bias), dtype)
            for rows, weight, bias in zip((inputs, state[0]), weights[:2], weights[2:], strict=True)
        ]
        return kernel.step(sums[0], sums[1], matmul.result(state[1]))


def lstm_cell(inputs: Tensor, state: Sequence[Tensor], weights: Sequence[Any], mode: Mode) -> State:
    """Run ``torch.lstm_cell`` as two linear layers in ``mode``, so that their results and gradients are rounded."""
    (w_input, w_hidden), (b_input, b_hidden) = weights[:2], weights[2:] or (None, None)
    gates = linear(inputs, w_input, b_input, mode).float() + linear(state[0], w_hidden, b_hidden, mode)
    return map_floats(Matmul(mode, inputs.device).result, next_state(gates, state[1]))


def lstm_stack(args: Sequence[Any], mode: Mode) -> tuple[Tensor, Tensor, Tensor]:
    """Run ``torch.lstm(*args)`` in ``mode``. Projections are not supported."""
    packed = isinstance(args[3], list | tuple)  # a packed call has batch_sizes after the input
    (hidden, cell), weights, _, layers, dropout, training, bidirectional, *batch_first = args[1 + packed :]
    values, padding = args[0].transpose(0, 1) if any(batch_first) else args[0], None
    if packed:
        values, lengths = pad_packed_sequence(PackedSequence(values, args[1]))
        padding = (torch.arange(len(values))[:, None] >= lengths)[:, :, None].to(values.device)
    directions, final_states = 1 + bidirectional, []
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        values = F.dropout(values, dropout, training) if layer else values
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own_weights, reverse = weights[index * count : (index + 1) * count], index % directions == 1
            output, final = lstm_layer(values, (hidden[index], cell[index]), own_weights, padding, mode, reverse)
            outputs.append(output)
            final_states.append(final)
        values = torch.cat(outputs, 2)
    values = pack_padded_sequence(values, lengths).data if packed else values
    hidden, cell = (torch.stack(parts) for parts in zip(*final_states, strict=True))
    return values.transpose(0, 1) if any(batch_first) else values, hidden, cell
