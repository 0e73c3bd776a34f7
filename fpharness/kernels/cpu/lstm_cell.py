"""An LSTM's cell, for one row. Its four gates lie side by side: input, forget, candidate and output."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit.arithmetic import sigmoid, tanh
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked, shaped
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import Value, vectors


def _opened(gates: Array, width: Value) -> Iterator[tuple[Value, Value, list[Value]]]:
    for column, left in vectors(width):
        yield column, left, [gates.load(width * gate + column, left) for gate in range(4)]


def open_gates(gates: Array, from_inputs: Array, from_hidden: Array, width: Value) -> None:
    for column, left in vectors(width):
        for gate, activation in enumerate((sigmoid, sigmoid, tanh, sigmoid)):
            place = width * gate + column
            gates.store(place, activation(from_inputs.load(place, left) + from_hidden.load(place, left)), left)


def advance(hidden: Array, cell: Array, gates: Array, width: Value) -> None:
    for column, left, (input_gate, forget_gate, candidate, output_gate) in _opened(gates, width):
        after = forget_gate * cell.load(column, left) + input_gate * candidate
        cell.store(column, after, left)
        hidden.store(column, output_gate * tanh(after), left)


def step_back(d_gates: Array, d_cell: Array, gates: Array, cell: Array, d_hidden: Array, width: Value) -> None:
    """``cell`` is the one before the step, and ``d_cell`` becomes its gradient."""
    for column, left, (input_gate, forget_gate, candidate, output_gate) in _opened(gates, width):
        before, d_output = cell.load(column, left), d_hidden.load(column, left)
        squashed = tanh(forget_gate * before + input_gate * candidate)
        d_after = d_cell.load(column, left) + d_output * output_gate * (1 - squashed * squashed)
        parts = (
            d_after * candidate * input_gate * (1 - input_gate),
            d_after * before * forget_gate * (1 - forget_gate),
            d_after * input_gate * (1 - candidate * candidate),
            d_output * squashed * output_gate * (1 - output_gate),
        )
        d_cell.store(column, d_after * forget_gate, left)
        for gate, part in enumerate(parts):
            d_gates.store(width * gate + column, part, left)


@Kernel
def _step(row: Value, hidden: Array, cell: Array, gates: Array, first: Array, second: Array, width: Value) -> None:
    open_gates(gates + row * 4 * width, first + row * 4 * width, second + row * 4 * width, width)
    advance(hidden + row * width, cell + row * width, gates + row * 4 * width, width)


def step(from_inputs: Tensor, from_hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The next hidden state and cell, from the two products."""
    (rows, width), cell = cell.shape, cell.clone(memory_format=torch.contiguous_format)
    from_inputs, from_hidden = shaped(from_inputs, rows, 4 * width), shaped(from_hidden, rows, 4 * width)
    hidden, gates = torch.empty_like(cell), cell.new_empty(rows, 4 * width, dtype=torch.float32)
    _step(rows, 16 * width, Checked(hidden), cell, Checked(gates), from_inputs, from_hidden, width)
    return hidden, cell
