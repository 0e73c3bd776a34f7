"""The steps of an LSTM layer, forward and backward, in plain torch: the reference of ``cpu/recurrence.py``.

The cell is FP32. A row that is padding keeps its state, and counts as zeros in the recurrent product.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fpharness.kernels.product import Product
from fpharness.kernels.quantization import quantized
from fpharness.numerics.operands import Operand
from fpharness.numerics.rounding import RoundingGenerator


@dataclass
class Steps:
    """Its tensors are [T, B, ...], and lie in memory as ``batch_first`` says. ``padding`` lies time first."""

    product: Product
    sum_type: torch.dtype  # of a product's result
    gates: Tensor  # activated
    padding: Tensor | None
    batch_first: bool
    reverse: bool

    @property
    def order(self) -> range:
        return range(len(self.gates))[:: -1 if self.reverse else 1]

    @property
    def is_tallied(self) -> bool:
        return self.product.context.statistics is not None and self.product.mode.roles.scaling is not None

    def statistics(self, role: str, values: Tensor) -> None:
        """Round a step's operand again, for the statistics alone. A kernel counts nothing as it rounds."""
        quantized(values, self.product.mode, role, 1, replace(self.product.context, generator=RoundingGenerator()))

    def new(self, width: int, dtype: torch.dtype) -> Tensor:
        length, batch = self.gates.shape[:2]
        return from_rows(self.gates.new_empty(length * batch, width, dtype=dtype), length, self.batch_first)

    def unless_padded(self, t: int, values: Tensor, otherwise: Tensor | float) -> Tensor:
        return values if self.padding is None else torch.where(self.padding[t], otherwise, values)


def as_rows(values: Tensor, batch_first: bool) -> Tensor:
    return (values.transpose(0, 1) if batch_first else values).flatten(0, 1).contiguous()


def from_rows(rows: Tensor, length: int, batch_first: bool) -> Tensor:
    return rows.unflatten(0, (-1, length)).transpose(0, 1) if batch_first else rows.unflatten(0, (length, -1))


def _advance(steps: Steps, t: int, hidden: Tensor, cell: Tensor) -> None:
    input_gate, forget_gate, candidate, output_gate = steps.gates[t].chunk(4, 1)
    after = torch.addcmul(forget_gate * cell, input_gate, candidate)
    hidden.copy_(steps.unless_padded(t, output_gate * after.tanh(), hidden))
    cell.copy_(steps.unless_padded(t, after, cell))


def forward(steps: Steps, from_inputs: Tensor, hidden: Tensor, cell: Tensor, weight: Operand) -> Tensor:
    """The outputs. It writes the gates, and leaves the last state in ``hidden`` and ``cell``."""
    product, outputs = steps.product, steps.new(hidden.shape[1], hidden.dtype)
    for t in steps.order:
        from_hidden = product.multiply(product.inputs(steps.unless_padded(t, hidden, 0)), weight, None, steps.sum_type)
        sums = (from_inputs[t].to(cell.dtype) + from_hidden).chunk(4, 1)
        steps.gates[t] = torch.cat([sums[0].sigmoid(), sums[1].sigmoid(), sums[2].tanh(), sums[3].sigmoid()], 1)
        _advance(steps, t, hidden, cell)
        outputs[t] = hidden
    return outputs


def backward(
    steps: Steps, d_outputs: Tensor, d_cell: Tensor, hidden: Tensor, cell: Tensor, weight: Operand
) -> tuple[Tensor, Tensor, Tensor]:
    """The gates' gradient, each step's recurrent operand, and the first hidden state's gradient.

    It uses up ``hidden`` and ``cell``, the first state, and takes ``d_cell`` back to the first step.
    """
    product, width, d_hidden = steps.product, hidden.shape[1], torch.zeros_like(d_cell)
    d_gates, previous, cells = steps.new(4 * width, hidden.dtype), steps.new(width, hidden.dtype), {}
    for t in steps.order:
        previous[t], cells[t] = steps.unless_padded(t, hidden, 0), cell.clone()
        _advance(steps, t, hidden, cell)
    for t in reversed(steps.order):
        input_gate, forget_gate, candidate, output_gate = steps.gates[t].chunk(4, 1)
        squashed, d_output = (
            torch.addcmul(forget_gate * cells[t], input_gate, candidate).tanh(),
            (d_hidden + d_outputs[t]).to(steps.sum_type).to(d_cell.dtype),
        )
        d_after = torch.addcmul(d_cell, d_output * output_gate, 1 - squashed * squashed)
        parts = (
            d_after * candidate * input_gate * (1 - input_gate),
            d_after * cells[t] * forget_gate * (1 - forget_gate),
            d_after * input_gate * (1 - candidate * candidate),
            d_output * squashed * output_gate * (1 - output_gate),
        )
        d_gates[t] = steps.unless_padded(t, torch.cat(parts, 1), 0)
        d_cell.copy_(steps.unless_padded(t, d_after * forget_gate, d_cell))
        d_recurrent = product.multiply(product.gradients(d_gates[t]), weight, None, steps.sum_type)
        d_hidden = steps.unless_padded(t, d_recurrent.to(d_cell.dtype), d_output)
    return d_gates, previous, d_hidden
