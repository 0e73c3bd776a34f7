import json
import shlex
from pathlib import Path

import pytest
from runs import contents, events, sets, summary

from fpharness.translation.models.gnmt import Encoder


def replay(cli, *options):
    return json.loads(cli("replay", "run", "--json", *options).out)


def go_on(cli, message):
    cli(*shlex.split(message.split("To go on: fpharness ")[1]))
    assert summary("run")["status"] == "finished"


@pytest.mark.parametrize("arch", ["gnmt", "transformer"])
def test_a_static_scale_that_is_too_high(cli, tiny, arch):
    options = sets("precision.policy=static", "precision.init_scale=1e9", f"model.arch={arch}")
    message = cli("train", tiny, "--precision", "fp16", "--out", "run", *options, status=3).err
    assert "50 batches in a row" in message and "scale was too high" in message and "logit gradient" in message
    assert Path("run/checkpoints/failure/batch.safetensors").exists() and summary("run")["status"] == "diverged"
    found = replay(cli)
    assert (found["attempt"], found["cause"], found["module"]) == (50, "scale_too_high", "classifier")
    go_on(cli, message)


@pytest.mark.parametrize("mode", ["fp16", "amp"])
def test_an_activation_beyond_fp16(cli, tiny, monkeypatch, mode):
    real = Encoder.forward
    monkeypatch.setattr(
        Encoder,
        "forward",
        lambda *arguments: (real(*arguments).to(arguments[0].rightward(arguments[1]).dtype) + 1) * 1000 * 1000,
    )
    message = cli("train", tiny, "--precision", mode, "--out", "run", status=3).err
    assert "keeps sinking" in message and "bf16" in message
    found = replay(cli)
    assert (found["cause"], found["module"], found["direction"]) == ("activation_range", "encoder", "forward")
    go_on(cli, message)


def test_a_run_that_diverges_in_fp32_too(cli, tiny):
    options = sets("optimizer.name=sgd", "optimizer.lr=1e30", "optimizer.grad_clip=none")
    message = cli("train", tiny, "--out", "run", *options, status=3).err
    assert "diverges in FP32 as well" in message
    assert replay(cli)["cause"] == "diverges_in_fp32"
    go_on(cli, message)


def test_weights_broken_by_the_last_update_are_never_saved_as_good(cli, tiny):
    message = cli(
        "train", tiny, "--precision", "fp16", "--out", "run", *sets("optimizer.lr=1e6", "train.max_updates=1"), status=3
    ).err
    assert "infinite or NaN" in message
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["failure"]


@pytest.mark.parametrize("technique", ["train.accumulate=1", "optimizer.sam_rho=1"])
def test_any_attempt_can_be_replayed_and_the_run_is_left_alone(cli, tiny, technique):
    options = sets(
        "precision.init_scale=262144", "precision.growth_interval=1", "train.checkpoint_every=4", "train.max_updates=6"
    )
    cli("train", tiny, "--precision", "fp16", "--out", "run", "--no-eval", *options, *sets(technique))
    before = contents("run")
    for event in events("run", "step") + events("run", "skip"):
        expected = "none" if event["event"] == "step" else "scale_too_high"
        assert replay(cli, "--attempt", event["attempt"])["cause"] == expected
    assert replay(cli)["lines"] == events("run", "skip")[-1]["lines"]
    assert "no attempt 99" in cli("replay", "run", "--attempt", 99, status=2).err
    assert contents("run") == before
