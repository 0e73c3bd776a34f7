"""An LSTM layer that keeps little for its backward pass."""

from typing import Any

import torch
from torch import Tensor, nn

from fpharness.kernels.product import add_product, product
from fpharness.kernels.routing import compute_type
from fpharness.numerics.tensors import widen

# On a CPU, torch's fused layer keeps a workspace several times as large as the gates that it needs. From
# this width on, the matrix products take nearly all the time, and a loop over the steps is as fast.
LEAN_FROM_WIDTH = 512


def _close_step(t: int, gates: Tensor, cells: Tensor, outputs: Tensor) -> None:
    """Fill in step ``t`` of the cells and the outputs, from its activated gates."""
    admit, forget, candidate, emit = gates[t].chunk(4, 1)
    torch.mul(admit, candidate, out=cells[t])
    if t:
        cells[t].addcmul_(forget, cells[t - 1])
    torch.mul(emit, cells[t].tanh(), out=outputs[t])


def _room(gates: Tensor) -> list[Tensor]:
    return [gates.new_empty(*gates.shape[:2], gates.shape[2] // 4) for _ in range(2)]


class _LeanLSTM(torch.autograd.Function):
    """From inputs [T, B, I] to outputs [T, B, H], starting from a zero state.

    It keeps the gates alone. The cells and the outputs follow from them without a matrix product.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, w_input: Tensor, w_hidden: Tensor, bias: Tensor) -> Tensor:
        gates = product(inputs.flatten(0, 1), w_input.T, bias).unflatten(0, inputs.shape[:2])
        cells, outputs = _room(gates)
        for t, step in enumerate(gates):
            if t:
                add_product(step, outputs[t - 1], w_hidden.T)
            admit, forget, candidate, emit = step.chunk(4, 1)
            candidate.tanh_()
            for gate in (admit, forget, emit):
                gate.sigmoid_()
            _close_step(t, gates, cells, outputs)
        ctx.save_for_backward(inputs, w_input, w_hidden, gates)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, ...]:
        inputs, w_input, w_hidden, gates = ctx.saved_tensors
        cells, outputs = _room(gates)
        for t in range(len(gates)):
            _close_step(t, gates, cells, outputs)
        d_gates, d_cell = torch.empty_like(gates), torch.zeros_like(cells[0])
        for t in reversed(range(len(gates))):
            d_output = upstream[0][t] + (product(d_gates[t + 1], w_hidden) if t + 1 < len(gates) else 0)
            admit, forget, candidate, emit = gates[t].chunk(4, 1)
            squashed, before = cells[t].tanh(), cells[t - 1] if t else 0
            d_cell.addcmul_(d_output * emit, 1 - squashed * squashed)
            parts = (
                d_cell * candidate * admit * (1 - admit),
                d_cell * before * forget * (1 - forget),
                d_cell * admit * (1 - candidate * candidate),
                d_output * squashed * emit * (1 - emit),
            )
            torch.cat(parts, 1, out=d_gates[t])
            d_cell.mul_(forget)
        d_w_hidden = product(d_gates[1:].flatten(0, 1).T, outputs[:-1].flatten(0, 1))
        d_rows = d_gates.flatten(0, 1)
        d_inputs = product(d_rows, w_input).unflatten(0, inputs.shape[:2])
        return d_inputs, product(d_rows.T, inputs.flatten(0, 1)), d_w_hidden, d_rows.sum(0)


class LSTM(nn.LSTM):
    """One batch-first layer that starts from a zero state, and gives only its outputs."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, batch_first=True)

    def forward(self, inputs: Tensor) -> Tensor:  # type: ignore[override]
        if not inputs.is_cpu or self.hidden_size < LEAN_FROM_WIDTH:
            return super().forward(inputs)[0]
        operands: Any = (
            inputs.transpose(0, 1).contiguous(),
            self.weight_ih_l0,
            self.weight_hh_l0,
            self.bias_ih_l0,
            self.bias_hh_l0,
        )
        dtype = compute_type(*operands)  # as in the fused layer, the operands and the outputs are rounded to it
        steps, w_input, w_hidden, *biases = (widen(operand.to(dtype)) for operand in operands)
        with torch.autocast("cpu", enabled=False):
            return _LeanLSTM.apply(steps, w_input, w_hidden, biases[0] + biases[1]).to(dtype).transpose(0, 1)
