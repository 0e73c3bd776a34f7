"""One direction of one LSTM layer, in any mode.

The input matmul and the two weight gradients are each one matmul over the whole sequence. Only the recurrent matmul and
its input gradient run step by step. A quantized mode always orders the rows time-major. Neighboring rows can share a
scale, so batch-major order would give a different result.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.kernels.cpu import recurrence as kernel
from fpharness.kernels.cpu.availability import fusable
from fpharness.kernels.derivatives import needs_reference, reference_gradients
from fpharness.kernels.dispatch.scope import as_written
from fpharness.kernels.matmul import Matmul, column_sums, linear
from fpharness.kernels.ops import recurrence as reference
from fpharness.kernels.ops.recurrence import Steps, as_rows, from_rows
from fpharness.kernels.quantization import has_kernel
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import map_floats
from fpharness.numerics.operands import Operand
from fpharness.numerics.rounding import dtype_of
from fpharness.numerics.tensors import upcast

State = tuple[Tensor, Tensor]


def _runner(matmul: Matmul, role: str, dtype: torch.dtype, weight: Operand, *tensors: Tensor) -> Any:
    """Return the module that runs the time steps on a state of ``dtype``: the CPU kernel, or its reference."""
    suits = not matmul.mode.forward.delayed and (matmul.mode.roles.scaling or matmul.dtype == dtype)
    return (
        kernel
        if suits and has_kernel(matmul.mode, role) and weight.packed is not None and fusable(*tensors)
        else reference
    )


def _copy(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype, copy=True, memory_format=torch.contiguous_format)


class _Layer(torch.autograd.Function):
    """The LSTM layer. It saves the gates, and recomputes the cells and outputs from them in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        hidden: Tensor,
        cell: Tensor,
        w_input: Tensor,
        w_hidden: Tensor,
        bias: Tensor | None,
        padding: Tensor | None,
        matmul: Matmul,
        batch_first: bool,
        reverse: bool,
    ) -> State:
        cell_dtype = torch.promote_types(matmul.dtype, torch.float32)
        sum_type = matmul.dtype if matmul.mode.operands else cell_dtype
        operand = matmul.inputs(as_rows(inputs, batch_first))
        sums = matmul.multiply(operand, matmul.weights(w_input).T, bias, sum_type).contiguous()
        gates = sums if sums.dtype == cell_dtype else torch.zeros_like(sums, dtype=cell_dtype)
        ctx.save_for_backward(inputs, hidden, cell, w_input, w_hidden, bias, padding, gates)
        ctx.settings = matmul, sum_type, batch_first, reverse
        sums, gates = (from_rows(rows, len(inputs), batch_first) for rows in (sums, gates))
        steps = Steps(matmul, sum_type, gates, padding, batch_first, reverse)
        weight = matmul.packed_weights(w_hidden, 1)
        hidden, cell = _copy(hidden, matmul.dtype), _copy(cell, cell_dtype)
        with matmul.counted(2 * gates.numel() * w_hidden.shape[1]):
            runner = _runner(matmul, "inputs", hidden.dtype, weight, sums, hidden, cell)
            return runner.forward(steps, sums, hidden, cell, weight), cell

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, hidden, cell, w_input, w_hidden, bias, padding, gates = ctx.saved_tensors
        (forward, sum_type, batch_first, reverse), needed = ctx.settings, ctx.needs_input_grad
        matmul = forward.for_backward()
        sum_type = matmul.dtype if forward.mode.pair else sum_type
        with as_written(inputs.device):
            if needs_reference(grad_outputs):
                operands = (inputs, hidden, cell, w_input, w_hidden, bias, padding, reverse, forward.mode)
                return reference_gradients(ctx, _reference, operands, grad_outputs)
            steps = Steps(matmul, sum_type, from_rows(gates, len(inputs), batch_first), padding, batch_first, reverse)
            d_outputs = from_rows(as_rows(grad_outputs[0], batch_first), len(inputs), batch_first)
            d_cell, weight = _copy(grad_outputs[1], gates.dtype), matmul.packed_weights(w_hidden, 0)
            tensors = d_outputs, d_cell, _copy(hidden, forward.dtype), _copy(cell, gates.dtype)
            with matmul.counted(2 * gates.numel() * w_hidden.shape[1]):
                runner = _runner(matmul, "gradients", forward.dtype, weight, *tensors)
                d_gates, previous, d_hidden = runner.backward(steps, *tensors, weight)
            d_rows, rows = as_rows(d_gates, batch_first), as_rows(inputs, batch_first)
            dtype = None if forward.mode.operands else inputs.dtype
            dy = matmul.shared_gradient(d_rows)
            d_inputs = matmul.input_gradient(dy, w_input, dtype) if needed[0] else None
            return (
                None if d_inputs is None else from_rows(d_inputs, len(inputs), batch_first),
                d_hidden if needed[1] else None,
                d_cell if needed[2] else None,
                matmul.weight_gradient(dy, rows, dtype) if needed[3] else None,
                matmul.weight_gradient(dy, as_rows(previous, batch_first), dtype) if needed[4] else None,
                column_sums(d_rows, forward.dtype) if needed[5] else None,
                *[None] * 4,
            )


def next_state(sums: Tensor, cell: Tensor) -> State:
    """Return the next hidden and cell states, given the four gates' pre-activations concatenated in ``sums``."""
    input_gate, forget_gate, candidate, output_gate = sums.chunk(4, -1)
    cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), candidate.tanh())
    return output_gate.sigmoid() * cell.tanh(), cell


def _reference(
    inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    w_input: Tensor,
    w_hidden: Tensor,
    bias: Tensor | None,
    padding: Tensor | None,
    reverse: bool,
    mode: Mode,
) -> State:
    """Run the layer in differentiable torch operations. They compute in FP32, except for a quantized mode's matmuls."""

    def multiply(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return upcast(linear(rows, weight, bias, mode)) if mode.operands else F.linear(rows, weight, bias)

    outputs, from_inputs = {}, multiply(inputs, w_input, bias)
    for t in range(len(inputs))[:: -1 if reverse else 1]:
        operand = hidden if padding is None else hidden.masked_fill(padding[t], 0)
        state = next_state(from_inputs[t] + multiply(operand, w_hidden, None), cell)
        if mode.operands:  # this cast rounds the hidden state's gradient too
            state = state[0].to(dtype_of(mode.compute)), state[1]
        if padding is not None:
            state = (torch.where(padding[t], hidden, state[0]), torch.where(padding[t], cell, state[1]))
        outputs[t], (hidden, cell) = state[0], state
    return torch.stack([outputs[t] for t in range(len(inputs))]), cell


def lstm_layer(
    inputs: Tensor, state: State, weights: Sequence[Tensor], padding: Tensor | None, mode: Mode, reverse: bool = False
) -> tuple[Tensor, State]:
    """Return the outputs [T, B, H] and the final state, for ``inputs`` [T, B, I] with ``padding`` [T, B, 1]."""
    matmul, width = Matmul(mode, inputs.device), weights[1].shape[1]
    if not inputs.shape[0]:
        raise RuntimeError("An LSTM needs a sequence of at least one step")
    if any(part.shape != (inputs.shape[1], width) for part in state) or {len(w) for w in weights} != {4 * width}:
        raise RuntimeError(f"An LSTM of width {width} cannot take a state of shape {tuple(state[0].shape)}")
    if mode.operands is None:  # a quantized mode starts from the original values, to avoid rounding twice
        inputs, state, weights = map_floats(matmul.result, (inputs, state, weights))
    w_input, w_hidden, *biases = weights
    bias = upcast(biases[0]) + biases[1] if biases else None
    bias = bias if bias is None or mode.operands is None else matmul.result(bias)
    if padding is not None:
        inputs, padding = inputs.masked_fill(padding, 0), padding.expand(*inputs.shape[:2], 1).contiguous()
    batch_first = mode.operands is None and inputs.stride(1) > inputs.stride(0)
    outputs, cell = _Layer.apply(inputs, *state, w_input, w_hidden, bias, padding, matmul, batch_first, reverse)
    masked = outputs if padding is None else outputs.masked_fill(padding, 0)
    return masked, (outputs[0 if reverse else -1], matmul.result(cell))
