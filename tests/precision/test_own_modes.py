"""A mode of one's own in a recipe, an arm's file and a script. ``test_definitions.py`` checks its arithmetic."""

import json
import tomllib
from pathlib import Path

import pytest
from comparisons import losses_of, scripts_in_this_process
from habits import write_script
from runs import events, interrupt_at, sets, summary
from toys import mlp

import fpharness
from fpharness.errors import InputError

MXFP4 = 'inputs = "e2m1"\nblock = 32\nscale = "power of two"\n'


def write_arm(name, definition):
    Path(name).write_text(f'[precision]\nmode = "mine"\n[precision.modes.mine]\n{definition}')


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ("e4m3", "must be a table"),
        ({"weights": "e4m3"}, "inputs"),
        ({"inputs": "e4m3", "blok": 32}, "no key 'blok'"),
        *(({"inputs": name}, "no format") for name in ("fp8", "e0m3", "e9m2", "e8m8", "int1", "int17", 8)),
        *(({"inputs": "int4", "block": size}, "block takes") for size in (0, -16, 1.5, True, "row", 10**9, [16])),
        ({"inputs": "int4", "scale": "log"}, "'power of two'"),
        ({"inputs": "int4", "rotation": "no"}, "rotation takes false or true"),
        ({"inputs": "int4", "scale": "e4m3"}, "needs blocks"),
        ({"inputs": "int4", "block": "axis", "square_weights": True}, "needs blocks"),
        ({"inputs": "int4", "block": 16, "scale": "e4m3", "four_over_six": True}, "e2m1"),
        ({"inputs": "e2m1", "block": 16, "rounding": "eden"}, "eden"),
        ({"inputs": "e4m3", "block": 16, "delayed": True}, "delayed"),
    ],
)
def test_a_senseless_definition_is_refused(definition, cause):
    with pytest.raises(InputError, match=f"The mode mine .*{cause}"):
        fpharness.wrap(mlp(), "mine", modes={"mine": definition})


@pytest.mark.parametrize("name", ["fp8", "FP32", "control", "bfloat16", "a+b", "../up", ""])
def test_a_name_that_could_be_misread_is_refused(name):
    with pytest.raises(InputError, match="name"):
        fpharness.wrap(mlp(), "fp32", modes={name: {"inputs": "int4"}})


def test_a_run_resumes_translates_and_is_reported_from_its_stored_definition(cli, tiny, monkeypatch):
    options = sets("train.max_updates=6", "search.max_length=5")
    cli("train", tiny, "--out", "built-in", "--precision", "mxfp4", "--no-eval", *options)
    options += sets('precision.modes.mine={inputs = "e2m1", block = 32, scale = "power of two"}')
    interrupt_at(monkeypatch, 3)
    cli("train", tiny, "--out", "run", "--precision", "mine", "--no-eval", *options, status=130)
    assert tomllib.loads(Path("run/recipe.toml").read_text())["precision"]["modes"] == {"mine": tomllib.loads(MXFP4)}
    cli("train", "run/recipe.toml", "--out", "run", "--resume")
    assert summary("run")["weights_sha256"] == summary("built-in")["weights_sha256"]
    assert {event["precision"] for event in events("run", "start")} == {"mine"}
    scores = json.loads(cli("evaluate", "run", "--precision", "mxfp4,mine", "--json").out)["modes"]
    assert scores["mine"]["held_out_loss"]["difference"] == 0
    cli("report", "run")


def test_two_arms_can_define_one_name_differently(cli):
    write_script(top="updates = 8")
    write_arm("coarse.toml", MXFP4)
    write_arm("fine.toml", 'inputs = "int12"')
    options = ("--precision", "fine.toml,coarse.toml,mxfp4,shared", *sets("precision.modes.shared.inputs=int12"))
    with scripts_in_this_process():
        cli("compare", "--out", "c", *options, "--seeds", "1", "--", "python", "train.py")
    weights = {label: summary(f"c/{label}-seed1")["weights_sha256"] for label in losses_of("c")}
    assert weights["shared"] == weights["fine"] != weights["coarse"] == weights["mxfp4"]


def test_a_scripts_run_stores_the_definition_and_uses_it_in_any_place_of_a_plan():
    modes = {"four": {"inputs": "int4"}, "six": {"inputs": "e2m3"}}
    with fpharness.Run("run", layers={"0": {"backward": "four"}}, switch_at=2, switch_to="six", modes=modes) as run:
        before, after = run.wrap(mlp()).whole_plan.phases
    assert (before.mode_of("0").name, after.mode.name) == ("fp32+four", "six")
    stored = json.loads(Path("run/run.json").read_text())["script"]["modes"]
    assert {name: definition["gradients"] for name, definition in stored.items()} == {"four": "int4", "six": "e2m3"}
