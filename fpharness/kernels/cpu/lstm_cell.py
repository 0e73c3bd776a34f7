"""The LSTM cell, for one row. The gates are [4 * width], in torch's order: input, forget, candidate, output."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit.arithmetic import sigmoid, tanh
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked, require_shape
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.cpu.jit.language import Value, vectors


def _load_gates(gates: Array, width: Value) -> Iterator[tuple[Value, Value, list[Value]]]:
    for column, remaining in vectors(width):
        yield column, remaining, [gates.load(width * gate + column, remaining) for gate in range(4)]


def activate_gates(gates: Array, from_inputs: Array, from_hidden: Array, width: Value) -> None:
    for column, remaining in vectors(width):
        for gate, activation in enumerate((sigmoid, sigmoid, tanh, sigmoid)):
            i = width * gate + column
            gates.store(i, activation(from_inputs.load(i, remaining) + from_hidden.load(i, remaining)), remaining)


def update_state(hidden: Array, cell: Array, gates: Array, width: Value) -> None:
    for column, remaining, (input_gate, forget_gate, candidate, output_gate) in _load_gates(gates, width):
        new_cell = forget_gate * cell.load(column, remaining) + input_gate * candidate
        cell.store(column, new_cell, remaining)
        hidden.store(column, output_gate * tanh(new_cell), remaining)


def backward(d_gates: Array, d_cell: Array, gates: Array, cell: Array, d_hidden: Array, width: Value) -> None:
    """Backpropagate one step. ``cell`` is the state before the step, and ``d_cell`` is replaced by its gradient."""
    for column, remaining, (input_gate, forget_gate, candidate, output_gate) in _load_gates(gates, width):
        old_cell, d_output = cell.load(column, remaining), d_hidden.load(column, remaining)
        tanh_cell = tanh(forget_gate * old_cell + input_gate * candidate)
        d_new_cell = d_cell.load(column, remaining) + d_output * output_gate * (1 - tanh_cell * tanh_cell)
        parts = (
            d_new_cell * candidate * input_gate * (1 - input_gate),
            d_new_cell * old_cell * forget_gate * (1 - forget_gate),
            d_new_cell * input_gate * (1 - candidate * candidate),
            d_output * tanh_cell * output_gate * (1 - output_gate),
        )
        d_cell.store(column, d_new_cell * forget_gate, remaining)
        for gate, part in enumerate(parts):
            d_gates.store(width * gate + column, part, remaining)


@Kernel
def _step(row: Value, hidden: Array, cell: Array, gates: Array, first: Array, second: Array, width: Value) -> None:
    activate_gates(gates + row * 4 * width, first + row * 4 * width, second + row * 4 * width, width)
    update_state(hidden + row * width, cell + row * width, gates + row * 4 * width, width)


def step(from_inputs: Tensor, from_hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next hidden and cell states, given the results [N, 4 * width] of the two matmuls."""
    (rows, width), cell = cell.shape, cell.clone(memory_format=torch.contiguous_format)
    from_inputs, from_hidden = require_shape(from_inputs, rows, 4 * width), require_shape(from_hidden, rows, 4 * width)
    hidden, gates = torch.empty_like(cell), cell.new_empty(rows, 4 * width, dtype=torch.float32)
    _step(rows, 16 * width, Checked(hidden), cell, Checked(gates), from_inputs, from_hidden, width)
    return hidden, cell
