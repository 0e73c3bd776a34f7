import pytest
import torch

from fpharness import wrap
from fpharness.kernels.ops import lstm
from fpharness.models.layers import LSTM


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize(("mode", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3), ("amp", 2e-3)])
def test_the_lean_lstm_equals_torchs(monkeypatch, without_kernels, mode, tolerance, steps):
    wrap(layer := LSTM(5, 7), mode, fp32_outputs=False)
    inputs, grad_outputs, found = torch.randn(3, steps, 5, requires_grad=True), torch.randn(3, steps, 7), []
    for width in (8, 7):
        monkeypatch.setattr(lstm, "LEAN_FROM_WIDTH", width)
        outputs = layer(inputs)
        found.append((outputs, *torch.autograd.grad((outputs * grad_outputs).sum(), [inputs, *layer.parameters()])))
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance / 10)
