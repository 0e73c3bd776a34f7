"""No command overwrites a run, a comparison or its own input, and any change to a run's files is detected."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from runs import command, contents

from fpharness.errors import InputError
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.formats.files import MEMBER
from fpharness.translation.stored.creation import write_recipe
from fpharness.translation.stored.opening import recipe_of

FIXTURES = Path(__file__).parents[2] / "fixtures"
WRITERS = {
    "report": "report {run} --output",
    "translate": "translate {run} --input {run}/test.src --output",
    "score": "score {run} --src {run}/test.src --tgt {run}/test.ref --output",
    "advise": "advise {run} --output",
    "export": "export {run} --format onnx --output",
}


@pytest.mark.parametrize("writer", WRITERS)
def test_an_output_may_not_be_a_file_of_any_run_or_comparison(cli, trained, writer):
    comparison = next(shutil.copytree(FIXTURES / "comparison-1", Path("stored")).glob("**/plan.json")).parent
    Path("link.toml").symlink_to(trained / "recipe.toml")
    Path("into").symlink_to(trained / "checkpoints")
    before = contents(trained) | contents(comparison)
    for output in (
        *(trained / name for name in ("events.jsonl", "recipe.toml", "val.hyp", "checkpoints/../Run.json")),
        *(comparison / name for name in ("plan.json", "report.html", "recipe/new.toml", "fp32-seed1/summary.json")),
        *("link.toml", "into/new.toml"),
    ):
        assert " own " in cli(*WRITERS[writer].format(run=trained).split(), output, status=2).err
    assert contents(trained) | contents(comparison) == before


def test_other_names_in_a_run_are_free_and_its_folders_hold_no_second_run(cli, trained, tiny):
    cli("report", trained, "--output", trained / "report.html")
    assert "the run's own checkpoints" in cli("train", tiny, "--out", trained / "checkpoints/new", status=2).err


def test_an_output_may_not_be_the_input_by_another_way(cli, trained):
    with zipfile.ZipFile("lines.zip", "w") as archive:
        archive.writestr("lines.txt", "The dog.\n")
    said = cli("translate", trained, "--input", f"lines.zip{MEMBER}lines.txt", "--output", "lines.zip", status=2).err
    Path("lines.txt").write_text("The dog.\n")
    with Path("lines.txt").open() as lines:
        line = command("translate", trained, "--output", "lines.txt")
        piped = subprocess.run(line, stdin=lines, capture_output=True, text=True).stderr
    assert "overwrite the input" in said and "overwrite the input" in piped


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("tokenizer.model", "translate {run} --input {run}/test.src"),
        ("tokenizer.model", "train --resume --out {run}"),
        ("tokenizer.model", "train {tiny} --init-from {run} --out new"),
        ("tokenizer.model", "export {run} --format onnx --output new"),
        ("test.ref", "evaluate {run}"),
        ("test.src", "evaluate {run}"),
        ("train.fingerprints", "evaluate {run}"),
    ],
)
def test_a_file_that_still_parses_but_has_changed_is_refused(cli, trained, tiny, name, line):
    old, new = {"tokenizer.model": ("▁T".encode(), "▁#".encode())}.get(name, (b"e", b"a"))
    (trained / name).write_bytes((trained / name).read_bytes().replace(old, new))
    said = cli(*line.format(run=trained, tiny=tiny).split(), status=2).err
    assert f"{name} is not as it was" in said


def test_a_resume_keeps_the_hashes_and_gives_an_older_run_none(cli, trained):
    info = json.loads((trained / "run.json").read_text())
    cli("train", "--resume", "--out", trained)
    assert RunFolder(trained).info().files == info.pop("files")
    (trained / "run.json").write_text(json.dumps(info))
    cli("train", "--resume", "--out", trained)
    assert json.loads((trained / "run.json").read_text()) == info


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.with_name("added_tokens.json").write_text("{}")])
def test_a_file_that_is_added_to_or_taken_from_a_pretrained_tokenizer_counts(trained, change):
    old, run = RunFolder(trained), RunFolder(Path("new"))
    run.pretrained_path.mkdir(parents=True)
    for name in ("config.json", "tokenizer.json"):
        (run.pretrained_path / name).write_text("{}")
    write_recipe(run, recipe_of(old), old.info())
    (run.pretrained_path / ".DS_Store").touch()
    assert run.intact(run.pretrained_path) == run.pretrained_path
    change(run.pretrained_path / "tokenizer.json")
    with pytest.raises(InputError, match="is not as it was"):
        run.intact(run.pretrained_path)
