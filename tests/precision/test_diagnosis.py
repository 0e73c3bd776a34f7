from contextlib import nullcontext

import pytest
import torch
from torch import nn
from toys import flat, mse, sgd

from fpharness import Adam, wrap
from fpharness.precision.diagnostics.probe import Probe

half_modes = pytest.mark.parametrize("mode", ["fp16", "amp"])


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def planted(mode, fault, **options):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Dropout(0.2), Apply(fault), nn.Linear(4, 1))
    nn.init.constant_(model[4].weight, 0.5)
    wrapper, inputs = wrap(model, mode, **options), torch.randn(8, 4)
    return wrapper, lambda: model(inputs).mean()


@half_modes
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda x: x, ("none", None, None)),
        (lambda x: x + 4096 * (x - x.detach()), ("scale_too_high", "3", "backward")),
        (lambda x: x * 1000 * 1000, ("activation_range", "3", "forward")),
        (lambda x: (x - 100).log(), ("diverges_in_fp32", "3", "forward")),
        (lambda x: (x * 0).sqrt(), ("diverges_in_fp32", "3", "backward")),
    ],
)
def test_each_planted_fault_gets_its_cause_and_its_module(mode, fault, expected):
    wrapper, closure = planted(mode, fault)
    found = wrapper.diagnose(closure)
    assert (found.cause, found.module, found.direction) == expected


def test_the_safe_scale_is_the_first_that_does_not_skip():
    wrapper, closure = planted("fp16", lambda x: x, loss_scale=2**20)
    wrapper.model.eval()
    safe = wrapper.diagnose(closure).safe_scale
    while (result := wrapper.step(closure, sgd(wrapper))).skipped:
        pass
    assert result.loss_scale == safe < 2**20


@half_modes
def test_a_diagnosis_changes_nothing(mode):
    ends = []
    for diagnosing in (False, True):
        torch.manual_seed(0)
        wrapper, closure = planted(mode, lambda x: x)
        wrapper.step(closure, sgd(wrapper), update=False)
        if diagnosing:
            assert wrapper.diagnose(closure, loss_scale=2**30).cause == "scale_too_high"
        assert wrapper.step(closure, sgd(wrapper)).applied
        ends.append(flat(wrapper.model.parameters()))
    assert torch.equal(*ends)


@half_modes
def test_the_probe_counts_zeros_subnormals_and_headroom(mode):
    model = nn.Sequential(nn.Linear(4, 1, bias=False))
    wrapper, probe = wrap(model, mode, loss_scale=2**-10), Probe()
    with probe.watching(model):
        wrapper.step(model(torch.tensor([2.0**-20, 2.0**-10, 1, 1024]))[0], sgd(wrapper))
    layer = probe.layers()["0"]
    weights = layer.weights
    assert (layer.dtype, weights.zero, weights.subnormal) == ("float16", 0.25, 0.25)
    assert weights.headroom == pytest.approx(16, abs=0.01)
    assert [weights.lowest_exponent + i for i, count in enumerate(weights.counts) if count] == [-20, -10, 0]
    assert (layer.activations.lowest_exponent, layer.activations.counts) == (-10, [1])


@pytest.mark.parametrize("mode", ["fp16", "fp16-lean"])
def test_probing_changes_no_bit_of_an_update(mode):
    ends = []
    for probing in (False, True):
        torch.manual_seed(0)
        layer = nn.Linear(4, 4)
        wrapper = wrap(model := nn.Sequential(layer, layer, layer), mode, loss_scale=100)
        with Probe().watching(model) if probing else nullcontext():
            ends.append(wrapper.step(mse(model), Adam(model.parameters())).grad_norm)
    assert ends[0] == ends[1]
