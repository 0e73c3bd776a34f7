import tomllib
from pathlib import Path

import pytest

from fpharness.errors import InputError
from fpharness.keys import flatten, to_toml
from fpharness.translation.data.settings import DataSettings
from fpharness.translation.models.settings import ModelSettings
from fpharness.translation.recipe.files import (
    FIELDS,
    changed,
    find_recipe,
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


@pytest.mark.parametrize("name", shipped_names())
@pytest.mark.parametrize("files", [{"train": "mine.tsv"}, {"train_src": "a.de", "train_tgt": "a.en", "val": "v.tsv"}])
def test_nothing_of_a_shipped_corpus_stays_with_ones_own_training_files(name, files):
    Path("copy.toml").write_text(find_recipe(name).read_text())
    Path("full.toml").write_text(to_toml(keys_of(recipe(name=name))))
    for given in (name, "copy.toml", "full.toml"):
        found = load_recipe(given, {f"data.{key}": value for key, value in files.items()})
        assert found.data == DataSettings(**files) and found.model == recipe(name=name).model
        assert (found.expect.low, found.expect.high, found.expect.published) == (None, None, None)


def test_a_shipped_corpus_can_be_extended_and_its_files_can_be_named():
    sides = [f'data.train_{key}=["multi30k/train.{to}.gz", "more.{to}"]' for key, to in (("src", "en"), ("tgt", "de"))]
    assert recipe(*sides, name="multi30k").data.files("test") == recipe(name="multi30k").data.files("test")
    files = ["multi30k/train.de.gz", "multi30k/train.en.gz"]
    reverse = recipe(f"data.train_src={files[0]}", f"data.train_tgt={files[1]}", name="multi30k").data
    assert sorted(each.name for each in reverse.downloads) == files and not (reverse.val_src or reverse.test_src)


def test_ones_own_held_out_files_stay_and_so_do_those_of_a_stored_run():
    Path("r.toml").write_text('data = {train = "a.tsv", val = "v.tsv"}\nexpect.low = 3')
    own = recipe("data.train=b.tsv", name="r.toml")
    assert (own.data.val, own.expect.low) == (("v.tsv",), 3)
    assert changed(recipe(name="multi30k"), {"data.train": "moved.tsv"}).data.val_src == ("multi30k/val.en.gz",)


@pytest.mark.parametrize("files", ["--train", "--test"])
def test_the_expected_range_is_not_checked_on_other_files(cli, files):
    assert "other training or test files" in cli("reproduce", "multi30k", files, "mine.tsv", status=2).err


@pytest.mark.parametrize(("name", "decay"), [("adam", None), ("sgd", None), ("lamb", 0.2), ("adamw", 0.2)])
def test_a_decoupled_decay_never_becomes_an_l2_penalty_unasked(name, decay):
    switch, given = f"optimizer.name={name}", "optimizer.weight_decay=1e-4"
    assert recipe(switch, name="small").optimizer.weight_decay == decay
    for assignments in ((switch, given), (given, switch)):
        asked = recipe(*assignments, name="small")
        assert changed(asked, {"optimizer.name": name}).optimizer.weight_decay == 1e-4


def test_every_key_is_documented():
    manual = (Path(__file__).parents[3] / "docs/recipe-keys.md").read_text()
    assert [key for key in FIELDS if f"`{key}`" not in manual] == []
