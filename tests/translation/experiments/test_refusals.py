"""What the comparison of a recipe refuses before it trains: bad arms, and stored recipes that it cannot trust."""

import shutil
from pathlib import Path

import pytest
from comparisons import edit_json, losses_of, modes_of
from runs import sets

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


@pytest.mark.parametrize("key", ["train.init_from", "tokenizer.model"])
def test_a_stored_arm_reads_nothing_outside_without_consent(cli, compared, key):
    edit_json("c/plan.json", modes=["fp32", "x"], arms={"x": f'{key} = "{Path("mine").absolute()}"'})
    assert "outside the comparison's folder" in cli("compare", "--out", "c", status=2).err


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
