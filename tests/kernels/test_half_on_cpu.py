"""Emulated half precision on a CPU must round, overflow and underflow like torch's native half-precision kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from golden_model import error, golden_loss, golden_model
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from toys import flat, sgd

from fpharness import FP16Optimizer, wrap
from fpharness.kernels.backends import hardware
from fpharness.numerics.tensors import HALF_TYPES

half_modes = pytest.mark.parametrize("mode", ["fp16", "amp"])


@pytest.fixture(autouse=True)
def _without_half_instructions(monkeypatch):
    monkeypatch.setattr(hardware, "CPU_HALF_INSTRUCTIONS", dict.fromkeys(HALF_TYPES, False))


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def packed(layer, x):
    return layer(pack_padded_sequence(x, [5, 3, 2], batch_first=True))[0].data


LAYERS = {
    "linear": lambda: Calling(nn.Linear(8, 8), lambda m, x: m(x)),
    "matmul": lambda: Calling(nn.Linear(8, 8), lambda m, x: (x + m.bias) @ m.weight),
    "bmm": lambda: Calling(nn.Linear(8, 8), lambda m, x: torch.bmm(m(x), x.mT)),
    "einsum": lambda: Calling(nn.Linear(8, 8), lambda m, x: torch.einsum("bti,oi->bto", x + m.bias, m.weight)),
    "conv": lambda: Calling(nn.Conv1d(5, 4, 3), lambda m, x: m(x)),
    "lstm": lambda: Calling(nn.LSTM(8, 8, 2, bidirectional=True), lambda m, x: m(x)[1][0]),
    "packed lstm": lambda: Calling(nn.LSTM(8, 8, 2), packed),
    "gru": lambda: Calling(nn.GRU(8, 8, 2, batch_first=True), lambda m, x: m(x)[0]),
    "rnn": lambda: Calling(nn.RNN(8, 8), lambda m, x: m(x)[0]),
    "lstm cell": lambda: Calling(nn.LSTMCell(8, 8), lambda m, x: m(x[0], m(x[1]))[0]),
    "gru cell": lambda: Calling(nn.GRUCell(8, 8), lambda m, x: m(x[0], m(x[1]))),
    "attention": lambda: Calling(nn.MultiheadAttention(8, 2), lambda m, x: m(x, x, x)[0]),
    "fused attention": lambda: Calling(nn.Linear(8, 8), lambda m, x: F.scaled_dot_product_attention(m(x), x, x)),
    "checkpoint": lambda: Calling(nn.LSTM(8, 8), lambda m, x: checkpoint(m, x, use_reentrant=False)[0]),
}


class SlowKernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_matmul = any(word in str(func) for word in ("mm.", "convolution", "rnn", "attention"))
        if is_matmul and any(isinstance(arg, torch.Tensor) and arg.dtype in HALF_TYPES for arg in args):
            self.seen.add(str(func))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", ["fp16", "amp", "amp-bf16"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_give_half_results_near_float64_without_a_slow_kernel(name, mode):
    model, x = LAYERS[name](), torch.randn(3, 5, 8)
    reference = copy.deepcopy(model).double()
    (expected := reference(x.double())).square().mean().backward()
    wrapper = wrap(model, mode, fp32_outputs=False, loss_scale=256)
    before = flat(wrapper.parameters())
    with SlowKernels() as slow:
        output = model(x)
        assert wrapper.step(output.float().square().mean(), sgd(wrapper)).applied
    tolerance = 4 * torch.finfo(output.dtype).eps
    assert output.dtype == (torch.bfloat16 if "bf16" in mode else torch.float16)
    assert error(output, expected.detach()) < tolerance
    assert error(before - flat(wrapper.parameters()), flat(p.grad for p in reference.parameters())) < tolerance
    assert not slow.seen


def test_an_upcast_matmul_nearly_always_equals_the_native_half_one():
    layer, x = nn.Linear(64, 64), torch.randn(32, 64)
    native = copy.deepcopy(layer).half()(x.half()).float()
    FP16Optimizer(layer)
    assert (layer(x) == native).float().mean() > 0.98


def chain(*gains):
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in gains))
    for layer, gain in zip(model, gains, strict=True):
        nn.init.constant_(layer.weight, gain)
    return model


@half_modes
def test_activations_overflow(mode):
    wrapper = wrap(chain(300, 300, 1e-3), mode, loss_scale=1)
    assert wrapper.step(wrapper.model(torch.ones(1))[0], sgd(wrapper)).reason == "loss"


@half_modes
def test_activation_gradients_overflow_on_their_own(mode):
    for scale, overflows in ((32, False), (128, True)):
        wrapper = wrap(chain(1, 1000), mode, loss_scale=scale)  # the weight gradients stay below 200
        assert wrapper.step(wrapper.model(torch.tensor([1e-3]))[0], sgd(wrapper)).skipped == overflows


@half_modes
def test_activation_gradients_underflow_on_their_own(mode):
    for scale, expected in ((1, 0), (8192, 1e-5)):
        wrapper = wrap(chain(2**-10, 1e-4), mode, loss_scale=scale)  # a weight gradient of 1e-5 would fit
        wrapper.step(wrapper.model(torch.tensor([1000.0]))[0] * 1e-4, sgd(wrapper))
        assert 2**-10 - wrapper.fp32_params[0].item() == pytest.approx(expected, rel=1e-2)


def test_the_activations_between_stacked_recurrent_layers_are_rounded():
    layers = [nn.RNN(1, 1, num_layers=2, nonlinearity="relu", bias=False) for _ in range(2)]
    for layer, gain in zip(layers, (100, 1000), strict=True):
        nn.init.constant_(layer.weight_ih_l0, gain)
        nn.init.constant_(layer.weight_ih_l1, 1e-3)
        FP16Optimizer(layer)
    assert [layer(torch.full((1, 1), 100.0))[0].isfinite().item() for layer in layers] == [True, False]


def test_sums_and_losses_inside_a_model_run_in_fp32():
    ids = torch.zeros(100_000, dtype=torch.long)
    model = Calling(nn.Linear(1, 8), lambda m, x: (F.cross_entropy(m(x) * 0, ids, reduction="sum"), x.sum()))
    FP16Optimizer(model)
    assert [value.item() for value in model(torch.ones(len(ids), 1))] == pytest.approx([207944, 100_000], rel=1e-3)


def test_gradients_of_a_repeated_token_add_up_in_fp32():
    wrapper = FP16Optimizer(nn.Embedding(2, 1), loss_scale=1)
    assert wrapper.step(wrapper.model(torch.zeros(4096, dtype=torch.long)).sum(), sgd(wrapper)).grad_norm == 4096


def largest_safe_exponent(gradients_at):
    return max(exponent for exponent in range(6, 24) if all(g.isfinite().all() for g in gradients_at(2.0**exponent)))


@half_modes
def test_the_largest_safe_scale_is_that_of_native_half_kernels(mode):
    from golden_model import TENSORS

    from benchmarks.stock import StockGNMT

    source, target, native = TENSORS["source"], TENSORS["target"], StockGNMT(24, 24, 4).eval()
    native.load_ours(golden_model().state_dict())
    native.half().classifier.register_forward_hook(lambda layer, inputs, logits: logits.float())
    wrap(model := golden_model(), mode)
    losses = {native: native(source, (source != 0).sum(1), target) / 8, model: golden_loss(model) / 8}
    theirs, ours = (
        largest_safe_exponent(
            lambda s, m=m, loss=loss: torch.autograd.grad(loss * s, m.parameters(), retain_graph=True)
        )
        for m, loss in losses.items()
    )
    assert 6 < theirs < 23
    assert abs(ours - theirs) <= 1


@half_modes
def test_gnmt_underflows_at_a_small_scale(mode):
    zeros = {}
    for scale in (1e-6, 1024):
        wrap(model := golden_model(), mode)
        zeros[scale] = (
            (flat(torch.autograd.grad(golden_loss(model) / 8 * scale, model.parameters())) == 0).double().mean()
        )
    assert zeros[1024] < 0.02 < 0.9 < zeros[1e-6]


def test_a_cpu_with_bf16_instructions_uses_them(monkeypatch):
    monkeypatch.setattr(hardware, "CPU_HALF_INSTRUCTIONS", dict.fromkeys(HALF_TYPES, True))
    expected = golden_loss(golden_model()).item()
    wrapper = wrap(model := golden_model(), "bf16")
    with SlowKernels() as native:
        result = wrapper.step(golden_loss(model), sgd(wrapper))
    assert result.applied and result.loss == pytest.approx(expected, rel=2e-2)
    assert "aten.mm.default" in native.seen
