import pytest
import torch

from fpharness import wrap
from fpharness.kernels.dispatch import recurrent
from fpharness.kernels.ops import lstm
from fpharness.kernels.ops.lstm_layer import next_state
from fpharness.translation.models.layers import LSTM


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize(("mode", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3), ("amp", 2e-3)])
def test_our_lstm_layer_matches_torch(monkeypatch, without_kernels, mode, tolerance, steps):
    wrap(layer := LSTM(5, 7), mode, fp32_outputs=False)
    inputs, grad_outputs, found = torch.randn(3, steps, 5, requires_grad=True), torch.randn(3, steps, 7), []
    monkeypatch.setattr(lstm, "prefers_our_layer", lambda *_: False)
    monkeypatch.setattr(recurrent, "prefers_our_layer", lambda *_: False)
    for width in (8, 7):
        monkeypatch.setattr(lstm, "LEAN_FROM_WIDTH", width)
        outputs = layer(inputs)
        found.append((outputs, *torch.autograd.grad((outputs * grad_outputs).sum(), [inputs, *layer.parameters()])))
    if mode == "fp32":
        torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance / 10)
    for theirs, ours in zip(*found, strict=True):  # in FP16, ours also rounds the state between steps
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("mode", ["fp16", "amp"])
def test_the_gates_gradients_underflow_in_fp16_as_on_a_gpu(request, mode, fused):
    """Each gate's gradient rounds to zero in FP16, although their sum over the batch would not."""
    if not fused:
        request.getfixturevalue("without_kernels")
    found = {}
    for name in ("fp32", mode):
        torch.manual_seed(0)
        wrapper = wrap(layer := torch.nn.LSTM(4, 4), name, loss_scale=1)
        wrapper.scale(layer(torch.full((1, 512, 4), 0.1))[0].sum() * 2.0**-24).backward()
        found[name] = layer.bias_ih_l0.grad.abs().max()
    assert found["fp32"] > 2.0**-20 and found[mode] == 0


@pytest.mark.parametrize("fused", [True, False])
def test_each_fp16_step_reads_the_hidden_state_that_the_last_one_wrote(request, fused):
    if not fused:
        request.getfixturevalue("without_kernels")
    wrap(layer := torch.nn.LSTM(16, 16), "fp16")
    inputs = torch.randn(6, 50, 16).half()
    outputs = layer(inputs)[0].double()
    w_input, w_hidden, *biases = (weight.detach().half().double() for weight in layer.parameters())
    cell, same = 0, []
    for step, before in enumerate([torch.zeros_like(outputs[0]), *outputs[:-1]]):
        hidden, cell = next_state(inputs[step].double() @ w_input.T + before @ w_hidden.T + sum(biases), cell)
        same.append(hidden.half() == outputs[step])
    assert torch.stack(same).float().mean() > 0.99
