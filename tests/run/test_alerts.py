import json
from pathlib import Path

import numpy as np
import pytest
from runs import events, sets

from fpharness.run.alerts import SCRIPT_REMEDIES, LossCurve, Watch
from fpharness.run.files.events import Validation

TRANSFORMER = sets("model.arch=transformer", "model.pre_norm=true", "train.max_updates=40", "train.evaluate=false")
TOO_FAST = sets("optimizer.lr=2", "optimizer.grad_clip=inf")


def curve_of(losses):
    curve, exploded = LossCurve(), False
    for loss in losses:
        curve.add(loss)
        exploded |= curve.has_exploded
    return exploded, curve.never_fell


def alerts(run="run"):
    return {event["kind"]: event["message"] for event in events(run, "alert")}


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
def test_a_curve_is_read_in_any_unit(unit):
    falling = unit * (2 + 7 * np.exp(-np.arange(300) / 30)) * np.random.default_rng(0).lognormal(0, 0.15, 300)
    spike = np.where(np.arange(300) // 5 == 40, 100 * unit, falling)
    assert curve_of(falling) == curve_of(spike) == curve_of(falling - 20 * unit) == (False, False)
    assert curve_of([*falling, *[7 * unit] * 10])[0] and curve_of([unit, *[3 * unit] * 10])[0]
    assert curve_of(falling[200:]) == (False, True) and curve_of([np.nan] * 99) == (False, False)


def test_an_explosion_is_said_once_also_across_a_resume(cli, tiny):
    assert "optimizer.lr" in cli("train", tiny, "--out", "run", *TRANSFORMER, *TOO_FAST).err
    cli("train", "--resume", "--out", "run", *sets("train.max_updates=60"))
    assert Path("run/events.jsonl").read_text().count("has exploded") == 1


def test_an_overflow_after_an_explosion_is_blamed_on_no_layer(cli):
    said = cli(
        "train",
        "--out",
        "run",
        "--precision",
        "fp16",
        *TRANSFORMER,
        *TOO_FAST,
        *sets("train.max_updates=200"),
        status=3,
    ).err
    assert "Precision is not the cause" in said and "optimizer.lr" in said and "--layer" not in said


def test_underflow_gets_an_alert_and_a_replay_explains_it(cli, tiny):
    scale = sets("precision.policy=static", "precision.init_scale=1e-5", "train.max_updates=2")
    cli("train", tiny, "--out", "run", "--precision", "fp16", *TRANSFORMER, *scale)
    assert "precision.policy" in alerts()["underflow"]
    assert json.loads(cli("replay", "run", "--json").out)["cause"] == "underflow"


def test_a_run_that_cannot_translate_gets_an_alert_and_a_sound_one_none(cli, tiny, trained):
    cli("train", tiny, "--out", "run", *sets("train.max_updates=2", "search.max_length=20"))
    assert list(alerts()) == ["not_learnt"] and not alerts(trained)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([5, 3, 4], ["overfit"]),
        ([5, 3, 3.2], []),
        ([5, 3, 4, 3.1], []),
        ([2, 0.001, 0.01], []),
        ([-1, -3, -2], ["overfit"]),
    ],
)
def test_a_validation_loss_that_ends_far_above_its_best_gets_an_alert(losses, expected):
    watch = Watch(SCRIPT_REMEDIES)
    for update, loss in enumerate(losses, 1):
        watch.alerts_after(Validation(loss, loss, None, False, None, update=update))
    assert [alert.kind for alert in watch.alerts_at_end()] == expected
