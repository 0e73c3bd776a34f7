"""``compare --horizon``, and the trend that every comparison has."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from comparisons import modes_of, result_of, scripts_in_this_process
from runs import sets, summary

SCRIPT = """
import random, sys, torch, fpharness
from torch import nn
updates, habits = int(sys.argv[1].removeprefix("--steps=")), sys.argv[2:]
data = torch.Generator().manual_seed(0)
x, rule = torch.randn(4096, 32, generator=data), torch.randn(32, 8, generator=data)
y = (x @ rule).argmax(1)
with fpharness.Run() as run:
    model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 8))
    if "data" in habits:
        model.load_state_dict({name: torch.randn(p.shape, generator=data) / 8 for name, p in model.named_parameters()})
        x = torch.load("data.pt")
    if "late" in habits:
        model.load_state_dict(torch.load("late.pt"))
    wrapper = run.wrap(model)
    optimizer = fpharness.Adam(model.parameters(), 1e-6 if {"slow", "late"} & {*habits} else 0.004)
    losses = lambda rows: nn.functional.cross_entropy(model(x[rows]), y[rows], reduction="none")
    for update in range(updates // 2 if "halves" in habits else updates):
        jitter = 1 + 1e-5 * random.SystemRandom().random() * ("jitters" in habits)
        wrapper.step(losses(torch.randint(3584, (32,))).mean() * jitter, optimizer)
        if update == updates // 2:
            halfway = {name: value.clone() for name, value in model.state_dict().items()}
    if "restores" in habits:
        model.load_state_dict(halfway)
    print(run.validate(losses, torch.arange(3584, 4096).split(128)))
    if "saves" in habits:
        torch.save(model.state_dict(), "late.pt")
"""


@pytest.fixture
def compare(cli):
    Path("train.py").write_text(SCRIPT)

    def call(options, arguments="{updates}", status=0):
        with scripts_in_this_process():
            command = ["python", "train.py", *arguments.split()]
            return cli("compare", "--out", "c", *options.split(), "--", *command, status=status)

    return call


def headline(page):
    return re.search(r"<h1>.*</h1>", Path(page).read_text())[0]


def test_a_growing_gap_is_not_shown_as_safe_and_the_printed_command_forecasts_it(compare, cli):
    Path("mine").mkdir()
    Path("mine/mxfp4.toml").write_text('precision.mode = "mxfp4"')
    out = compare("--precision fp32,bf16,mine/mxfp4.toml --loss-margin 0.5 --seed 5", "--steps=40").out
    arms = modes_of("c")
    assert [(arm["trend"], arm["held_out_loss"]["verdict"]) for arm in arms.values()][1:] == [
        ("flat", "no_worse"),
        ("growing", "no_worse"),
    ]
    assert arms["mxfp4"]["held_out_loss"]["in_fp32"]["verdict"] == "no_worse"
    assert "no worse over 40 updates, but the gap is still growing" in result_of("c")["answer"]
    assert re.findall(r'verdict (\w+)">[^<]*</small> (\w+)', headline("c/report.html")) == [
        ("no_worse", "bf16"),
        ("growing", "mxfp4"),
    ]
    command = result_of("c")["horizon_command"]
    assert command in out
    with scripts_in_this_process():
        cli("compare", "--out", "longer", "--seeds", "2", *shlex.split(command)[2:])
    assert modes_of("longer")["mxfp4"]["forecast"]["updates"] == 320 and modes_of("longer")["mxfp4"]["seeds"] == [5, 6]


@pytest.mark.parametrize(("mode", "offered"), [("bf16", False), ("fp8", True)])
def test_a_quantized_arm_gets_the_forecasts_command_even_if_its_trend_is_flat(compare, monkeypatch, mode, offered):
    monkeypatch.setattr("fpharness.compare.results.metrics.trend_of", lambda *_: "flat")
    out = compare(f"--precision fp32,{mode} --loss-margin 0.5", "--steps=20").out
    assert modes_of("c")[mode]["held_out_loss"]["verdict"] == "no_worse"
    assert ("--horizon" in out) == offered


def test_measuring_the_trend_leaves_the_baseline_as_it_was(compare):
    compare("--precision fp32,mxfp4 --seeds 1", "20")
    with_trend = summary("c/fp32-seed1")["weights_sha256"]
    assert Path("c/fp32-seed1/format-costs.json").exists()
    shutil.rmtree("c")
    compare("--precision fp32,control --seeds 1", "20")
    assert not Path("c/fp32-seed1/format-costs.json").exists()
    assert summary("c/fp32-seed1")["weights_sha256"] == with_trend


def test_a_script_is_forecast_from_branches_or_from_whole_runs(compare, cli):
    Path("moments.toml").write_text('optimizer.moments = "int4"')
    compare("--precision fp32,bf16,mxfp4,moments.toml --layer 2=amp-bf16 --updates 40 --horizon 320")
    forecasts = {label: arm["forecast"] for label, arm in modes_of("c").items()}
    assert forecasts.pop("fp32") is None and forecasts["bf16"]["verdict"] == "no_worse"
    assert [each["from_branches"] for each in forecasts.values()] == [True, True, False]
    assert all(
        each["updates"] == 320 and each["low"] < each["difference"] < each["high"] for each in forecasts.values()
    )
    assert max(summary(run.parent)["updates"] for run in Path("c").glob("*/summary.json")) == 40

    def losses(run):
        events = map(json.loads, Path("c", run, "events.jsonl").read_text().splitlines())
        return [event["loss"] for event in events if event["event"] == "step"]

    same = [a == b for a, b in zip(losses("fp32-seed2"), losses("mxfp4+branch40-seed2"), strict=True)]
    assert same == [True] * 32 + [False] * 8
    coverage = json.loads(Path("c/mxfp4+branch40-seed1/evidence.json").read_text())["coverage"]
    assert coverage["share"] == pytest.approx(modes_of("c")["mxfp4"]["coverage"] / 5, rel=0.05)

    cli("report", "c", "--output", "again.html")
    assert headline("again.html") == headline("c/report.html") and "320 updates" in headline("again.html")
    assert "--horizon 320" in Path("again.html").read_text()
    cli("compare", "--out", "c", "--horizon", "640")  # this needs no run, and so no trust
    farther = modes_of("c")["mxfp4"]["forecast"]
    assert farther["high"] - farther["low"] > forecasts["mxfp4"]["high"] - forecasts["mxfp4"]["low"]
    assert "too far" in cli("compare", "--out", "c", "--horizon", "80000").err
    too_far = modes_of("c")["bf16"]["forecast"]
    assert too_far["verdict"] == "inconclusive" and "--updates 10000" in too_far["reason"]


@pytest.mark.parametrize("habits", ["slow", "slow data"])  # the second has all the signs of a checkpoint
def test_runs_that_have_not_begun_to_learn_get_no_forecast_verdict(compare, habits):
    torch.save(torch.randn(4096, 32), "data.pt")
    compare("--precision fp32,bf16 --updates 20 --horizon 160", f"{{updates}} {habits}")
    forecast = modes_of("c")["bf16"]["forecast"]
    assert forecast["verdict"] == "inconclusive" and "not yet begun to learn (try --updates 80)" in forecast["reason"]


def test_a_forecast_follows_a_sweep_and_a_target_and_continues_after_a_stop(compare):
    options = "--precision fp32,fp8 --target h100 --sweep width=1,2 --updates 20 --horizon 160 --jobs 2"
    compare(options, "{updates} {width}")
    first = modes_of("c")["fp8"]["forecast"]
    assert first["from_branches"] and first["low"] < first["high"]
    shares = [
        json.loads(Path(f"c/{run}-seed1/evidence.json").read_text())["coverage"] for run in ("fp8", "fp8+branch20")
    ]
    assert shares[1]["share"] == pytest.approx(shares[0]["share"] / 5, rel=0.05) and shares[0]["share"] < 0.9
    Path("c/fp8+branch10-seed2/summary.json").unlink()
    assert "7 are done already" in compare(options, "{updates} {width}").err
    assert modes_of("c")["fp8"]["forecast"] == first


def test_settling_adds_the_seeds_that_a_forecast_lacks(compare):
    compare("--precision fp32,bf16 --updates 20 --horizon 80 --seeds 1")
    assert "too few seeds" in modes_of("c")["bf16"]["forecast"]["withheld"]
    compare("--settle 5")
    assert modes_of("c")["bf16"]["forecast"]["verdict"] == "no_worse"


def test_the_report_says_that_all_arms_began_from_a_checkpoint(compare):
    compare("--precision fp32,mxfp4 --seeds 2", "100 saves")
    assert "checkpoint" not in result_of("c")["scope"]
    shutil.rmtree("c")
    compare("--precision fp32,mxfp4 --seeds 2", "16 late")
    assert "the same weights, after reading late.pt" in Path("c/report.html").read_text()
    assert modes_of("c")["mxfp4"]["trend"] == "flat"


@pytest.mark.parametrize(
    ("options", "arguments", "fact"),
    [
        ("--horizon 800", "100", "{updates}"),
        ("--updates 100", "100", "{updates}"),
        ("--horizon 800", "{updates}", "--updates"),
        ("--updates 100 --horizon 100", "{updates}", "no longer than"),
        ("--updates 4 --horizon 800", "{updates}", "--updates 100"),
        ("--updates 0", "{updates}", "from 1 to"),
        ("--set precision.switch_at=0.5 --set precision.switch_to=fp8", "100", "length is not known"),
        ("--updates 40", "{updates} halves", "told to make 40 updates"),
    ],
)
def test_a_length_that_cannot_be_set_is_refused(compare, options, arguments, fact):
    assert fact in compare(f"--precision fp32,bf16 {options}", arguments, status=2).err


def test_an_arm_that_never_reaches_its_switch_gets_no_verdict(compare):
    Path("late.toml").write_text('[precision]\nmode = "fp8"\nswitch_at = 20\nswitch_to = "mxfp4"')
    assert "any update in mxfp4" in compare("--precision fp32,late.toml --loss-margin 0.5", "20", status=2).err


def test_a_shared_switch_does_not_lower_the_baseline(compare):
    compare(
        "--precision fp32,mxfp4 --seeds 1 --updates 20 --set precision.switch_at=0.5 --set precision.switch_to=bf16"
    )
    formats = (json.loads(Path(f"c/{arm}-seed1/evidence.json").read_text())["coverage"] for arm in ("fp32", "mxfp4"))
    assert [each["share"] for each in formats] == pytest.approx([1, 0.5], abs=0.03)


def test_a_recipes_branch_starts_from_the_baselines_checkpoint_and_equals_a_run_from_the_start(tiny, cli, here):
    options = ["--precision", "fp32,fp16,nvfp4", "--seeds", "2", *sets("train.final_test=false")]
    cli("compare", tiny, *options, "--updates", "40", "--out", "c")
    assert modes_of("c")["nvfp4"]["trend"] == "growing" and modes_of("c")["nvfp4"]["forecast"] is None
    cli("compare", "--out", "c", "--horizon", "320")
    assert all(arm["forecast"]["low"] < arm["forecast"]["high"] for arm in list(modes_of("c").values())[1:])
    for mode in ("fp16", "nvfp4"):
        assert "at update 32" in Path(f"c/{mode}+branch40-seed1.log").read_text()
        switch = sets("precision.switch_at=0.8", f"precision.switch_to={mode}", "precision.on_overflow=retry")
        said = cli("train", tiny, "--out", mode, *switch, *sets("train.max_updates=40"))
        assert "switching to" in said.err and f"after update 32 in {mode}" in said.out
        assert summary(mode)["weights_sha256"] == summary(f"c/{mode}+branch40-seed1")["weights_sha256"]
    assert "--target" in cli("export", "nvfp4", "--format", "torchao", "--output", "plan", status=2).err


def test_a_recipe_resumes_across_its_switch_and_translates_in_its_last_mode(tiny, cli):
    keys = sets("precision.switch_at=0.5", "precision.switch_to=mxfp4", "train.keep_updates=[4, 8]")
    cli("train", tiny, "--precision", "fp16", "--out", "whole", *keys)
    for kept in (2, 1):  # the checkpoints of updates 8 and 4
        shutil.copytree("whole", stopped := Path(f"stopped{kept}"))
        (stopped / "summary.json").unlink()
        for later in sorted(stopped.glob("checkpoints/*"))[kept:]:
            shutil.rmtree(later)
        assert f"at update {4 * kept}" in cli("train", "--resume", "--out", stopped).err
        assert summary(stopped)["weights_sha256"] == summary("whole")["weights_sha256"]
    scores = [
        cli("score", "whole", "--src", "whole/test.src", "--tgt", "whole/test.ref", *mode).out
        for mode in ([], ["--precision", "mxfp4"], ["--precision", "fp16"])
    ]
    assert scores[0] == scores[1] != scores[2]


def test_an_arm_that_is_added_later_is_told_why_it_has_no_trend(compare):
    assert "trend of" not in compare("--precision fp32,bf16 --seeds 1", "20").out
    compare("--precision fp32,bf16,fp8", "20")
    assert modes_of("c")["fp8"]["trend"] == "unknown"
    assert any(re.search(r"trend of fp8 is unknown.* another --out", text) for text in result_of("c")["warnings"])


@pytest.mark.parametrize("habits", ["restores", "restores jitters"])  # no two runs on a GPU need be equal
def test_a_script_that_scores_a_checkpoint_from_before_the_switch_is_told_to_score_its_last_weights(compare, habits):
    compare("--precision fp32,fp8 --seeds 2 --updates 20 --horizon 160", f"{{updates}} {habits}")
    forecast = modes_of("c")["fp8"]["forecast"]
    assert "branch10-seed1 was scored on its weights of update 6," in forecast["withheld"]
    assert forecast["verdict"] == "inconclusive" and "before the switch" in forecast["withheld"]
    assert "the last update" in forecast["reason"]
