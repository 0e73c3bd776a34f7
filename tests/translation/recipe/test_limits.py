import json
from pathlib import Path
from typing import get_args

import pytest
from runs import sets, summary

from fpharness import Translator
from fpharness.errors import InputError
from fpharness.translation.models.build import build_model
from fpharness.translation.models.settings import ModelSettings
from fpharness.translation.recipe.files import FIELDS, load_recipe, parse_assignments
from fpharness.translation.recipe.limits import LIMITS


def holds_a_number(annotation):
    return annotation in (int, float) or any(map(holds_a_number, get_args(annotation)))


NUMBERS = [
    key
    for key, field in FIELDS.items()
    if holds_a_number(field.annotation) and not key.startswith(("data.", "tokenizer.", "expect."))
]


@pytest.mark.parametrize("value", ["1e300", "9" * 40])
def test_every_number_has_a_limit(value):
    for key in NUMBERS:
        with pytest.raises(InputError, match=f"{key} cannot be"):
            needs = {"model.decoder_layers": ["model.arch=transformer"], "train.lora": ["model.pretrained=any"]}
            needs["precision.switch_at"] = ["precision.switch_to=bf16"]
            load_recipe("demo", parse_assignments([f"{key}={value}", *needs.get(key, ())]))


def test_every_limit_is_stated_in_the_manual():
    manual = (Path(__file__).parents[3] / "docs/recipe-keys.md").read_text().partition("## Limits")[2]
    stated = {}
    for row in manual.splitlines():
        if row.startswith("| `"):
            _, keys, limit, _ = row.split("|")
            least, _, most = limit.replace(",", "").rpartition(" to ")
            stated |= dict.fromkeys(keys.split("`")[1::2], (float(least or 0), float(most)))
    assert {key: limit for key, limit in stated.items() if not key.startswith("--")} == LIMITS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --set model.layers=100000", "at most 1,000"),
        ("train --set model.layers=500 --set model.hidden_size=4096", "the limit is 20,000,000,000"),
        ("train --set precision.init_scale=1e-300", "at least 1e-30"),
        pytest.param("train --set seed=" + "9" * 5000, "seed cannot be", id="thousands of digits"),
        ("train --nproc 100000", "1<=x<=256"),
        ("train --resume --out trained --set precision.init_scale=1e300", "at most 3.4e+38"),
        ("evaluate trained --beam-size 1000000", "at most 1,024"),
        ("evaluate trained --batch-size 99999999999999999999", "at most 1,000,000"),
        ("evaluate trained --set search.max_length=99999999999999999999", "at most 100,000"),
    ],
)
def test_what_is_beyond_a_limit_is_refused_with_that_limit(cli, trained, line, message):
    assert message in cli(*line.split(), status=2).err


def test_the_translator_has_the_same_limits(trained):
    with pytest.raises(ValueError, match="at most 1,024"):
        Translator.load(trained, beam_size=10**6)


def test_large_real_settings_are_within_the_limits():
    t5_11b = ["model.arch=transformer", "model.layers=24", "model.hidden_size=1024", "model.feed_forward=65536"]
    others = [
        "train.batch_tokens=4000000",
        "search.beam_size=1000",
        "optimizer.grad_clip=inf",
        "optimizer.norm_type=inf",
    ]
    assert load_recipe("demo", parse_assignments([*t5_11b, "model.heads=128", *others])).model.layers == 24


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention": "dot", "tie_classifier": True, "output_layer": True, "shortcuts": True},
        {"attention": "dot", "tie_classifier": True, "output_layer": True},
        {"arch": "transformer"},
        {"arch": "transformer", "feed_forward": 7},
    ],
)
def test_the_parameter_count_is_that_of_the_built_model(options):
    settings = ModelSettings(hidden_size=12, layers=3, **options)
    assert settings.parameter_count(40) == sum(param.numel() for param in build_model(settings, 40).parameters())


def store(run, replacements):
    info = json.loads((run / "run.json").read_text())
    for old, new in replacements.items():
        assert info["recipe"].count(old) == 1
        info["recipe"] = info["recipe"].replace(old, new)
    (run / "run.json").write_text(json.dumps(info))
    (run / "recipe.toml").write_text(info["recipe"])


def test_a_stored_run_opens_whole_with_values_beyond_the_limits(cli, trained):
    beyond = {"max_updates = 150": 10**15, "max_length = 300": 10**9, "heads = 4": 5000, "init_scale = 8192.0": 1e300}
    store(trained, {old: f"{old.split()[0]} = {value}" for old, value in beyond.items()})
    assert json.loads(cli("evaluate", trained, "--json").out) == summary(trained)["test"]
    cli("report", trained)
    cli("replay", trained, "--attempt", 1)
    cli("train", "--resume", "--out", trained, *sets("train.max_updates=151"))
    assert summary(trained)["updates"] == 151


def test_a_huge_model_in_a_stored_recipe_is_not_built(cli, trained):
    store(trained, {"layers = 2": "layers = 100000"})
    assert "does not fit" in cli("evaluate", trained, status=2).err
    for arguments in (("replay",), ("train", "--resume", "--out"), ("train", "--init-from")):
        assert "model.layers cannot be 100000" in cli(*arguments, trained, status=2).err
