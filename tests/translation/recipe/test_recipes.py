import tomllib
from pathlib import Path

import pytest

from fpharness.errors import InputError
from fpharness.keys import flatten, to_toml
from fpharness.translation.models.settings import ModelSettings
from fpharness.translation.recipe.files import (
    FIELDS,
    keys_of,
    load_recipe,
    parse_assignments,
    shipped_names,
    validate,
)


def recipe(*assignments, name="demo"):
    return load_recipe(name, parse_assignments(assignments))


@pytest.mark.parametrize("name", shipped_names())
def test_shipped_recipes_survive_being_written_and_read(name):
    assert validate(flatten(tomllib.loads(to_toml(keys_of(recipe(name=name)))))) == recipe(name=name)


@pytest.mark.parametrize("name", ["multi30k-gnmt", "wmt16-gnmt"])
def test_the_faithful_recipes_change_only_the_size(name):
    model = recipe(name=name).model
    assert model == ModelSettings(hidden_size=model.hidden_size, layers=model.layers)


def test_setting_one_of_a_pair_replaces_the_other():
    train = recipe("train.epochs=2", "train.batch_tokens=500").train
    assert (train.epochs, train.max_updates, train.batch_tokens, train.batch_sentences) == (2, None, 500, None)
    assert recipe("train.epochs=2", "train.max_updates=5").train.epochs is None


def test_values_are_toml_or_text_and_none_clears():
    found = recipe(
        "optimizer.betas=[0.5, 0.6]", "score.tokenize=none", "precision.max_scale=none", "optimizer.grad_clip=none"
    )
    assert (found.optimizer.betas, found.score.tokenize, found.precision.max_scale) == ((0.5, 0.6), "none", None)
    assert found.optimizer.grad_clip == float("inf")


def test_none_clears_files_and_lists_too():
    cleared = parse_assignments(["data.test_src=none", "data.test_tgt=none", "score.metrics=none"])
    found = load_recipe("multi30k", cleared)
    assert (found.data.test_src, found.data.test_tgt, found.score.metrics) == ((), (), ())


def test_a_recipe_file_may_be_saved_by_any_editor_and_finds_files_beside_itself():
    Path("folder").mkdir()
    Path("folder/ü.tsv").touch()
    Path("folder/r.toml").write_bytes('[data]\r\ntrain = "ü.tsv"\r\n'.encode("utf-16"))
    assert recipe(name="folder/r.toml").data.train == (str(Path("folder/ü.tsv").absolute()),)


@pytest.mark.parametrize(
    ("content", "message"),
    [("seed = 1\n# ü".encode("cp1252"), "line 2: this is not UTF-8"), (b"#" * 2**24 + b"\nseed = 2", "too large")],
    ids=["another encoding", "huge"],
)
def test_a_file_that_cannot_be_read_whole_is_refused(content, message):
    Path("r.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        recipe(name="r.toml")


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["train.lr=1"], "Did you mean optimizer.lr"),
        (["model.hiden_size=8"], "Did you mean model.hidden_size"),
        (["model=3"], "no recipe key model"),
        (["optimizer.lr=nan"], "optimizer.lr cannot be nan"),
        (["train.epochs=true"], "must be a number"),
        (["precision.mode=fp16", "precision.min_scale=9", "precision.max_scale=8"], "min_scale is above"),
        (["model.layers=1"], "at least 2"),
        (["data.encoding=klingon"], "text encoding"),
        (["precision.mode=fp16-lean", "optimizer.name=lamb"], "no master weights"),
        (["optimizer.balance=true", "train.label_smoothing=0"], "cannot be 0"),
        (["optimizer.sam_rho=0.1", "parallel.strategy=fsdp"], "Use ddp"),
        (["precision.mode=fp16-pure", "parallel.strategy=pipeline"], "Use ddp"),
    ],
)
def test_a_bad_key_or_combination_is_refused_when_the_recipe_is_read(assignments, message):
    with pytest.raises(InputError, match=message):
        recipe(*assignments)


def test_every_key_is_documented():
    manual = (Path(__file__).parents[3] / "docs/recipe-keys.md").read_text()
    assert [key for key in FIELDS if f"`{key}`" not in manual] == []
