import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from runs import column, contents, sets

MISTAKES = {
    "train --train-src nowhere.en --train-tgt three": "no file nowhere.en",
    "train --train-src three --train-tgt two": "three has 3 lines",
    "train --train-src three": "--train-tgt",
    "train --train .": "is a folder",
    "train --train-src= --train-tgt three": "name is empty",
    "check --train-src three --train-tgt three --set data.test=": "name is empty",
    "train --set optimizer.rate=1": "no recipe key optimizer.rate",
    "train --set optimizer.lr=-1": "optimizer.lr cannot be -1",
    "train --set optimizer.lr": "KEY=VALUE",
    "train --precision fp61": "no precision 'fp61'",
    "train --precision tf32 --device cpu": "needs a CUDA GPU",
    "train --device gpu": "cpu, cuda or cuda:N",
    "train multi3k": "Did you mean multi30k",
    "train three": "not valid TOML",
    "train small": "no training data",
    "train --resume": "needs --out",
    "train --resume --out nowhere": "no run in nowhere",
    "train --out three": "is a file",
    "train --data-dir nowhere": "no such folder",
    "train --set model.arch=nowhere.py:Model": "no such file",
    "translate nowhere": "no run in nowhere",
    "compare --precision fp32": "two or more",
    "train --lr -1": "optimizer.lr cannot be -1",
    "reproduce demo --epochs 0": "train.epochs cannot be 0",
    "compare --lr 0.1 -- python train.py": "a script",
    "compare --epochs 2 -- python train.py": "a script",
}
if not torch.cuda.is_available():
    MISTAKES["train --device cuda"] = "finds none"


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_one_message_and_writes_nothing(cli, line):
    Path("three").write_text("a\nb\nc\n")
    Path("two").write_text("a\nb\n")
    before, outcome = contents("."), cli(*line.split(), status=2)
    assert MISTAKES[line] in outcome.err.splitlines()[-1]
    assert (outcome.out, outcome.err.count("Error"), contents(".")) == ("", 1, before)


def test_a_folder_that_holds_a_run_or_a_recipe_is_not_overwritten(cli, trained, tiny):
    Path("mine").mkdir()
    Path("mine/recipe.toml").write_text("# my own")
    before = contents(".")
    assert "--resume" in cli("train", tiny, "--out", trained, status=2).err
    assert "would overwrite" in cli("train", tiny, "--out", "mine", status=2).err
    assert contents(".") == before


def modules_imported_by(*arguments):
    line = [sys.executable, "-X", "importtime", "-m", "fpharness", *arguments]
    done = subprocess.run(line, input="The dog.", capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout
    return set(re.findall(r"\| +(\S+)$", done.stderr, re.MULTILINE))


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["recipes"], ["check"]])
def test_light_commands_do_not_import_torch(arguments):
    assert modules_imported_by(*arguments) & {"click", "torch"} == {"click"}


def test_translating_does_not_import_torchs_compiler(trained):
    assert modules_imported_by("translate", trained) & {"torch", "torch._dynamo"} == {"torch"}


def test_the_live_display_shows_the_run_and_takes_no_text_for_markup(cli, tiny, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    name = "[bold]run\x1b]0;title\x07"
    outcome = cli("train", tiny, "--precision", "fp16", "--out", name, *sets("precision.init_scale=1e6"))
    assert all(word in outcome.err for word in ("━", "left", "tokens/s", "scale", "skips", "skipped"))
    assert "[bold]run\\x1b]0;title\\x07" in outcome.out and "\x1b]0" not in outcome.out + outcome.err


def test_lr_and_epochs_act_as_their_keys_do_in_a_new_run_and_on_a_resume(cli, tiny):
    overridden = sets("train.max_updates=5", "optimizer.lr=0.5")
    for out, first, second in (
        ("flags", ["--lr", "1e-2", "--epochs", 1], ["--lr", "1e-3", "--epochs", 2]),
        ("keys", sets("optimizer.lr=1e-2", "train.epochs=1"), sets("optimizer.lr=1e-3", "train.epochs=2")),
    ):
        cli("train", tiny, "--out", out, "--no-eval", *overridden, *first)
        cli("train", "--resume", "--out", out, *second)
    rates = column("flags", "lr")
    assert (len(rates), max(rates), rates[-1]) == (22, pytest.approx(1e-2), pytest.approx(1e-3))
    assert (rates, column("flags", "loss")) == (column("keys", "lr"), column("keys", "loss"))


def test_a_second_corpus_after_one_option_gets_the_remedy(cli):
    for name in ("a.tsv", "b.tsv"):
        Path(name).write_text("The dog.\tDer Hund.\n")
    assert "--train a.tsv --train b.tsv" in cli("check", "--train", "a.tsv", "b.tsv", status=2).err


def test_each_sample_of_a_corpus_names_its_file(cli, tiny):
    source = tiny.parent / "train.en"
    out = cli("check", "--train-src", source, "--train-tgt", source.with_suffix(".de")).out
    headings = [line for line in out.splitlines() if line.startswith(("train, line", "val, line"))]
    assert len(headings) == 4 and all(line.endswith(f" of {source}") for line in headings)


@pytest.mark.parametrize(("command", "target"), [("evaluate", "--ref"), ("score", "--tgt")])
def test_the_remedy_for_a_bad_input_file_works_in_the_command_that_gave_it(cli, trained, command, target):
    sides = [(trained / f"test.{kind}").read_text().splitlines()[:3] for kind in ("src", "ref")]
    Path("both.csv").write_text("".join(f"{source},{reference}\n" for source, reference in zip(*sides, strict=True)))
    for name, lines in zip(("a.txt", "b.txt"), sides, strict=True):
        Path(name).write_text("\n".join(lines))
    arguments = command, trained, "--src", "both.csv", target, "both.csv"
    said = cli(*arguments, status=2).err
    assert "--set data.columns=" in said and "--test" not in said
    expected = cli(command, trained, "--src", "a.txt", target, "b.txt").out
    assert cli(*arguments, "--set", "data.columns=1,2").out == expected
    cli(*arguments, "--set", "data.format=text")


def test_evaluate_answers_the_test_option_of_train_with_its_own(cli):
    said = cli("evaluate", "run", "--test", "pairs.tsv", status=2).err
    assert "--src FILE --ref FILE" in said and "--set" not in said


def test_printing_a_recipe_in_another_encoding_suggests_no_option_that_the_command_lacks(cli):
    Path("mine.toml").write_bytes('description = "Käse"'.encode("latin-1"))
    said = cli("recipes", "mine.toml", status=2).err
    assert "UTF-8" in said and "--set" not in said
