"""Our models' LSTM layer: the choice of its kernel, and a kernel that keeps little for its backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fpharness.kernels.narrow_lstm import narrow_layer
from fpharness.kernels.product import Product, compound_product
from fpharness.kernels.scope import as_written, current_mode, mode_for

# On a CPU, torch's fused layer keeps a workspace several times as large as the gates that it needs. From
# this width on, the matrix products take nearly all the time, and a loop over the steps is as fast.
LEAN_FROM_WIDTH = 512


def _close_step(t: int, gates: Tensor, cells: Tensor, outputs: Tensor) -> None:
    """Fill in step ``t`` of the cells and the outputs, from its activated gates."""
    input_gate, forget_gate, candidate, output_gate = gates[t].chunk(4, 1)
    torch.mul(input_gate, candidate, out=cells[t])
    if t:
        cells[t].addcmul_(forget_gate, cells[t - 1])
    torch.mul(output_gate, cells[t].tanh(), out=outputs[t])


def _state_buffers(gates: Tensor) -> list[Tensor]:
    return [gates.new_empty(*gates.shape[:2], gates.shape[2] // 4) for _ in range(2)]


class _LeanLSTM(torch.autograd.Function):
    """From inputs [T, B, I] to outputs [T, B, H], starting from a zero state. As in torch's, nothing inside is rounded.

    It keeps the gates alone. The cells and the outputs follow from them without a matrix product.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, w_input: Tensor, w_hidden: Tensor, bias: Tensor) -> Tensor:
        ctx.product = product = Product(mode_for(None, (inputs,)), inputs.device)
        gates = product.multiply(inputs.flatten(0, 1), w_input.T, bias).unflatten(0, inputs.shape[:2])
        cells, outputs = _state_buffers(gates)
        for t, step in enumerate(gates):
            if t:
                product.accumulate(step, outputs[t - 1], w_hidden.T)
            input_gate, forget_gate, candidate, output_gate = step.chunk(4, 1)
            candidate.tanh_()
            for gate in (input_gate, forget_gate, output_gate):
                gate.sigmoid_()
            _close_step(t, gates, cells, outputs)
        ctx.save_for_backward(inputs, w_input, w_hidden, gates)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, ...]:
        (inputs, w_input, w_hidden, gates), multiply = ctx.saved_tensors, ctx.product.multiply
        with as_written(inputs.device):
            cells, outputs = _state_buffers(gates)
            for t in range(len(gates)):
                _close_step(t, gates, cells, outputs)
            d_gates, d_cell = torch.empty_like(gates), torch.zeros_like(cells[0])
            for t in reversed(range(len(gates))):
                d_output = upstream[0][t] + (multiply(d_gates[t + 1], w_hidden) if t + 1 < len(gates) else 0)
                input_gate, forget_gate, candidate, output_gate = gates[t].chunk(4, 1)
                tanh_cell, previous_cell = cells[t].tanh(), cells[t - 1] if t else 0
                d_cell.addcmul_(d_output * output_gate, 1 - tanh_cell * tanh_cell)
                parts = (
                    d_cell * candidate * input_gate * (1 - input_gate),
                    d_cell * previous_cell * forget_gate * (1 - forget_gate),
                    d_cell * input_gate * (1 - candidate * candidate),
                    d_output * tanh_cell * output_gate * (1 - output_gate),
                )
                torch.cat(parts, 1, out=d_gates[t])
                d_cell.mul_(forget_gate)
            d_w_hidden = multiply(d_gates[1:].flatten(0, 1).T, outputs[:-1].flatten(0, 1))
            d_rows = d_gates.flatten(0, 1)
            d_inputs = multiply(d_rows, w_input).unflatten(0, inputs.shape[:2])
            return d_inputs, multiply(d_rows.T, inputs.flatten(0, 1)), d_w_hidden, d_rows.sum(0)


def _layer(inputs: Tensor, w_input: Tensor, w_hidden: Tensor, b_input: Tensor, b_hidden: Tensor) -> Tensor:
    return _LeanLSTM.apply(inputs, w_input, w_hidden, b_input + b_hidden)


def lstm_outputs(
    inputs: Tensor, weights: Sequence[Tensor], padding: Tensor | None, fused: Callable[[Tensor], Any]
) -> Tensor:
    """The outputs [B, T, H] for ``inputs`` [B, T, I], from the four weights of one layer, on the kernel that suits.

    ``fused`` is torch's. The outputs at ``padding`` [B, T], which comes last, mean nothing.
    """
    mode, width = mode_for(current_mode(), (inputs, *weights)), weights[1].shape[1]
    if mode.operands is None and not (inputs.is_cpu and width >= LEAN_FROM_WIDTH):
        return fused(inputs)[0]
    with as_written(inputs.device):
        steps = inputs.transpose(0, 1).contiguous()
        if mode.operands is None:
            return compound_product(mode, inputs.device).through(_layer, (steps, *weights), {}).transpose(0, 1)
        zeros, padding = inputs.new_zeros(len(inputs), width), None if padding is None else padding.T[:, :, None]
        return narrow_layer(steps, (zeros, zeros), weights, padding, mode)[0].transpose(0, 1)
