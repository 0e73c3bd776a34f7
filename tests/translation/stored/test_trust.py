"""A run folder may be someone else's, so it must not make a command run its code or touch files outside it."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from runs import contents, sets, summary
from safetensors.torch import save_file
from torch import zeros

from fpharness.machine.launch import run_on_many
from fpharness.storage import sha256_of

MORE = sets("train.max_updates=151")
RESUME = ("train", "--resume", "--out", "trained", *MORE)
OPENERS = [
    RESUME,
    ("train", "--init-from", "trained"),
    ("train", "trained/recipe.toml"),
    ("reproduce", "trained/recipe.toml"),
    ("reproduce", "demo", "--resume", "--out", "trained"),
    *((name, "trained") for name in ("translate", "evaluate", "replay", "report")),
]
NEWEST = "checkpoints/attempt-00000150"


def edit_recipe(run, old, new):
    info = json.loads(Path(run, "run.json").read_text())
    assert old in info["recipe"]
    info["recipe"] = info["recipe"].replace(old, new)
    Path(run, "run.json").write_text(json.dumps(info))
    Path(run, "recipe.toml").write_text(info["recipe"])


def test_no_command_follows_a_link_out_of_the_folder(cli, trained):
    entries = [path for path in trained.rglob("[!.]*") if "attempt" not in str(path) or NEWEST in str(path)]
    assert len(entries) > 12
    for path in entries:
        path.rename("mine")
        path.symlink_to(Path("mine").absolute())
        for arguments in OPENERS:
            assert f"{path.name} is a link that leads out" in cli(*arguments, status=2).err
        Path("mine").rename("mine-again")
        path.unlink()
        Path("mine-again").rename(path)


@pytest.mark.parametrize("name", ["events.jsonl", "checkpoints", "tensorboard", "sentence-losses"])
def test_a_new_run_writes_through_no_link_that_leads_nowhere_yet(cli, tiny, name):
    Path("run").mkdir()
    Path("run", name).symlink_to("../mine")
    assert "is a link" in cli("train", tiny, "--out", "run", status=2).err


def test_a_resume_changes_nothing_outside_through_the_lock_a_draft_or_a_hard_link(cli, trained):
    Path("mine").mkdir()
    Path("mine/notes").write_text("mine")
    os.link(trained / "events.jsonl", "mine/log")
    (trained / ".lock").unlink(missing_ok=True)
    for name in (".lock", ".recipe.toml.partial"):
        (trained / name).symlink_to("../mine/notes")
    for name in (".run.json.partial", "checkpoints/.attempt-00000151.partial"):
        (trained / name).symlink_to(Path("mine").absolute())
    before = contents("mine")
    cli(*RESUME)
    assert contents("mine") == before and summary(trained)["updates"] == 151


def test_links_to_the_folder_within_it_and_under_other_names_are_fine(cli, trained):
    Path("latest").symlink_to(trained)
    (trained / "checkpoints").rename(trained / "store")
    (trained / "checkpoints").symlink_to("store")
    (trained / "notes").symlink_to("../elsewhere")
    cli("train", "--resume", "--out", "latest", *MORE)
    assert (trained / "store/attempt-00000151").is_dir()


def test_a_pipe_is_refused_and_not_waited_on(cli, trained):
    (trained / "events.jsonl").unlink()
    os.mkfifo(trained / "events.jsonl")
    assert "events.jsonl is a device, a pipe" in cli("report", trained, status=2).err


def test_a_checkpoint_cannot_name_another_place_and_must_fit_the_model(cli, trained):
    path = trained / NEWEST / "state.json"
    state = json.loads(path.read_text())
    path.write_text(json.dumps(state | {"progress": state["progress"] | {"best": "../../mine"}}))
    assert "is damaged" in cli("evaluate", trained).err
    save_file({"other": zeros(1)}, weights := path.with_name("weights.safetensors"))
    path.write_text(json.dumps(state | {"sha256": state["sha256"] | {"weights": sha256_of(weights)}}))
    for arguments in (RESUME, ("evaluate", trained, "--checkpoint", "last")):
        assert "does not fit" in cli(*arguments, status=2).err


def test_a_fine_tuned_run_needs_nothing_from_the_run_that_it_began_with(cli, trained, tiny):
    cli("train", tiny, "--init-from", trained, "--out", "tuned", "--no-eval", *sets("train.max_updates=2"))
    first = summary("tuned")["weights_sha256"]
    shutil.rmtree(trained)
    cli("replay", "tuned", "--attempt", 1)
    cli("train", "tuned/recipe.toml", "--out", "again")
    shutil.rmtree("tuned/checkpoints")
    Path("tuned/summary.json").unlink()
    cli("train", "--resume", "--out", "tuned")
    assert summary("tuned")["weights_sha256"] == summary("again")["weights_sha256"] == first


def test_another_run_that_a_stored_recipe_names_is_read_only_with_consent(cli, trained):
    shutil.copytree(trained, "theirs", ignore=shutil.ignore_patterns("checkpoints", "summary.json"))
    edit_recipe("theirs", "[train]\n", '[train]\ninit_from = "../trained"\n')
    short = sets("train.max_updates=1", "train.evaluate=false")
    replay, resume = ("replay", "theirs", "--attempt", 1), ("train", "--resume", "--out", "theirs", *short)
    for arguments in (replay, ("train", "theirs/recipe.toml", *short), resume):
        assert "outside that folder" in cli(*arguments, status=2).err
        assert "Starting from" in cli(*arguments, "--trust-code").err


def test_a_stored_recipe_gets_its_runs_tokenizer_and_not_the_file_that_it_names(cli, trained):
    Path("mine").write_text("private")
    edit_recipe(trained, "[tokenizer]\n", '[tokenizer]\nmodel = "../mine"\n')
    cli("train", trained / "recipe.toml", "--out", "again", "--no-eval", *sets("train.max_updates=1"))
    assert sha256_of(Path("again/tokenizer.model")) == sha256_of(trained / "tokenizer.model")
    (trained / "tokenizer.model").unlink()
    assert "outside that folder" in cli("train", trained / "recipe.toml", status=2).err


def test_no_command_runs_a_folders_code_even_by_a_link_or_without_its_run_json(cli, trained):
    (trained / "model_class.py").write_text("open('code-ran', 'w')")
    edit_recipe(trained, 'arch = "gnmt"', f'arch = "{trained}/model_class.py:Own"')
    Path("linked.toml").symlink_to(trained / "recipe.toml")
    Path("in.txt").write_text("A dog.")
    for arguments in (
        *OPENERS[:5],
        *OPENERS[6:8],
        ("translate", trained, "--input", "in.txt"),
        ("train", "linked.toml"),
    ):
        assert "--trust-code" in cli(*arguments, status=2).err
    cli("report", trained)
    for place in ("theirs/recipe", "theirs/arms/fp16"):
        Path(place).mkdir(parents=True)
        Path("theirs/plan.json").touch()
        assert "--trust-code" in cli("train", shutil.copy(trained / "recipe.toml", place), status=2).err
    (trained / "run.json").unlink()
    assert "--trust-code" in cli("train", trained / "recipe.toml", status=2).err
    assert not Path("code-ran").exists()


def test_a_child_process_imports_nothing_from_the_working_directory(monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])  # as under the installed command
    Path("click.py").write_text("open('code-ran', 'w')")
    assert run_on_many(["--version"], 1) == 0 and not Path("code-ran").exists()
