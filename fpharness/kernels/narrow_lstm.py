"""An LSTM whose products are all narrowed.

The input product and both weight gradients are each one product over the whole sequence, with its rows ordered time
first. Only the recurrent y and dx are taken step by step. Padding counts as zeros, and the cell stays in FP32.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fpharness.kernels.product import Product, linear
from fpharness.kernels.scope import as_written
from fpharness.numerics.modes import Mode

State = tuple[Tensor, Tensor]


class _RecurrentStep(torch.autograd.Function):
    """y and dx of one step. The weight comes rounded already, once along each axis."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, for_y: Tensor, for_dx: Tensor | None, product: Product) -> Tensor:
        ctx.for_dx, ctx.product = for_dx, product
        return product.multiply(product.inputs(hidden), for_y.T)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        with as_written(upstream[0].device):
            return ctx.product.multiply(ctx.product.gradients(upstream[0]), ctx.for_dx), None, None, None


class _RecurrentWeight(torch.autograd.Function):
    """Passes on the input's share of the gates. Their gradient is the recurrent product's too, and so gives its dW."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, weight: Tensor, history: dict[int, Tensor], product: Product) -> Tensor:
        ctx.history, ctx.product = history, product  # the steps fill it in
        return gates.view_as(gates)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        with as_written(upstream[0].device):
            hidden = torch.cat([ctx.history[t] for t in sorted(ctx.history)])
            d_weight = (
                ctx.product.weight_gradient(upstream[0].flatten(0, 1), hidden) if ctx.needs_input_grad[1] else None
            )
        return upstream[0], d_weight, None, None


def _cell(gates: Tensor, cell: Tensor, product: Product) -> State:
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
    cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), candidate.tanh())
    return product.result(output_gate.sigmoid() * cell.tanh()), cell


def narrow_cell(inputs: Tensor, state: Sequence[Tensor], weights: Sequence[Any], mode: Mode) -> State:
    """``torch.lstm_cell``."""
    (w_input, w_hidden), (b_input, b_hidden) = weights[:2], weights[2:] or (None, None)
    gates = linear(inputs, w_input, b_input, mode).float() + linear(state[0], w_hidden, b_hidden, mode)
    product = Product(mode, inputs.device)
    hidden, cell = _cell(gates, state[1], product)
    return hidden, product.result(cell)


def narrow_layer(
    inputs: Tensor, state: State, weights: Sequence[Tensor], padding: Tensor | None, mode: Mode, reverse: bool = False
) -> tuple[Tensor, State]:
    """One direction of one layer, from ``inputs`` [T, B, I] and ``padding`` [T, B, 1] to outputs and the last state."""
    (w_input, w_hidden, *biases), (hidden, cell) = weights, state
    product, history, outputs = Product(mode, inputs.device), dict[int, Tensor](), {}
    inputs = inputs if padding is None else inputs.masked_fill(padding, 0)
    gates = linear(inputs, w_input, biases[0] + biases[1] if biases else None, mode)
    steps = _RecurrentWeight.apply(gates, w_hidden, history, product).float().unbind()
    learning = torch.is_grad_enabled()
    with torch.no_grad():
        for_y, for_dx = product.weights(w_hidden), product.weights(w_hidden, 0) if learning else None
    for t in reversed(range(len(steps))) if reverse else range(len(steps)):
        operand = hidden if padding is None else hidden.masked_fill(padding[t], 0)
        history[t] = operand.detach()
        output, after = _cell(steps[t] + _RecurrentStep.apply(operand, for_y, for_dx, product), cell, product)
        if padding is None:
            outputs[t], hidden, cell = output, output, after
        else:
            outputs[t] = output.masked_fill(padding[t], 0)
            hidden, cell = torch.where(padding[t], hidden, output), torch.where(padding[t], cell, after)
    return torch.stack([outputs[t] for t in range(len(steps))]), (product.result(hidden), product.result(cell))


def narrow_stack(args: Sequence[Any], mode: Mode) -> tuple[Tensor, Tensor, Tensor]:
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
            output, final = narrow_layer(values, (hidden[index], cell[index]), own, padding, mode, reverse)
            outputs.append(output)
            finals.append(final)
        values = torch.cat(outputs, 2)
    values = pack_padded_sequence(values, lengths).data if packed else values
    hidden, cell = (torch.stack(parts) for parts in zip(*finals, strict=True))
    return values.transpose(0, 1) if any(batch_first) else values, hidden, cell
