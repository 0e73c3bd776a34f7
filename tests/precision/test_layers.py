"""A mode for each layer, in models that are not ours."""

import copy
import shlex

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import flat, mlp, mse, sgd

from fpharness import Adam, FP32Optimizer, wrap
from fpharness.precision.diagnostics.probe import Probe

half_modes = pytest.mark.parametrize("mode", ["fp16", "amp", "bf16", "amp-bf16", "fp16-pure"])


class HandWrittenNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, values):
        return self.weight * values * torch.rsqrt(values.pow(2).mean(-1, keepdim=True) + 1e-6)


class Loud(nn.Module):
    """The output of ``block.wo`` is far beyond 65,504."""

    def __init__(self, norm=nn.LayerNorm, residual="none"):
        super().__init__()
        self.first, self.norm, self.last, self.residual = nn.Linear(8, 8), norm(8), nn.Linear(8, 8), residual
        self.block = nn.ModuleDict({"wi": nn.Linear(8, 8), "wo": nn.Linear(8, 8)})
        self.block.wo.weight.data *= 1e7

    def forward(self, inputs):
        hidden = self.first(inputs)
        loud = self.block.wo(self.block.wi(hidden).tanh())
        if self.residual == "in place":
            hidden = hidden.clone()
            hidden += loud
        else:
            hidden = hidden + loud if self.residual == "plain" else loud
        return self.last(self.norm(hidden))


NORMS = [nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d, lambda size: nn.GroupNorm(2, size), HandWrittenNorm]


def relative_error(found, expected):
    return float((found - expected).detach().norm() / expected.detach().norm())


def types_that_ran(model, call):
    with (probe := Probe()).watching(model):
        call()
    return {name: layer.dtype for name, layer in probe.layers().items()}


@half_modes
@pytest.mark.parametrize("residual", ["none", "plain", "in place"])
@pytest.mark.parametrize("norm", NORMS)
def test_an_output_beyond_fp16_survives_in_an_fp32_layer(mode, norm, residual):
    model, inputs = Loud(norm, residual), torch.randn(32, 8)
    reference = copy.deepcopy(model)
    (expected := reference(inputs)).square().mean().backward()
    wrapper = wrap(model, mode, layers={"*.wo": "fp32"}, loss_scale=256)
    tolerance = 4 * torch.finfo(torch.bfloat16 if "bf16" in mode else torch.float16).eps
    assert relative_error(model(inputs), expected) < tolerance
    result = wrapper.step(model(inputs).square().mean(), Adam(wrapper.parameters()))
    assert result.grad_norm == pytest.approx(flat(p.grad for p in reference.parameters()).norm(), rel=2 * tolerance)


@pytest.mark.parametrize(("mode", "norm_type"), [("fp16", "float16"), ("amp", "float32")])
def test_only_the_named_layer_runs_in_fp32(mode, norm_type):
    wrap(model := Loud(), mode, layers={"*.wo": "fp32"})
    half = dict.fromkeys(("first", "block.wi", "last"), "float16")
    assert types_that_ran(model, lambda: model(torch.ones(2, 8))) == half | {"block.wo": "float32", "norm": norm_type}


@half_modes
def test_an_fp32_layer_has_fp32_weights_buffers_inputs_and_outputs(mode):
    class Exact(nn.Linear):
        def forward(self, inputs):
            outputs = super().forward(inputs) + self.offset
            assert {t.dtype for t in (inputs, self.weight, self.offset, outputs)} == {torch.float32}
            return outputs

    model, inputs = nn.Sequential(Exact(4, 4), nn.Linear(4, 4), Exact(4, 4)), torch.randn(3, 4)
    for layer in model[::2]:
        layer.register_buffer("offset", torch.tensor(1.0001))
    expected = model[0](inputs)
    wrap(model, mode, layers={"[02]": "fp32"})
    model[0].register_forward_hook(
        lambda _, args, outputs: torch.testing.assert_close(outputs, expected, rtol=0, atol=0)
    )
    assert model(inputs).isfinite().all()


def test_a_match_covers_children_and_the_last_match_wins():
    def stored(layers):
        with wrap(model := Loud(), "fp16", layers=layers).compute():
            return [layer.weight.dtype for layer in (model.first, *model.block.values())]

    assert stored({"block": "fp32", "*.wi": "bf16"}) == [torch.float16, torch.bfloat16, torch.float32]
    assert stored({"*.wi": "bf16", "block": "fp32"}) == [torch.float16, torch.float32, torch.float32]
    assert stored({"*": "bf16"}) == [torch.bfloat16] * 3


@pytest.mark.parametrize(
    "after",
    [lambda: nn.LSTM(4, 4, 2), lambda: nn.GRUCell(4, 4), lambda: nn.Conv1d(3, 3, 1), nn.PReLU],
)
@pytest.mark.parametrize(("mode", "first"), [("fp16", "fp32"), ("fp16", "bf16"), ("bf16", "amp"), ("amp", "bf16")])
def test_matmuls_round_inputs_from_another_mode(after, mode, first):
    model, inputs = nn.Sequential(nn.Linear(4, 4), after()), torch.randn(3, 4)
    outputs = lambda: found[0] if isinstance(found := model(inputs), tuple) else found  # noqa: E731
    expected = outputs()
    wrap(model, mode, layers={"0": first}, fp32_outputs=False)
    assert outputs().dtype == (torch.bfloat16 if mode == "bf16" else torch.float16)
    assert relative_error(outputs(), expected) < 0.02


def test_an_fp32_model_upcasts_the_output_of_its_half_layer():
    class Squares(nn.Sequential):
        def forward(self, inputs):
            return self[0](inputs) * 1e6, self[0](inputs * 1e3) ** 2

    model, inputs = Squares(nn.Linear(4, 4)), torch.randn(3, 4)
    expected = model(inputs)
    FP32Optimizer(model, layers={"0": "fp16"})
    assert max(map(relative_error, model(inputs), expected)) < 3e-3


@pytest.mark.parametrize("wide", ["0", "1"])
def test_a_tied_weight_is_rounded_by_each_layer_for_itself(wide):
    model = nn.Sequential(nn.Embedding(1, 1), nn.Linear(1, 1, bias=False))
    model[1].weight = nn.init.constant_(model[0].weight, 1.0003)  # which FP16 rounds to 1
    wrapper = wrap(model, "fp16", layers={wide: "fp32"}, loss_scale=1)
    ids, ones = torch.zeros(1, dtype=torch.long), torch.ones(1)
    assert model[0].weight is model[1].weight and model[0].weight.dtype == torch.float32
    exact = [model[0](ids).item() > 1, model[1](ones).item() > 1]
    assert exact == [wide == "0", wide == "1"]
    assert wrapper.step(model(ids).sum(), sgd(wrapper)).grad_norm == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize(
    ("mode", "layers", "scale"),
    [
        ("fp32", {"0": "fp16"}, 512),
        ("bf16", {"0": "amp"}, 512),
        ("bf16", {"0": "fp32"}, 1),
        ("fp16", {"*": "fp32"}, 1),
        ("fp32", {"0": "fp16", "?": "bf16"}, 1),
    ],
)
def test_the_loss_is_scaled_if_any_layer_needs_it(mode, layers, scale):
    wrapper = wrap(model := mlp(), mode, layers=layers, loss_scale=512)
    result, plain = wrapper.step(mse(model), sgd(wrapper)), FP32Optimizer(mlp())
    assert result.loss_scale == scale
    assert result.grad_norm == pytest.approx(plain.step(mse(plain.model), sgd(plain)).grad_norm, rel=0.02)


def test_only_the_layers_in_fp16_pure_get_half_moments():
    wrapper = wrap(model := mlp(), "fp16-pure", layers={"2": "fp32"}, loss_scale=64)
    wrapper.step(mse(model), optimizer := Adam(wrapper.parameters()))
    assert [optimizer.state[model[i].weight]["exp_avg"].dtype for i in (0, 2)] == [torch.float16, torch.float32]


@pytest.mark.parametrize(("mode", "inner"), [("fp16", "fp32"), ("amp", "fp32"), ("fp32", "amp"), ("fp16", "bf16")])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_a_layer_in_its_own_mode(mode, inner, reentrant):
    class Repeating(nn.Linear):
        def forward(self, inputs):
            part = lambda values: F.linear(values, self.weight, self.bias).tanh()  # noqa: E731
            return checkpoint(part, inputs, use_reentrant=reentrant) if self.training else part(inputs)

    ends = []
    for repeating in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), Repeating(4, 1)).train(repeating)
        wrapper = wrap(model, mode, layers={"1": inner}, loss_scale=64)
        assert wrapper.step(mse(model), sgd(wrapper)).applied
        ends.append(flat(wrapper.parameters()))
    assert torch.equal(*ends)


def test_unwrapping_or_wrapping_again_leaves_no_layer_in_its_mode():
    expected = mse(mlp())
    model = wrap(mlp(), "amp", layers={"0": "bf16"}).unwrap()
    assert mse(model) == expected and not any("forward" in vars(module) for module in model.modules())
    wrap(model, "fp32", layers={"0": "amp"})
    wrap(model, "fp32")
    assert mse(model) == expected


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"*.w0": "fp32"}, r"'\*\.w0' matches no module. The nearest names are block.w[io], block.w[io]"),
        ({"wo": "fp32"}, "nearest names are block.wo"),
        ({"first.weight": "fp32"}, "nearest names are first"),
        ({"first": "fp33"}, "no precision 'fp33'"),
        ({"first": torch.float32}, "no precision"),
        (["first"], "layers maps patterns"),
        ({"first": "tf32"}, "needs a CUDA GPU"),
        ({"*.out_proj": "fp32"}, "whole attention module"),
    ],
)
def test_a_bad_plan_is_refused_before_the_model_is_touched(layers, message):
    model = Loud()
    model.attention = nn.MultiheadAttention(4, 2)
    with pytest.raises(ValueError, match=message):
        wrap(model, "fp16", layers=layers)
    assert {param.dtype for param in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("mode", ["fp16", "amp"])
@pytest.mark.parametrize(("between", "needed"), [(nn.Identity, ["0"]), (lambda: nn.Linear(8, 8), ["0", "1"])])
def test_a_diagnosis_ends_with_the_flags_that_cure_it(mode, between, needed):
    def wrapped(layers):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), between(), nn.LayerNorm(8), nn.Linear(8, 1))
        model[0].weight.data *= 1e5
        inputs = 30 * torch.randn(4, 8)
        return wrap(model, mode, layers=layers, loss_scale=64), lambda: model(inputs).mean()

    wrapper, closure = wrapped({})
    found = wrapper.diagnose(closure)
    assert (found.module, found.layers) == ("0", dict.fromkeys(needed, "fp32"))
    assert str(found).endswith(shlex.join(word for name in needed for word in ("--layer", f"{name}=fp32")))
    assert wrapper.step(closure, sgd(wrapper)).skipped
    wrapper, closure = wrapped(found.layers)
    assert wrapper.step(closure, sgd(wrapper)).applied
