"""The settings of a run that starts from another run."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
from comparisons import in_this_process
from runs import column, events, sets, summary

QUICK = sets("search.beam_size=1", "search.max_length=8")


@pytest.fixture
def files(tiny):
    paths = {"--train-src": "test.en", "--train-tgt": "test.de", "--val-src": "val.en", "--val-tgt": "val.de"}
    return [word for option, name in paths.items() for word in (option, tiny.parent / name)]


def recipe(run):
    return tomllib.loads(Path(run, "recipe.toml").read_text())


@pytest.mark.parametrize("name", [None, "small", "the first run's file", "the first run's recipe.toml"])
def test_no_recipe_for_training_from_scratch_sets_the_rate_or_the_length(cli, trained, tiny, files, name):
    named = {None: [], "small": ["small"], "the first run's file": [tiny]}.get(name, [trained / "recipe.toml"])
    for origin, out in ((trained, "second"), ("second", "third")):
        cli("train", *named, *files, "--init-from", origin, "--out", out, "--no-eval")
        found = recipe(out)
        assert (found["optimizer"]["lr"], found["train"]["epochs"]) == (3e-4, 3)
        assert "min_updates" not in found["train"] and "use_last" not in found["validation"]
        assert found["model"] == recipe(trained)["model"]
        if name == "the first run's recipe.toml":
            break


def test_a_file_for_fine_tuning_and_the_command_line_override_the_defaults(cli, trained, files):
    Path("tune.toml").write_text("[optimizer]\nlr = 0.001\n[train]\nmax_updates = 2\n[search]\nbeam_size = 3\n")
    for origin, out in ((trained, "second"), ("second", "third")):
        cli("train", "tune.toml", *files, "--init-from", origin, "--out", out, "--no-eval")
        assert (recipe(out)["optimizer"]["lr"], summary(out)["updates"]) == (0.001, 2)
        assert recipe(out)["search"]["beam_size"] == 3
    cli("train", "tune.toml", *files, "--init-from", trained, "--out", "fourth", "--no-eval", "--lr", 0.02)
    assert recipe("fourth")["optimizer"]["lr"] == 0.02


def test_it_scores_and_searches_as_the_first_run_did_and_its_recipe_repeats_it(cli, tiny, files):
    keys = sets("score.tokenize=char", "search.source_language=fr", "train.max_length=300")
    cli("train", tiny, "--out", "first", *keys, *QUICK, "--lr", 0.001)
    cli("train", tiny, "--init-from", "first", "--out", "second", *sets("train.max_updates=2"))
    first, second = recipe("first"), recipe("second")
    assert (second["score"], second["search"]) == (first["score"], first["search"])
    assert (second["train"]["max_length"], second["optimizer"]["lr"]) == (300, 1e-4)
    before = summary("second")["before_training"]
    assert before["scores"] == summary("first")["test"]
    assert before["validation_loss"] == pytest.approx(min(column("first", "loss", "validation")), rel=1e-5)
    cli("train", "second/recipe.toml", "--out", "again")
    assert summary("again")["weights_sha256"] == summary("second")["weights_sha256"]


def test_a_run_without_a_copy_of_its_initial_weights_resumes(cli, trained, files):
    cli("train", *files, "--init-from", trained, "--out", "run", *QUICK, *sets("train.max_updates=2"))
    for folder in ("run/initial-weights", trained):
        shutil.rmtree(folder)
    Path("run/before-training.json").unlink()
    cli("train", "--resume", "--out", "run", *sets("train.max_updates=3"))
    assert summary("run")["updates"] == 3 and "before_training" not in summary("run")


def test_a_loss_that_ends_far_above_the_initial_one_gets_one_alert(cli, trained, files):
    harmful = "--lr", 0.1, *sets("train.max_updates=2", "validation.every=2")
    cli("train", *files, "--init-from", trained, "--out", "run", *QUICK, *harmful)
    cli("train", "--resume", "--out", "run")
    (alert,) = (event for event in events("run", "alert") if event["kind"] == "overfit")
    assert "before training" in alert["message"]


def test_a_comparison_from_a_checkpoint_keeps_its_recipes_optimizer(cli, tiny, trained):
    options = "--precision", "fp32,bf16", "--seeds", 2, "--updates", 4, "--out", "both", "--json", *QUICK
    with in_this_process():
        result = json.loads(cli("compare", tiny, "--set", f"train.init_from={trained}", *options).out)
    assert result["modes"]["bf16"]["held_out_loss"]["verdict"]
    run = Path("both/bf16-seed1")
    assert (recipe(run)["optimizer"]["lr"], summary(run)["updates"]) == (0.02, 4)
