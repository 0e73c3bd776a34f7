"""A mode for each layer, from the command line and in recipes."""

import shutil
from pathlib import Path

import pytest
import torch
from runs import column, events, interrupt_at, sets, summary
from toys import best_ids

from fpharness import Translator, wrap
from fpharness.translation.data.tokenizers.base import Vocabulary
from fpharness.translation.models.build import build_model
from fpharness.translation.recipe.files import load_recipe

KEPT = ("--precision", "fp16", "--layer", "decoder.attention=fp32")


@pytest.mark.parametrize("attention", ["dot", "additive"])
def test_the_summary_shows_the_types_asked_for_and_translation_keeps_them(cli, tiny, attention):
    more = ("--layer", "*ward=bf16", "--layer", "classifier=fp32", *sets(f"model.attention={attention}"))
    assert "fp16 (decoder.attention in fp32, " in cli("train", tiny, *KEPT, *more, "--out", "run").out
    for name, found in summary("run")["compute_types"].items():
        kept = name.startswith(("decoder.attention", "classifier"))
        assert found == ("float32" if kept else "bfloat16" if name.endswith("ward") else "float16"), name
    assert Translator.load("run").translate(Path("run/test.src").read_text().splitlines()) == (
        Path("run/test.hyp").read_text().splitlines()
    )
    assert "in fp32 on" in cli("evaluate", "run", "--precision", "fp32").err
    assert "in amp (embedding in fp16) on" in cli("evaluate", "run", "--precision=amp", "--layer=embedding=fp16").err


@pytest.mark.parametrize("arch", ["gnmt", "transformer"])
@pytest.mark.parametrize(("mode", "other"), [("fp16", "fp32"), ("fp32", "bf16")])
def test_any_one_module_can_have_another_mode_in_training_and_in_search(tiny, arch, mode, other):
    recipe, ids = load_recipe(str(tiny), {"model.arch": arch}), torch.tensor([[2, 5, 6, 3], [2, 7, 3, 0]])
    search = recipe.search.model_copy(update={"max_length": 4})
    for name, _ in list(build_model(recipe.model, 16).named_modules())[1:]:
        model = build_model(recipe.model, 16).eval()
        expected = sum(model(ids, ids, torch.arange(5))).item()
        wrapper = wrap(model, mode, layers={name: other}, loss_scale=8)
        result = wrapper.step(sum(model(ids, ids, torch.arange(5))), torch.optim.SGD(wrapper.parameters(), 0))
        assert result.applied and result.loss == pytest.approx(expected, rel=0.02), name
        with torch.no_grad(), wrapper.compute():
            assert len(best_ids(model, ids, search, Vocabulary(16))) == 2


def test_a_plan_resumes_exactly_and_can_change_on_the_way(cli, tiny, monkeypatch):
    line = ("train", tiny, *KEPT, "--layer", "classifier=amp-bf16", *sets("train.checkpoint_every=5"))
    cli(*line, "--out", "unbroken")
    interrupt_at(monkeypatch, 8)
    cli(*line, "--out", "run", status=130)
    cli(*line, "--out", "run", "--resume")
    assert summary("run")["weights_sha256"] == summary("unbroken")["weights_sha256"]
    more = sets("train.max_updates=14", "train.probe_every=1")
    cli("train", "--resume", "--out", "run", "--layer", "classifier=none", "--layer", "encoder=fp32", *more)
    assert events("run", "start")[-1]["layer_modes"] == {"decoder.attention": "fp32", "encoder": "fp32"}
    assert [summary("run")["compute_types"][name] for name in ("classifier", "encoder.leftward")] == [
        "float16",
        "float32",
    ]


def test_a_recipes_table_comes_first_and_flags_after_it(cli, tiny):
    table = '[precision.layers]\n"decoder.*" = "bf16"\nencoder.layers = "fp32"\nembedding = "fp32"\n'
    recipe = shutil.copytree(tiny.parent, Path("mine")) / tiny.name
    recipe.write_text(tiny.read_text() + table)
    flags = ("--layer", "decoder.*=amp", *sets("precision.layers.decoder.norm=fp32", "train.max_updates=1"))
    cli("train", recipe, "--out", "run", "--no-eval", *flags)
    expected = [("encoder.layers", "fp32"), ("embedding", "fp32"), ("decoder.norm", "fp32"), ("decoder.*", "amp")]
    assert list(load_recipe("run/recipe.toml", {}).precision.layers.items()) == expected
    assert column("run", "loss_scale") == [8192]
    cli("train", recipe, "--out", "plain", "--no-eval", *sets("precision.layers=none", "train.max_updates=1"))
    assert set(summary("plain")["compute_types"].values()) == {"float32"}


@pytest.mark.parametrize("command", ["train", "compare"])
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("decoder.atention=fp32", "The nearest names are decoder.attention,"),
        ("decoder", "PATTERN=MODE"),
        ("decoder=fp33", "no precision 'fp33'"),
    ],
)
def test_a_bad_flag_is_refused_and_writes_nothing(cli, tiny, command, flag, message):
    assert message in cli(command, tiny, "--layer", flag, "--out", "run", status=2).err
    assert not Path("run").exists()
