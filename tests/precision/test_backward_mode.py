"""A separate mode for dx and dW: each pass must compute exactly what that mode computes alone."""

import json
from pathlib import Path

import pytest
import torch
from comparisons import modes_of, scripts_in_this_process
from habits import write_script
from torch import nn
from toys import flat, mlp, mse, sgd

import fpharness
from fpharness.errors import InputError
from fpharness.keys import build, parse_toml
from fpharness.precision.settings import PlanSettings
from fpharness.settings import Settings


@pytest.mark.parametrize(
    ("lower", "higher"), [("nvfp4", "fp8"), ("fp8", "amp-bf16"), ("bf16", "fp32"), ("fp8+nvfp4", "fp8")]
)
def test_the_trend_is_measured_in_the_phase_with_fewer_bits(lower, higher):
    for first, then in ((lower, higher), (higher, lower)):
        assert PlanSettings(mode=first, switch_at=5, switch_to=then).plan.lowest_phase.mode.name == lower


def three_matmuls(mode, **options):
    torch.manual_seed(0)
    model, x, dy = nn.Sequential(nn.Linear(45, 37)), torch.randn(70, 45), torch.randn(70, 37).bfloat16().float()
    fpharness.wrap(model, mode, **options)
    y = model(x.requires_grad_())
    return y, *torch.autograd.grad(y, (x, model[0].weight), dy)


@pytest.mark.parametrize(
    ("forward", "backward"),
    [("amp-bf16", "nvfp4"), ("nvfp4", "amp-bf16"), ("fp32", "fp8"), ("fp8", "fp32"), ("int8", "fp8"), ("fp32", "bf16")],
)
def test_each_pass_has_the_bits_of_its_own_mode(forward, backward):
    expected = three_matmuls(forward)[0], *three_matmuls(backward)[1:]
    for found in (
        three_matmuls(forward, backward=backward),
        three_matmuls("amp-bf16", layers={"0": {"mode": forward, "backward": backward}}),
        three_matmuls(forward, layers={"0": {"backward": backward}}),
    ):
        assert all(map(torch.equal, found, expected))


def test_a_layers_entry_names_both_passes():
    found = three_matmuls("amp-bf16", backward="mxfp4", layers={"0": "fp8"})
    assert all(map(torch.equal, found, three_matmuls("fp8")))


def test_a_recipe_takes_a_table_as_a_layers_entry():
    class Recipe(Settings):
        precision: PlanSettings = PlanSettings()

    text = """[precision]
    mode = "fp8"
    layers = { "a.*" = { backward = "nvfp4" }, b = { mode = "fp32", backward = "int8" }, "c.backward" = "bf16" }"""
    plan = build(Recipe, parse_toml(text, "")).precision.plan
    assert plan.layer_modes == {"a.*": "fp8+nvfp4", "b": "fp32+int8", "c.backward": "bf16"}


@pytest.mark.parametrize(("mode", "roles"), [("fp8-delayed+amp-bf16", 2), ("amp-bf16+fp8-delayed", 3)])
def test_delayed_scaling_keeps_a_history_for_one_pass_alone(mode, roles):
    wrapper = fpharness.wrap(model := mlp(), mode)
    wrapper.step(mse(model), sgd(wrapper))
    assert sum(key.startswith("2/") for key in wrapper.skips.history.state_dict()["peaks"]) == roles


def test_a_switch_covers_both_passes():
    def trained(*stages):
        model = mlp()
        for updates, options in stages:
            wrapper = fpharness.wrap(model, "amp-bf16", **options)
            for update in updates:
                wrapper.step(mse(model, update), sgd(wrapper, 0.1))
            wrapper.unwrap()
        return flat(model.parameters())

    switched = trained((range(4), {"backward": "fp8", "switch_at": 2, "switch_to": "amp-bf16"}))
    assert torch.equal(switched, trained((range(2), {"backward": "fp8"}), (range(2, 4), {})))


def test_a_target_must_have_both_modes_and_keeps_the_forward_mode_where_a_layer_does_not_fit():
    with pytest.raises(InputError, match="h100 cannot train in nvfp4"):
        fpharness.wrap(mlp(), "fp8", backward="nvfp4", target="h100")
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 32), nn.Linear(32, 4))
    plan = fpharness.wrap(model, "fp32", backward="nvfp4", target="b200").plan
    assert [plan.mode_of(name).name for name in "012"] == ["fp32+nvfp4", "fp32", "fp32"]


@pytest.mark.parametrize(
    ("mode", "backward", "cause"),
    [("fp8", "amp", "loss scale"), ("bf16-cast", "fp8", "both passes"), ("fp8+int8", "mxfp8", "already names")],
)
def test_a_pair_that_cannot_run_is_refused(mode, backward, cause):
    with pytest.raises(InputError, match=cause):
        fpharness.wrap(mlp(), mode, backward=backward)


def test_a_comparison_counts_each_pass_in_its_format_and_leaves_the_baseline_alone(cli):
    write_script(top="updates = 8")
    Path("back.toml").write_text('precision.mode = "fp32"\nprecision.backward = "fp8"')
    options = ("--precision", "fp32,back.toml,fp8", "--set", "precision.backward=amp-bf16", "--seeds", "1")
    with scripts_in_this_process():
        cli("compare", "--out", "c", *options, "--", "python", "train.py")
    forward, backward = 32 * 32 + 32 * 8, 32 * 32 + 2 * 32 * 8  # the first layer needs no dx
    arms, share = modes_of("c"), forward / (forward + backward)
    assert [arm["coverage"] for arm in arms.values()] == pytest.approx([1, 1 - share, share])
    for label in arms:
        assert json.loads(Path(f"c/{label}-seed1/evidence.json").read_text())["coverage"]["weight_share"] == 1
