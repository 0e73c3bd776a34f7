"""The time steps of an LSTM layer, forward and backward, in plain torch: the reference for ``cpu/recurrence.py``.

The cell state is FP32. At a padded position, the state is carried over unchanged, and the recurrent matmul gets zeros.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fpharness.kernels.matmul import Matmul
from fpharness.kernels.quantization import quantized
from fpharness.numerics.operands import Operand
from fpharness.numerics.rounding import RoundingGenerator

# Each of these takes the upstream gradient and the output of the activation function.
_sigmoid_backward, _tanh_backward = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward


@dataclass
class Steps:
    """The settings and tensors that the forward and backward passes over a sequence share.

    All tensors have the shape [T, B, ...]. With ``batch_first``, all but ``padding`` are batch-major in memory.
    """

    matmul: Matmul
    sum_type: torch.dtype  # the dtype of a matmul's result
    gates: Tensor  # the gates' activations, after the sigmoid or tanh
    padding: Tensor | None
    batch_first: bool
    reverse: bool

    @property
    def order(self) -> range:
        return range(len(self.gates))[:: -1 if self.reverse else 1]

    @property
    def records_statistics(self) -> bool:
        return self.matmul.context.statistics is not None and self.matmul.mode.roles.scaling is not None

    def record_statistics(self, role: str, values: Tensor) -> None:
        """Record the quantization statistics of a step's operand.

        The CPU kernel does not collect statistics, so the operand is quantized again here, and the result is discarded.
        """
        quantized(values, self.matmul.mode, role, 1, replace(self.matmul.context, generator=RoundingGenerator()))

    def new(self, width: int, dtype: torch.dtype) -> Tensor:
        length, batch = self.gates.shape[:2]
        return from_rows(self.gates.new_empty(length * batch, width, dtype=dtype), length, self.batch_first)

    def unless_padded(self, t: int | slice, values: Tensor, otherwise: Tensor | float) -> Tensor:
        if self.padding is None:
            return values
        padding = self.padding[t]
        can_check = padding.is_cpu and not torch.compiler.is_compiling()  # on a CPU, any() is cheaper than where()
        return values if can_check and not padding.any() else torch.where(padding, otherwise, values)


def as_rows(values: Tensor, batch_first: bool) -> Tensor:
    return (values.transpose(0, 1) if batch_first else values).flatten(0, 1).contiguous()


def from_rows(rows: Tensor, length: int, batch_first: bool) -> Tensor:
    return rows.unflatten(0, (-1, length)).transpose(0, 1) if batch_first else rows.unflatten(0, (length, -1))


def forward(steps: Steps, from_inputs: Tensor, hidden: Tensor, cell: Tensor, weight: Operand) -> Tensor:
    """Return the outputs. This fills ``steps.gates``, and leaves the final state in ``hidden`` and ``cell``."""
    matmul, outputs = steps.matmul, steps.new(hidden.shape[1], hidden.dtype)
    input_gate, forget_gate, candidate, output_gate = steps.gates.copy_(from_inputs).chunk(4, 2)
    for t in steps.order:
        from_hidden = matmul.multiply(matmul.inputs(steps.unless_padded(t, hidden, 0)), weight, None, steps.sum_type)
        sums, tanh_candidate = steps.gates[t].add_(from_hidden), candidate[t].contiguous().tanh()
        sums.sigmoid_()
        candidate[t] = tanh_candidate
        cell.copy_(steps.unless_padded(t, torch.addcmul(forget_gate[t] * cell, input_gate[t], tanh_candidate), cell))
        outputs[t] = hidden.copy_(steps.unless_padded(t, output_gate[t] * cell.tanh(), hidden))
    return outputs


def backward(
    steps: Steps, d_outputs: Tensor, d_cell: Tensor, hidden: Tensor, cell: Tensor, weight: Operand
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gates' gradient, the hidden state before each step, and the initial hidden state's gradient.

    ``hidden`` and ``cell`` are the initial state. ``d_cell`` is updated in place to the initial cell's gradient.
    """
    matmul, width, d_hidden = steps.matmul, hidden.shape[1], torch.zeros_like(d_cell)
    all_steps = slice(None)
    # At padding, a forget gate of 1 and other gates of 0 leave the cell unchanged, and get zero gradients.
    input_gate, forget_gate, candidate, output_gate = (
        steps.unless_padded(all_steps, gate, fill)
        for gate, fill in zip(steps.gates.chunk(4, 2), (0, 1, 0, 0), strict=True)
    )
    # Recompute the cells and the hidden states from the saved gates.
    d_gates, cells, last = steps.new(4 * width, hidden.dtype), steps.new(width, cell.dtype), cell
    for t in steps.order:
        cells[t] = last = torch.addcmul(forget_gate[t] * last, input_gate[t], candidate[t])
    tanh_cells = cells.tanh()
    outputs, previous = (output_gate * tanh_cells).to(hidden.dtype), steps.new(width, hidden.dtype)
    for t in steps.order:
        previous[t], hidden = hidden, steps.unless_padded(t, outputs[t], hidden)
    earlier_cells = torch.cat([cells[1:], cell[None]] if steps.reverse else [cell[None], cells[:-1]])
    cell_slopes = _tanh_backward(output_gate, tanh_cells)
    slopes = [
        _sigmoid_backward(candidate, input_gate),
        _sigmoid_backward(earlier_cells, forget_gate),
        _tanh_backward(input_gate, candidate),
        _sigmoid_backward(tanh_cells, output_gate),
    ]
    gate_slopes = torch.cat(slopes, 2)
    for t in reversed(steps.order):
        d_output = (d_hidden + d_outputs[t]).to(steps.sum_type).to(d_cell.dtype)
        d_cell.addcmul_(d_output, cell_slopes[t])
        d_gates[t] = torch.cat([d_cell, d_cell, d_cell, d_output], 1).mul_(gate_slopes[t])
        d_cell.mul_(forget_gate[t])
        d_recurrent = matmul.multiply(matmul.gradients(d_gates[t]), weight, None, steps.sum_type, d_gates.shape[2])
        d_hidden = steps.unless_padded(t, d_recurrent.to(d_cell.dtype), d_output)
    return d_gates, steps.unless_padded(all_steps, previous, 0), d_hidden
