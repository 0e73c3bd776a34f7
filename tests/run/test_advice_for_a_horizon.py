import tomllib
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fpharness import Run, wrap
from fpharness.errors import InputError

# The published rates of a B200, relative to its BF16 rate. An RTX 4090 has four times its BF16 rate in INT8.
B200_TIME = {"amp-bf16": 1, "mxfp8": 1 / 2, "nvfp4": 1 / 4}
BATCHES = torch.arange(256).split(32)


def network(width=128):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, width), nn.GELU(), nn.Linear(width, 128), nn.GELU(), nn.Linear(128, 16))


@contextmanager
def adviser(model, updates=20, **options):
    """Train the model briefly, and yield a function that asks for advice."""
    inputs, optimizer = torch.randn(256, 128), torch.optim.Adam(model.parameters())
    labels = inputs[:, :16].mul(2).softmax(1).multinomial(1)[:, 0]

    def losses(rows):
        return F.cross_entropy(model(inputs[rows]), labels[rows], reduction="none")

    with Run("run", **options) as run:
        wrapper = run.wrap(model)
        for update in range(updates):
            wrapper.step(losses(BATCHES[update % 8]).mean(), optimizer)
        yield lambda modes="mxfp8,nvfp4", **asked: run.advise(losses, BATCHES, modes=modes, **asked)


def test_a_plan_has_a_backward_mode_only_for_a_horizon_and_a_longer_run_is_predicted_to_lose_more():
    with adviser(network()) as advise:
        short, long, plain = (advise(modes="nvfp4", loss_margin=100, horizon=each) for each in (20, 160, None))
    assert (plain.backward, plain.switch_at, plain.switch_to, plain.updates) == (None, None, None, 20)
    assert (long.precision, long.backward, long.layers, long.updates) == ("nvfp4", None, {}, 160)
    assert long.predicted_rise >= short.predicted_rise + plain.details.plan.forecast.forward_loss
    assert long.interval[0] == short.interval[0] and long.interval[1] > short.interval[1]
    assert "is NVFP4 in both passes." in long.details.answer and "a guess" not in long.details.answer
    assert "--updates 20 --horizon 160 -- COMMAND" in str(long)


def test_a_model_that_has_barely_learned_is_not_promised_a_4_bit_forward_pass_for_a_long_run():
    with adviser(network(), updates=2) as advise:
        found = advise(modes="nvfp4", horizon=4000).details
        advice = advise(modes="nvfp4", loss_margin=1.05 * found.backward_modes["nvfp4"].high, horizon=4000)
    assert found.modes["nvfp4"].forward_loss < 0.001
    assert found.modes["nvfp4"].predicted_difference > 0.05  # small trained models lose 0.04 to 0.15
    assert (advice.precision, advice.backward, advice.layers) == ("amp-bf16", "nvfp4", {"4": "amp-bf16"})
    assert "NVFP4 (94%) and BF16 (6%) in the backward pass, BF16 in the forward pass." in advice.details.answer
    assert advice.details.plan.share_by_bits == pytest.approx({16: 1 - 2 / 3 * 16 / 17, 4: 2 / 3 * 16 / 17})


def test_a_late_switch_is_advised_where_it_is_cheaper_than_more_bits_and_the_plan_trains():
    with adviser(network()) as advise:
        uniform = advise(loss_margin=100, horizon=8000)
        advice = advise(loss_margin=0.8 * uniform.interval[1], horizon=8000)
    assert (
        uniform.switch_at is None
        and "a guess" in advice.details.answer
        and "after 1,000 updates" in advice.details.answer
    )
    assert (advice.precision, advice.layers, advice.switch_at, advice.switch_to) == ("nvfp4", {}, 7600, "amp-bf16")
    assert "BF16 for the last 5%" in advice.details.answer and advice.interval[1] <= 0.8 * uniform.interval[1]
    assert advice.details.plan.matmul_time == pytest.approx(0.95 / 4 + 0.05)
    advice.save("plan.toml")
    saved = tomllib.loads(Path("plan.toml").read_text())["precision"]
    assert saved == {"mode": "nvfp4", "switch_at": 0.95, "switch_to": "amp-bf16"}
    names = ("precision", "backward", "layers", "target", "switch_at", "switch_to")
    model = network()
    wrapper = wrap(model, **{name: getattr(advice, name) for name in names})
    assert wrapper.step(model(torch.randn(4, 128)).square().mean(), torch.optim.SGD(model.parameters(), 0.1))


def test_on_a_target_the_plan_is_the_fastest_that_fits_at_its_published_rates():
    with adviser(network(), target="b200") as advise:
        measured = advise(loss_margin=100, horizon=160).details
        margin = 0.9 * measured.modes["nvfp4"].predicted_difference
        found = advise(loss_margin=margin, horizon=160).details
    *layers, output = found.layers.values()

    def totals(passes):
        time, harm = output.share, 0
        for layer, (forward, backward) in zip(layers, passes, strict=True):
            time += layer.share * (B200_TIME[forward] + 2 * B200_TIME[backward]) / 3
            for table, mode, sign in (
                ("modes", forward, 1),
                ("backward_modes", forward, -1),
                ("backward_modes", backward, 1),
            ):
                harm += 0 if mode == "amp-bf16" else sign * getattr(layer, table)[mode].predicted_difference
        return time, harm

    plans = map(totals, product(product(B200_TIME, repeat=2), repeat=len(layers)))
    assert found.plan.matmul_time == pytest.approx(min(time for time, harm in plans if harm <= margin / 2), abs=1e-5)
    assert output.mode == "amp-bf16" and "b200's published rates, they take an estimated" in found.answer
    assert "No GPU" not in found.answer


def test_a_target_whose_int8_is_faster_than_its_fp8_gets_int8():
    with adviser(network(), target="rtx4090") as advise:
        found = advise(modes="fp8,int8", loss_margin=100, horizon=160).details
    quantized = 1 - found.layers["4"].share
    assert found.plan.mode == "int8" and found.plan.matmul_time == pytest.approx(1 - quantized * 3 / 4, abs=1e-3)


@pytest.mark.parametrize(
    ("mode", "cause"), [("mxfp6", "no library trains in mxfp6"), ("mxfp8", "multiples of 32"), ("fp8", "")]
)
def test_without_a_target_the_answer_says_if_no_gpu_can_run_the_plan(mode, cause):
    with adviser(network(width=48), updates=2) as advise:
        answer = advise(modes=mode, loss_margin=100, horizon=16).details.answer
    assert cause in answer and ("No GPU can run this plan" in answer) == bool(cause)


def test_a_horizon_must_be_a_number_of_updates_and_needs_a_trained_run():
    with adviser(network(), updates=0) as advise:
        for horizon in (0, -5, 0.5, 10.5, float("nan"), True, "8000"):
            with pytest.raises(InputError, match="number of updates"):
                advise(horizon=horizon)
        with pytest.raises(InputError, match="has made no update"):
            advise(horizon=1e4)
        with pytest.raises(InputError, match="single modes"):
            advise(modes="mxfp8+nvfp4")


@pytest.mark.parametrize("horizon", [None, 16])
def test_the_advice_can_choose_a_mode_of_ones_own_and_its_plan_carries_the_definition(horizon):
    own = {"narrow": {"inputs": "int5", "weights": "int3", "block": 32}, "wide": {"inputs": "e8m0", "weights": "int2"}}
    with adviser(network(), updates=2, modes=own) as advise:
        advice = advise(modes="fp8,narrow,wide", loss_margin=100, horizon=horizon)
    assert advice.details.plan.share_by_bits == pytest.approx({5: 1}) and list(advice.modes) == ["narrow"]
    advice.save("plan.toml")
    saved = tomllib.loads(Path("plan.toml").read_text())["precision"]
    assert own["narrow"].items() <= saved["modes"]["narrow"].items()
    model, expected, inputs = network(), network(), torch.randn(4, 128)
    wrap(model, saved.pop("mode"), **saved)
    wrap(expected, "narrow", modes=own)
    assert torch.equal(model(inputs), expected(inputs))
