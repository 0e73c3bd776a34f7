"""What ``compare`` refuses before it trains: mistakes, and folders that would run code or lead elsewhere."""

import os
import shutil
from pathlib import Path

import pytest
from comparisons import edit_json, losses_of, modes_of
from runs import contents, sets

OWN_MODEL = """
from pathlib import Path
from fpharness import TranslationModel

Path("code-ran").touch()  # {}

class Own(TranslationModel):
    def encode(self, source):
        return self.embedding(source)

    def decode(self, memory, source, target):
        return self.embedding(target) + memory.mean(1, keepdim=True)
"""


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("[precision", "arm.toml is not valid TOML"),
        ("optimizer.learning_rate = 1", "arm.toml: There is no recipe key"),
        ('precision.layers.nowhere = "fp16"', "arm.toml: The layer pattern"),
        ("seed = 5", "cannot set seed"),
        ("tokenizer.vocab_size = 300", "another tokenizer"),
        ('data = {val_src = "DATA/test.en", val_tgt = "DATA/test.de"}', "another held-out validation set"),
        ('data = {train_src = "DATA/test.en", train_tgt = "DATA/test.de"}', "another tokenizer"),
    ],
)
def test_a_bad_arm_is_refused_and_nothing_is_written(cli, tiny, keys, message):
    Path("arm.toml").write_text(keys.replace("DATA", tiny.parent.as_posix()))
    assert message in cli("compare", tiny, "--precision", "fp32,arm.toml", "--out", "c", status=2).err
    assert not Path("c").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--precision fp32,fp16,fp16.toml", "Two arms have the label fp16"),
        ("--precision fp32,crippled.toml", "runs of an arm crippled with other keys"),
        ("--precision bf16,control", "Keep the baseline"),
        ("--precision control,fp32", "cannot come first"),
        ("--precision fp32,nowhere.toml", "no file nowhere.toml"),
        ("--precision fp32,contrl", "can also be control"),
        ("--loss-margin -1", "above 0"),
        ("--loss-margin nan", "above 0"),
        ("--loss-margin inf", "above 0"),
        ("--loss-margin much", "not a valid float"),
        ("--margin nan", "above 0"),
        ("--seeds 1000000000", "from 1 to 100"),
        ("--jobs 65", "from 1 to 64"),
        ("--nproc 0", "from 1 to 64"),
    ],
)
def test_a_mistake_leaves_a_finished_comparison_as_it_is(cli, compared, flags, message):
    for name in ("fp16.toml", "crippled.toml"):
        Path(name).write_text("optimizer.lr = 0.1")
    before = contents("c")
    assert message in cli("compare", "--out", "c", *flags.split(), status=2).err
    assert contents("c") == before


@pytest.mark.parametrize(
    "fields",
    [{"name": "../../x"}, {"modes": ["fp32", "../x"], "arms": {"../x": ""}}, {"modes": ["/x"]}, {"seeds": 10**12}],
)
def test_a_plan_cannot_lead_out_of_its_folder(cli, compared, fields):
    edit_json("c/plan.json", **fields)
    before = contents(".")
    for command in ("compare --out c", "report c"):
        assert "plan.json is damaged" in cli(*command.split(), status=2).err
    assert contents(".") == before


@pytest.mark.parametrize("name", ["plan.json", "arms", "fp32-seed4.log", ".lock", "fp32-seed2", "fp32-seed1/test.hyp"])
def test_no_link_out_of_the_folder_is_followed(cli, compared, name):
    link = compared / name
    link.rename("mine") if link.exists() else Path("mine").touch()
    link.symlink_to(Path("mine").absolute())
    before = contents(".")
    for command in ("compare --out c --seeds 4", "report c"):
        assert "is a link that leads out" in cli(*command.split(), status=2).err
    assert contents(".") == before


@pytest.mark.parametrize("key", ["train.init_from", "tokenizer.model"])
def test_a_stored_arm_reads_nothing_outside_without_consent(cli, compared, key):
    edit_json("c/plan.json", modes=["fp32", "x"], arms={"x": f'{key} = "{Path("mine").absolute()}"'})
    assert "outside the comparison's folder" in cli("compare", "--out", "c", status=2).err


def test_a_pipe_in_the_folder_does_not_hang(cli, compared):
    os.mkfifo("c/fp32-seed4.log")
    assert "a pipe" in cli("compare", "--out", "c", "--seeds", 4, status=2).err


@pytest.mark.parametrize("place", ["finished run", "unfinished run", "arm", "recipe", "origin"])
def test_no_code_from_the_folder_runs_without_consent(cli, first_release, place):
    Path("old/own.py").write_text(OWN_MODEL.format(place))
    arch = f'arch = "{Path("old/own.py").absolute()}:Own"'
    recipe = Path("old/recipe/old.toml" if place == "recipe" else "old/bf16-seed2/recipe.toml")
    if place == "arm":
        edit_json("old/plan.json", modes=["fp32", "x"], arms={"x": f"model.{arch}"})
    else:
        recipe.write_text(recipe.read_text().replace('arch = "gnmt"', arch))
    if place == "unfinished run":
        Path("old/bf16-seed2/summary.json").unlink()
    if place == "origin":
        edit_json("old/plan.json", modes=["fp32", "x"], arms={"x": 'train.init_from = "bf16-seed2"'})
    assert "--trust-code" in cli("compare", "--out", "old", status=2).err
    if place == "recipe":
        for command in ("compare", "train"):
            assert "--trust-code" in cli(command, recipe, "--out", "new", status=2).err
    assert not Path("code-ran").exists()


def test_a_class_that_the_user_names_needs_no_consent_until_a_run_has_other_code(cli, tiny, here):
    Path("own.py").write_text(OWN_MODEL.format("mine"))
    command = ("compare", tiny, "--precision", "fp32,control", "--seeds", 1, "--out", "c")
    command += (*sets("model.arch=own.py:Own", "search.max_length=4"),)
    cli(*command)
    shutil.rmtree("c/control-seed1/sentence-losses")
    cli(*command)
    assert abs(losses_of("c")["control"]["difference"]) < 1e-4 and modes_of("c")["control"]["unpaired"] is None
    Path("c/control-seed1/model_class.py").write_text(OWN_MODEL.format("theirs"))
    assert "--trust-code" in cli(*command, status=2).err
