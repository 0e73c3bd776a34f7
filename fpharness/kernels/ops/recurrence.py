"""The steps of an LSTM layer, forward and backward, in plain torch: the reference of ``cpu/recurrence.py``.

The cell is FP32. A row that is padding keeps its state, and counts as zeros in the recurrent product.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fpharness.kernels.matmul import Matmul
from fpharness.kernels.quantization import quantized
from fpharness.numerics.operands import Operand
from fpharness.numerics.rounding import RoundingGenerator

# Each takes a gradient and the function's output.
_through_sigmoid, _through_tanh = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward


@dataclass
class Steps:
    """Its tensors are [T, B, ...], and lie in memory as ``batch_first`` says. ``padding`` lies time first."""

    product: Matmul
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

    def unless_padded(self, t: int | slice, values: Tensor, otherwise: Tensor | float) -> Tensor:
        if self.padding is None:
            return values
        padding = self.padding[t]
        may_look = padding.is_cpu and not torch.compiler.is_compiling()  # there, that is cheaper than to choose
        return values if may_look and not padding.any() else torch.where(padding, otherwise, values)


def as_rows(values: Tensor, batch_first: bool) -> Tensor:
    return (values.transpose(0, 1) if batch_first else values).flatten(0, 1).contiguous()


def from_rows(rows: Tensor, length: int, batch_first: bool) -> Tensor:
    return rows.unflatten(0, (-1, length)).transpose(0, 1) if batch_first else rows.unflatten(0, (length, -1))


def forward(steps: Steps, from_inputs: Tensor, hidden: Tensor, cell: Tensor, weight: Operand) -> Tensor:
    """The outputs. It writes the gates, and leaves the last state in ``hidden`` and ``cell``."""
    product, outputs = steps.product, steps.new(hidden.shape[1], hidden.dtype)
    input_gate, forget_gate, candidate, output_gate = steps.gates.copy_(from_inputs).chunk(4, 2)
    for t in steps.order:
        from_hidden = product.multiply(product.inputs(steps.unless_padded(t, hidden, 0)), weight, None, steps.sum_type)
        sums, squashed = steps.gates[t].add_(from_hidden), candidate[t].contiguous().tanh()
        sums.sigmoid_()
        candidate[t] = squashed
        cell.copy_(steps.unless_padded(t, torch.addcmul(forget_gate[t] * cell, input_gate[t], squashed), cell))
        outputs[t] = hidden.copy_(steps.unless_padded(t, output_gate[t] * cell.tanh(), hidden))
    return outputs


def backward(
    steps: Steps, d_outputs: Tensor, d_cell: Tensor, hidden: Tensor, cell: Tensor, weight: Operand
) -> tuple[Tensor, Tensor, Tensor]:
    """The gates' gradient, each step's recurrent operand, and the first hidden state's gradient.

    ``hidden`` and ``cell`` are the first state. It takes ``d_cell`` back to the first step.
    """
    product, width, d_hidden, every = steps.product, hidden.shape[1], torch.zeros_like(d_cell), slice(None)
    # The gates of padding hold the cell as it is, and have no slope.
    input_gate, forget_gate, candidate, output_gate = (
        steps.unless_padded(every, gate, held) for gate, held in zip(steps.gates.chunk(4, 2), (0, 1, 0, 0), strict=True)
    )
    d_gates, cells, last = steps.new(4 * width, hidden.dtype), steps.new(width, cell.dtype), cell
    for t in steps.order:
        cells[t] = last = torch.addcmul(forget_gate[t] * last, input_gate[t], candidate[t])
    squashed = cells.tanh()
    outputs, previous = (output_gate * squashed).to(hidden.dtype), steps.new(width, hidden.dtype)
    for t in steps.order:
        previous[t], hidden = hidden, steps.unless_padded(t, outputs[t], hidden)
    earlier_cells = torch.cat([cells[1:], cell[None]] if steps.reverse else [cell[None], cells[:-1]])
    cell_slopes = _through_tanh(output_gate, squashed)
    slopes = [
        _through_sigmoid(candidate, input_gate),
        _through_sigmoid(earlier_cells, forget_gate),
        _through_tanh(input_gate, candidate),
        _through_sigmoid(squashed, output_gate),
    ]
    gate_slopes = torch.cat(slopes, 2)
    for t in reversed(steps.order):
        d_output = (d_hidden + d_outputs[t]).to(steps.sum_type).to(d_cell.dtype)
        d_cell.addcmul_(d_output, cell_slopes[t])
        d_gates[t] = torch.cat([d_cell, d_cell, d_cell, d_output], 1).mul_(gate_slopes[t])
        d_cell.mul_(forget_gate[t])
        d_recurrent = product.multiply(product.gradients(d_gates[t]), weight, None, steps.sum_type)
        d_hidden = steps.unless_padded(t, d_recurrent.to(d_cell.dtype), d_output)
    return d_gates, steps.unless_padded(every, previous, 0), d_hidden
