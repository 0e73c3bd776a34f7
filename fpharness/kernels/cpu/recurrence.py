"""The whole time loop of an LSTM layer in one kernel, forward or backward. ``ops/recurrence.py`` is the reference.

At each step, the threads divide the recurrent matmul among them, wait at a barrier, and then divide the rows of the
cell update. The forward pass saves only the activated gates. So the backward pass first replays the cell updates from
those gates, which needs no matmul, and then goes through the steps in reverse.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.cpu import lstm_cell as cells
from fpharness.kernels.cpu.gemm import partition
from fpharness.kernels.cpu.jit.arrays import Array, copy
from fpharness.kernels.cpu.jit.compiler import Program, Team
from fpharness.kernels.cpu.jit.language import FLOATS, Value, as_type, loop, vectors, when
from fpharness.kernels.cpu.prepacked import PrepackedMatmul
from fpharness.kernels.ops.recurrence import Steps
from fpharness.numerics.operands import Operand
from fpharness.numerics.scaling import Quantizer


def _recurrent_matmul(steps: Steps, weight: Operand, role: str) -> PrepackedMatmul:
    packed, roles, batch = weight.packed, steps.matmul.mode.roles, steps.gates.shape[1]
    (k, width), new = packed.shape, steps.gates.new_empty
    parts, blocking = partition(batch, width, k, packed.dtype, torch.get_num_threads(), True)
    weight_scales = None if weight.scales is None else weight.scales.flatten().expand(width).contiguous()
    quantizer = elements = scales = amaxes = None
    if roles.scaling is not None:
        quantizer = Quantizer.of(roles, role)
        elements, scales, amaxes = new(batch, k, dtype=weight.elements.dtype), new(batch), new(batch)
    out = steps.gates.new_zeros(batch, width, dtype=steps.sum_type)
    partial = out if out.dtype == torch.float32 else new(batch, width)
    buffers, right = (out, partial, elements, scales), (packed.panels, weight_scales)
    return PrepackedMatmul(*buffers, parts, blocking, *right, None, packed.dtype, quantizer, amaxes)


class _Layout(NamedTuple):
    """Maps a step and a sentence to a row of the layer's tensors, for either direction and either memory order."""

    length: Any
    batch: Any
    width: Any
    first_time: Any
    direction: Any
    time_stride: Any
    sentence_stride: Any

    def time(self, step: Value) -> Value:
        return self.first_time + self.direction * step

    def rows(self, team: Team, step: Value) -> Iterator[tuple[Value, Value]]:
        for sentence in team.parallel_for(self.batch):
            yield sentence, self.time(step) * self.time_stride + sentence * self.sentence_stride


def _layout(steps: Steps, hidden: Tensor, cell: Tensor, weight: Operand) -> _Layout:
    length, batch, size = steps.gates.shape
    width = size // 4
    if not hidden.shape == cell.shape == (batch, width) or sorted(weight.packed.shape) != [width, size]:
        raise ValueError(f"The state or the recurrent weight does not fit gates of shape {tuple(steps.gates.shape)}")
    strides = (1, length) if steps.batch_first else (batch, 1)
    return _Layout(length, batch, width, steps.order[0], steps.order.step, *strides)


def _in_memory_order(steps: Steps, *tensors: Tensor) -> list[Tensor]:
    """Return contiguous views of these [T, B, ...] tensors, by transposing them if their memory is batch-first."""
    return [tensor.transpose(0, 1) if steps.batch_first else tensor for tensor in tensors]


def _is_token(padding: Array | None, sentence: Value) -> Value:
    return sentence >= 0 if padding is None else padding[sentence].equals(0)


def _clear(row: Array, width: Value) -> None:
    for column, remaining in vectors(width):
        row.store(column, as_type(0, FLOATS), remaining)


@Program
def _forward(
    team: Team,
    outputs: Array,
    gates: Array,
    from_inputs: Array,
    hidden: Array,
    cell: Array,
    paddings: Array | None,
    layout: _Layout,
    recurrent: PrepackedMatmul,
) -> None:
    width = layout.width
    for step in loop(0, layout.length):
        padding = paddings and paddings + layout.time(step) * layout.batch
        recurrent.run(team, hidden, width, padding, None)
        for sentence, row in layout.rows(team, step):
            state_at, gates_at = sentence * width, row * 4 * width
            with when(_is_token(padding, sentence)):
                cells.activate_gates(gates + gates_at, from_inputs + gates_at, recurrent.out + state_at * 4, width)
                cells.update_state(hidden + state_at, cell + state_at, gates + gates_at, width)
            copy(outputs + row * width, hidden + state_at, width)


@Program
def _backward(
    team: Team,
    d_gates: Array,
    previous: Array,
    earlier_cells: Array,
    d_outputs: Array,
    gates: Array,
    d_hidden: Array,
    d_cell: Array,
    hidden: Array,
    cell: Array,
    paddings: Array | None,
    layout: _Layout,
    recurrent: PrepackedMatmul,
    keys: Array | None,  # for each step's stochastic rounding
) -> None:
    width = layout.width
    for step in loop(0, layout.length):  # recover each step's hidden and cell states
        for sentence, row in layout.rows(team, step):
            state_at = sentence * width
            _clear(previous + row * width, width)
            with when(_is_token(paddings and paddings + layout.time(step) * layout.batch, sentence)):
                copy(previous + row * width, hidden + state_at, width)
                copy(earlier_cells + row * width, cell + state_at, width)
                cells.update_state(hidden + state_at, cell + state_at, gates + row * 4 * width, width)
    for done in loop(0, layout.length):
        step = layout.length - 1 - done
        for sentence, row in layout.rows(team, step):
            state_at, gates_at = sentence * width, row * 4 * width
            for i, remaining in vectors(width):
                incoming = d_outputs.load(row * width + i, remaining) + recurrent.out.load(state_at + i, remaining)
                d_hidden.store(state_at + i, d_hidden.load(state_at + i, remaining) + incoming, remaining)
            is_token = _is_token(paddings and paddings + layout.time(step) * layout.batch, sentence)
            with when(is_token):
                old_cell, d_row = earlier_cells + row * width, d_gates + gates_at
                cells.backward(d_row, d_cell + state_at, gates + gates_at, old_cell, d_hidden + state_at, width)
                _clear(d_hidden + state_at, width)
            with when(is_token ^ 1):
                _clear(d_gates + gates_at, 4 * width)
        rows = d_gates + layout.time(step) * layout.time_stride * 4 * width
        recurrent.run(team, rows, layout.sentence_stride * 4 * width, None, keys and keys + done * 2)


def forward(steps: Steps, from_inputs: Tensor, hidden: Tensor, cell: Tensor, weight: Operand) -> Tensor:
    outputs, recurrent = steps.new(hidden.shape[1], hidden.dtype), _recurrent_matmul(steps, weight, "inputs")
    arrays = (*_in_memory_order(steps, outputs, steps.gates, from_inputs), hidden, cell, steps.padding)
    first = hidden.clone() if steps.records_statistics else hidden
    _forward(4 * recurrent.out.numel(), *arrays, _layout(steps, hidden, cell, weight), recurrent)
    for t in steps.order if steps.records_statistics else ():  # the kernel keeps no quantization statistics
        previous = first if t == steps.order[0] else outputs[t - steps.order.step]
        steps.record_statistics("inputs", steps.unless_padded(t, previous, 0))
    return outputs


def backward(
    steps: Steps, d_outputs: Tensor, d_cell: Tensor, hidden: Tensor, cell: Tensor, weight: Operand
) -> tuple[Tensor, Tensor, Tensor]:
    width, d_hidden = hidden.shape[1], torch.zeros_like(d_cell, dtype=steps.sum_type)
    recurrent, keys = _recurrent_matmul(steps, weight, "gradients"), None
    if steps.matmul.mode.roles.rounding == "stochastic" and (generator := steps.matmul.context.generator):
        keys = torch.stack([generator.key() for _ in steps.order])
    d_gates, previous = steps.new(4 * width, hidden.dtype), steps.new(width, hidden.dtype)
    sequences = _in_memory_order(steps, d_gates, previous, steps.new(width, cell.dtype), d_outputs, steps.gates)
    arrays = (*sequences, d_hidden, d_cell, hidden, cell, steps.padding)
    _backward(16 * recurrent.out.numel(), *arrays, _layout(steps, hidden, cell, weight), recurrent, keys)
    for t in steps.order if steps.records_statistics else ():
        steps.record_statistics("gradients", d_gates[t])
    return d_gates, previous, d_hidden + recurrent.out
