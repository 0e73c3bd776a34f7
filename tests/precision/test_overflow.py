"""An overflow that the model hides causes no skip, so the wrapper has to watch for it."""

import pytest
import torch
from torch import nn
from toys import sgd

from fpharness import wrap

half_modes = pytest.mark.parametrize("mode", ["fp16", "amp"])


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.wo, self.body = nn.Linear(8, 8), body
        nn.init.constant_(self.wo.weight, 1)

    def forward(self, inputs):
        return self.body(self.wo, inputs)


def wrapped(body, mode, **options):
    model, inputs = nn.Sequential(Block(body), nn.LayerNorm(8)), torch.ones(2, 8)
    wrapper = wrap(model, mode, loss_scale=1, **options)
    return wrapper, lambda size=1: model(inputs * size)[0, 0]


HIDDEN = {
    "a clamp": ("0.wo", lambda wo, x: wo(x * 1e4).clamp(-6e4, 6e4)),
    "a negative value": ("0.wo", lambda wo, x: wo(x * -1e4).nan_to_num()),
    "a residual sum": ("0", lambda wo, x: (wo(x * 5e3) + wo(x * 5e3)).tanh()),
}
MASKS = {
    "infinite": lambda wo, x: (wo(x) + torch.tensor([0, -torch.inf] * 4).half()).softmax(1),
    "cast from FP32": lambda wo, x: (wo(x) + torch.tensor([0, -1e9] * 4).half()).softmax(1),
    "multiplied out": lambda wo, x: (wo(x) + torch.tensor([0, 1] * 4).half() * -1e9).softmax(1),
    "the lowest value": lambda wo, x: (wo(x * -10) + torch.tensor([0, -65504] * 4).half()).softmax(1),
}


@half_modes
@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_overflow_gives_one_warning_and_the_diagnosis_has_the_cure(mode, name, caplog):
    module, body = HIDDEN[name]
    wrapper, closure = wrapped(body, mode)
    assert all(wrapper.step(closure, sgd(wrapper, 0)).applied for _ in range(3))
    assert len(caplog.messages) == 1 and f'layers={{"{module}": "fp32"}}' in caplog.messages[0]
    found = wrapper.diagnose(closure)
    assert (found.cause, found.module, found.direction) == ("activation_range", module, "forward")
    wrapper, closure = wrapped(body, mode, layers=found.layers)
    assert wrapper.step(closure, sgd(wrapper)).applied and len(caplog.messages) == 1
    assert wrapper.diagnose(closure).cause == "none"


def test_an_overflow_that_begins_later_is_found_too(caplog):
    wrapper, closure = wrapped(lambda wo, x: wo(x).clamp(-6e4, 6e4), "fp16")
    for size in [1] * 25 + [1e4] * 10:
        wrapper.step(closure(size), sgd(wrapper, 0))
    assert len(caplog.messages) == 1


@half_modes
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_no_overflow(mode, name, caplog):
    wrapper, closure = wrapped(MASKS[name], mode)
    assert wrapper.step(closure, sgd(wrapper)).applied and not caplog.messages
    assert wrapper.diagnose(closure).cause == "none"


def test_among_several_overflows_the_diagnosis_names_the_layer_with_weights_and_cures_all():
    model = nn.Sequential(*(Block(HIDDEN[name][1]) for name in ("a residual sum", "a clamp")), nn.LayerNorm(8))
    found = wrap(model, "fp16", loss_scale=1).diagnose(lambda: model(torch.ones(8))[0])
    assert (found.module, set(found.layers)) == ("1.wo", {"0", "1.wo"})


@pytest.mark.parametrize(("factor", "harmful"), [(0.044715, False), (1e-6, True)])
def test_an_infinity_is_harmless_only_where_the_function_would_have_saturated(factor, harmful, caplog):
    class Gelu(nn.Linear):
        def forward(self, inputs):
            x = super().forward(inputs)
            return x * (1 + torch.tanh(0.8 * (1e-3 * x + factor * torch.pow(x, 3.0))))

    nn.init.ones_((model := Gelu(1, 1, bias=False)).weight)
    wrapper = wrap(model, "fp16", loss_scale=1)
    assert wrapper.step(model(torch.tensor([[50.0]])).sum(), torch.optim.SGD(model.parameters())).applied
    assert ("the model hides it" in caplog.text) == harmful
