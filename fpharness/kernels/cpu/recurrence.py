"""All the steps of an LSTM layer in one kernel. ``ops/recurrence.py`` is its reference, and says what it computes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.cpu import lstm_cell as cells
from fpharness.kernels.cpu.gemm import Cut, Epilogue, Factor, Packed, division, multiply_part
from fpharness.kernels.cpu.jit.arrays import Array, copy
from fpharness.kernels.cpu.jit.compiler import Program, Team
from fpharness.kernels.cpu.jit.language import FLOATS, Value, as_type, loop, vectors, when
from fpharness.kernels.cpu.quantization import Quantizer, quantize_rows
from fpharness.kernels.ops.recurrence import Steps
from fpharness.numerics.operands import Operand


class _Recurrent(NamedTuple):
    """The product of a step: ``out`` is a matrix's rows, narrowed if they are to be, times the weight."""

    out: Any
    partial: Any
    panels: Any
    weight_scales: Any
    elements: Any
    scales: Any
    peaks: Any
    keys: Any  # for each step's stochastic rounding
    parts: Any
    cut: Cut
    unit: torch.dtype
    quantizer: Quantizer | None

    def run(self, team: Team, left: Array, stride: Value, padding: Array | None, step: Value) -> None:
        (height, _, depth, *_), scales = self.cut, None
        if self.quantizer is not None:
            buffers, key = (self.elements, self.scales, self.peaks), self.keys and self.keys + step * 2
            scales = quantize_rows(team, *buffers, left, stride, padding, key, height, depth, self.quantizer)
            left, stride = self.elements, depth
        for part in team.share(self.parts):
            factors = Factor(left, stride, True), Factor(self.panels, 0, None)
            epilogue = Epilogue(scales, self.weight_scales)
            multiply_part(part, self.out, self.partial, *factors, epilogue, self.cut, False, self.unit)


def _recurrent(steps: Steps, weight: Operand, role: str) -> _Recurrent:
    packed, roles, (length, batch) = weight.packed, steps.product.mode.roles, steps.gates.shape[:2]
    assert isinstance(packed, Packed)
    (depth, width), new = packed.shape, steps.gates.new_empty
    parts, cut = division(batch, width, depth, packed.unit, torch.get_num_threads(), True)
    scales = None if weight.scales is None else weight.scales.flatten().expand(width).contiguous()
    quantizer, keys = None, None
    buffers: tuple[Tensor | None, ...] = (None, None, None)
    if roles.scaling is not None:
        quantizer = Quantizer(getattr(roles, role), roles.scaling, role == "inputs" and roles.by_row)
        buffers = new(batch, depth, dtype=weight.elements.dtype), new(batch), new(batch)
        if role == "gradients" and roles.stochastic_gradients and (generator := steps.product.context.generator):
            keys = torch.stack([generator.key() for _ in range(length)])
    out = steps.gates.new_zeros(batch, width, dtype=steps.sum_type)
    partial = out if out.dtype == torch.float32 else new(batch, width)
    return _Recurrent._make((out, partial, packed.panels, scales, *buffers, keys, parts, cut, packed.unit, quantizer))


class _Layout(NamedTuple):
    """Where a sentence's step is, as the number of a row in each of the layer's tensors."""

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
        for sentence in team.share(self.batch):
            yield sentence, self.time(step) * self.time_stride + sentence * self.sentence_stride


def _layout(steps: Steps, hidden: Tensor, cell: Tensor, weight: Operand) -> _Layout:
    length, batch, size = steps.gates.shape
    width = size // 4
    if not hidden.shape == cell.shape == (batch, width) or sorted(weight.packed.shape) != [width, size]:
        raise ValueError(f"The state or the recurrent weight does not fit gates of shape {tuple(steps.gates.shape)}")
    strides = (1, length) if steps.batch_first else (batch, 1)
    return _Layout(length, batch, width, steps.order[0], steps.order.step, *strides)


def _memory(steps: Steps, *tensors: Tensor) -> list[Tensor]:
    """Each of these [T, B, ...], with its axes in the order in which they lie."""
    return [tensor.transpose(0, 1) if steps.batch_first else tensor for tensor in tensors]


def _is_real(padding: Array | None, sentence: Value) -> Value:
    return sentence >= 0 if padding is None else padding[sentence].equals(0)


def _clear(row: Array, width: Value) -> None:
    for column, left in vectors(width):
        row.store(column, as_type(0, FLOATS), left)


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
    product: _Recurrent,
) -> None:
    width = layout.width
    for step in loop(0, layout.length):
        padding = paddings and paddings + layout.time(step) * layout.batch
        product.run(team, hidden, width, padding, step)
        for sentence, row in layout.rows(team, step):
            own, wide = sentence * width, row * 4 * width
            with when(_is_real(padding, sentence)):
                cells.open_gates(gates + wide, from_inputs + wide, product.out + own * 4, width)
                cells.advance(hidden + own, cell + own, gates + wide, width)
            copy(outputs + row * width, hidden + own, width)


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
    product: _Recurrent,
) -> None:
    width = layout.width
    for step in loop(0, layout.length):
        for sentence, row in layout.rows(team, step):
            own = sentence * width
            _clear(previous + row * width, width)
            with when(_is_real(paddings and paddings + layout.time(step) * layout.batch, sentence)):
                copy(previous + row * width, hidden + own, width)
                copy(earlier_cells + row * width, cell + own, width)
                cells.advance(hidden + own, cell + own, gates + row * 4 * width, width)
    for done in loop(0, layout.length):
        step = layout.length - 1 - done
        for sentence, row in layout.rows(team, step):
            own, wide = sentence * width, row * 4 * width
            for column, left in vectors(width):
                arriving = d_outputs.load(row * width + column, left) + product.out.load(own + column, left)
                d_hidden.store(own + column, d_hidden.load(own + column, left) + arriving, left)
            real = _is_real(paddings and paddings + layout.time(step) * layout.batch, sentence)
            with when(real):
                before = earlier_cells + row * width
                cells.step_back(d_gates + wide, d_cell + own, gates + wide, before, d_hidden + own, width)
                _clear(d_hidden + own, width)
            with when(real ^ 1):
                _clear(d_gates + wide, 4 * width)
        rows = d_gates + layout.time(step) * layout.time_stride * 4 * width
        product.run(team, rows, layout.sentence_stride * 4 * width, None, done)


def forward(steps: Steps, from_inputs: Tensor, hidden: Tensor, cell: Tensor, weight: Operand) -> Tensor:
    outputs, product = steps.new(hidden.shape[1], hidden.dtype), _recurrent(steps, weight, "inputs")
    arrays = (*_memory(steps, outputs, steps.gates, from_inputs), hidden, cell, steps.padding)
    first = hidden.clone() if steps.is_tallied else hidden
    _forward(4 * product.out.numel(), *arrays, _layout(steps, hidden, cell, weight), product)
    for t in steps.order if steps.is_tallied else ():
        steps.statistics(
            "inputs", steps.unless_padded(t, first if t == steps.order[0] else outputs[t - steps.order.step], 0)
        )
    return outputs


def backward(
    steps: Steps, d_outputs: Tensor, d_cell: Tensor, hidden: Tensor, cell: Tensor, weight: Operand
) -> tuple[Tensor, Tensor, Tensor]:
    width, d_hidden, product = (
        hidden.shape[1],
        torch.zeros_like(d_cell, dtype=steps.sum_type),
        _recurrent(steps, weight, "gradients"),
    )
    d_gates, previous = steps.new(4 * width, hidden.dtype), steps.new(width, hidden.dtype)
    sequences = _memory(steps, d_gates, previous, steps.new(width, cell.dtype), d_outputs, steps.gates)
    arrays = (*sequences, d_hidden, d_cell, hidden, cell)
    _backward(16 * product.out.numel(), *arrays, steps.padding, _layout(steps, hidden, cell, weight), product)
    for t in steps.order if steps.is_tallied else ():
        steps.statistics("gradients", d_gates[t])
    return d_gates, previous, d_hidden + product.out
