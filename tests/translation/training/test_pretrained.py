"""Fine-tuning Hugging Face's models, with their own ``generate`` and ``forward`` as the reference."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from comparisons import in_this_process
from pretrained_models import FAMILIES, PAIRS, language_keys, load_original, save_fsmt, save_tiny
from runs import column, interrupt_at, sets, summary
from safetensors.torch import load_file

from fpharness import Translator
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.text import clean
from fpharness.translation.recipe.files import load_recipe
from fpharness.translation.stored.opening import recipe_of

SOURCES, TARGETS = map(list, zip(*PAIRS[:6], strict=True))
PREFIX = "to German:"
SHORT = sets("train.max_updates=4", "train.batch_sentences=8", "search.beam_size=1", "search.max_length=8")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    home = tmp_path_factory.mktemp("pretrained")
    return lambda family: home / family if (home / family).exists() else save_tiny(family, home / family)


@pytest.fixture
def tune(cli, tiny):
    def call(model, *more, out="run", status=0):
        return cli("train", tiny, "--pretrained", model, "--out", out, *SHORT, *more, status=status)

    return call


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_translates_and_scores_as_its_own_code_does(tune, models, family):
    keys = sets(*language_keys(family), f"data.source_prefix={PREFIX}", "train.max_updates=1")
    tune(models(family), "--no-eval", "--precision", "fp16", *keys)
    ours = Translator.load("run/initial-weights", precision="fp32")
    model, tokenizer, options = load_original(family, models(family))
    batch = tokenizer([f"{PREFIX} {line}" for line in SOURCES], text_target=TARGETS, padding=True, return_tensors="pt")
    labels, forced = batch.pop("labels"), int("forced_bos_token_id" in options)

    never = [tokenizer.pad_token_id, *options.values()]  # random weights would choose even these
    ban = lambda ids, scores: scores.index_fill(1, torch.tensor(never), -torch.inf) if ids.shape[1] > forced else scores  # noqa: E731
    generated = model.generate(**batch, **options, max_length=8 + forced, logits_processor=[ban])
    generated = [[i for i in ids if i != tokenizer.pad_token_id] for ids in generated[:, 1 + forced :].tolist()]
    found = [best for (best,) in ours.n_best(SOURCES, 1)]
    assert [[*each.pieces, *["</s>"] * each.finished] for each in found] == [
        *map(tokenizer.convert_ids_to_tokens, generated)
    ]
    assert [each.text for each in found] == [*map(clean, tokenizer.batch_decode(generated, skip_special_tokens=True))]
    assert len({each.pieces for each in found}) > 1

    log_p = model(**batch, labels=labels).logits.log_softmax(2).gather(2, labels[:, :, None])[:, :, 0]
    predicted = ~torch.isin(labels, torch.tensor(never))  # a language token is given, not predicted
    assert ours.score(SOURCES, TARGETS) == pytest.approx((log_p * predicted).sum(1).tolist(), rel=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_fsmt_translates_and_scores_without_a_run_as_its_own_code_does(cli, tied):
    folder = save_fsmt(Path("model"), tied)
    model, tokenizer, _ = load_original("fsmt", folder)
    batch = tokenizer(SOURCES, padding=True, return_tensors="pt")
    generated = model.generate(**batch, max_length=8, num_beams=1, suppress_tokens=[tokenizer.pad_token_id])
    expected = [*map(clean, tokenizer.batch_decode(generated, skip_special_tokens=True))]
    Path("sources").write_text("\n".join(SOURCES), encoding="utf-8")
    keys = sets("search.beam_size=1", "search.max_length=8")
    assert cli("translate", folder, "--input", "sources", *keys).out.splitlines() == expected
    assert len({*expected}) > 1

    ids = json.loads((folder / "vocab-tgt.json").read_bytes())  # its tokenizer has no way to encode a target
    target = torch.tensor([[ids[piece] for piece in ("</s>", "d", "er", "e</w>", "e", "s</w>", "</s>")]])
    source = tokenizer(SOURCES[:1], return_tensors="pt").input_ids
    log_p = model(source, decoder_input_ids=target[:, :-1], use_cache=False).logits[0].log_softmax(1)
    expected = log_p.gather(1, target[0, 1:, None]).sum().item()
    assert Translator.load(folder).score(SOURCES[:1], ["dere es"]) == pytest.approx([expected], rel=1e-4)


@pytest.mark.parametrize("lora", [(), ("--lora", 2)])
def test_fsmt_is_fine_tuned_and_exported_with_its_positions_unchanged(cli, tune, lora):
    Path("few.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in PAIRS[:40]), encoding="utf-8")
    tune(save_fsmt(Path("model"), tied=True), "--train", "few.tsv", "--precision", "fp16", *lora)
    assert summary("run")["validation_loss"] < summary("run")["before_training"]["validation_loss"]
    cli("export", "run", "--format", "transformers", "--output", "out")
    before, after = (load_original("fsmt", folder)[0].model.decoder for folder in ("model", "out"))
    assert torch.equal(before.embed_positions.weight, after.embed_positions.weight)
    assert not torch.equal(before.layers[0].fc1.weight, after.layers[0].fc1.weight)


def test_a_beam_with_the_cache_gives_the_scores_of_whole_sentences(tune, models):
    tune(
        models("mbart50"), "--no-eval", *sets(*language_keys("mbart50"), "train.max_updates=40", "search.max_length=30")
    )
    translator = Translator.load("run", ensemble="run")
    tokenizer = translator._engine.tokenizer
    entries = [
        (line, each)
        for line, found in zip(SOURCES, translator.n_best(SOURCES, 4), strict=True)
        for each in found
        if each.finished and tuple(tokenizer.pieces(tokenizer.encode([each.text])[0][1:-1])) == each.pieces
    ]
    scores = translator.score([line for line, _ in entries], [each.text for _, each in entries])
    assert len(entries) > 8 and scores == pytest.approx([each.log_probability for _, each in entries], abs=1e-3)


def test_the_run_stands_alone_and_resumes_exactly(cli, tune, models, monkeypatch):
    model, keys = (
        shutil.copytree(models("flan"), "model"),
        ("--precision", "fp16", *sets(f"data.source_prefix={PREFIX}")),
    )
    outcome = tune(model, *keys)
    result = summary("run")
    assert f"Before training: BLEU {result['before_training']['scores']['bleu']:.2f}" in outcome.out
    assert result["validation_loss"] < result["before_training"]["validation_loss"]
    assert {kind for name, kind in result["compute_types"].items() if name.endswith(".wo")} == {"float32"}
    weights = load_file(next(Path("run/checkpoints").glob("*/weights.safetensors")))
    assert weights.keys() == load_file("model/model.safetensors").keys()

    interrupt_at(monkeypatch, 2)
    tune(model, *keys, out="broken", status=130)
    shutil.rmtree(model)
    Path("broken").rename("moved")
    cli("train", "--resume", "--out", "moved")
    assert summary("moved")["weights_sha256"] == result["weights_sha256"]
    assert json.loads(cli("evaluate", "moved", "--json").out) == result["test"]
    assert (
        json.loads(
            cli("evaluate", "moved/initial-weights", "--json", "--src", "run/test.src", "--ref", "run/test.ref").out
        )
        == result["before_training"]["scores"]
    )
    assert json.loads(cli("replay", "moved", "--json", "--attempt", result["attempts"]).out)["cause"] == "none"
    assert "source_prefix" in cli("train", "--resume", "--out", "moved", *sets("data.source_prefix=x"), status=2).err

    cli("train", "--init-from", "moved", "--out", "next", "--no-eval", *sets("train.max_updates=1"))
    recipe = recipe_of(RunFolder.open("next"))
    assert (recipe.optimizer.lr, recipe.data.source_prefix, recipe.model.dropout) == (1e-4, PREFIX, 0.1)


def test_the_models_own_list_keeps_it_finite_and_the_diagnosis_has_its_names(tune, models):
    model, tokenizer, _ = load_original("flan", models("flan"))
    model.encoder.block[1].layer[1].DenseReluDense.wo.weight.data *= 1e4
    for part in (model, tokenizer):
        part.save_pretrained("model")
    options = ("--no-eval", "--precision", "fp16", *sets("precision.init_scale=1"))
    assert "Keeping wo in FP32" in tune("model", *options).err
    forced = tune("model", *options, "--layer", "*.wo=fp16", *sets("precision.min_scale=0.5"), out="forced", status=3)
    assert "--layer encoder.block.1.layer.1.DenseReluDense.wo=fp32" in forced.err


def test_compare_and_advise_take_a_pretrained_model(cli, tiny, models):
    arguments = ("--pretrained", models("marian"), "--precision", "fp32,bf16", "--seeds", 1, "--out", "c", "--json")
    Path("few.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in PAIRS[:10]))
    with in_this_process():
        outcome = cli("compare", tiny, "--train", "few.tsv", *arguments, *SHORT, *sets("optimizer.lr=1e-4"))
    assert abs(json.loads(outcome.out)["modes"]["bf16"]["held_out_loss"]["difference"]) < 0.05
    assert "before training" in outcome.err
    advice = json.loads(
        cli("advise", next(Path("c").glob("**/fp32*/run.json")).parent, "--precision", "int8", "--json").out
    )
    assert {"lm_head", "model.encoder.layers.0.fc1"} <= {
        name for each in advice["layers"].values() for name in each["modules"]
    }


def test_sentences_beyond_the_models_positions_are_left_out_or_cut(tune, models):
    Path("long.tsv").write_text("".join(f"{s}\t{t}\n" for s, t in [*PAIRS[:20], ("a cat " * 80, "eine <pad> " * 80)]))
    outcome = tune(models("marian"), "--train", "long.tsv", "--val", "long.tsv", *sets("search.max_length=300"))
    assert "Left out 1 training pairs of more than the model's limit = 63" in outcome.err
    translator = Translator.load("run")
    assert translator.translate(["a cat " * 80]) and translator.score(["a cat " * 80], ["eine " * 80])[0] < 0


def test_a_prefix_works_for_our_own_models_too(cli, tiny):
    for side, mark in (("en", "<2de> "), ("de", "")):
        lines = (tiny.parent / f"train.{side}").read_text().splitlines()
        Path(f"marked.{side}").write_text("".join(f"{mark}{line}\n" for line in lines))
    quick = ("train", tiny, "--no-eval", *sets("train.max_updates=3"))
    cli(*quick, "--out", "keyed", *sets("data.source_prefix=<2de>"))
    files = ("--train-src", "marked.en", "--train-tgt", "marked.de", *sets("tokenizer.model=keyed/tokenizer.model"))
    cli(*quick, "--out", "marked", *files)
    assert column("keyed", "loss") == column("marked", "loss")
    assert Translator.load("keyed").n_best(["A cat.", ""], 2) == Translator.load("marked").n_best(
        ["<2de> A cat.", ""], 2
    )


def test_fine_tuning_defaults_yield_to_ones_own_recipe_and_not_to_a_shipped_one(tiny):
    shipped, own = (load_recipe(name, {"model.pretrained": "x"}) for name in ("multi30k", str(tiny)))
    assert (shipped.optimizer.lr, shipped.train.epochs, shipped.data) == (1e-4, 3, load_recipe("multi30k", {}).data)
    assert (own.optimizer.lr, own.train.max_updates, own.optimizer.name) == (0.02, 12, "adamw")


class _Code:
    def __reduce__(self):
        return Path("ran").touch, ()


def _edit_config(**keys):
    Path("model/config.json").write_text(json.dumps(json.loads(Path("model/config.json").read_text()) | keys))


def _as_pickle(**more):
    torch.save(load_file("model/model.safetensors") | more, "model/pytorch_model.bin", pickle_module=pickle)
    Path("model/model.safetensors").unlink()


def _own_code():
    Path("model/own.py").write_text("open('ran', 'w')")
    _edit_config(model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForSeq2SeqLM": "own.Model"})


def test_weights_without_safetensors_are_loaded(tune, models):
    shutil.copytree(models("t5"), "model")
    _as_pickle()
    tune("model", "--no-eval", *sets("train.max_updates=1"))
    (kept,) = Path("run/initial-weights/checkpoints").glob("*/weights.safetensors")
    torch.testing.assert_close(load_file(kept), load_file(models("t5") / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: _as_pickle(more=_Code()), "could run code"),
        (_own_code, "never runs"),
        (lambda: transformers.GPT2Config().save_pretrained("model"), "not an encoder-decoder"),
        (lambda: _edit_config(num_layers=3), "would leave encoder.block.2"),
        (lambda: _edit_config(d_ff=8), "do not fit"),
        (lambda: Path("model/config.json").unlink(), "has no config.json"),
        (lambda: Path("model/config.json").write_text("{"), "Cannot read the config"),
        (lambda: Path("model/tokenizer.json").unlink(), "has no tokenizer"),
        (lambda: Path("model/model.safetensors").unlink(), "has no weights"),
        (lambda: Path("model/model.safetensors").write_text("half"), "Cannot load the weights"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_and_none_of_its_code_runs(tune, models, damage, message):
    shutil.copytree(models("t5"), "model")
    damage()
    assert message in tune("model", status=2).err
    assert not Path("run").exists() and not Path("ran").exists()


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("nllb", [], "tokenizer.target_language=CODE"),
        (
            "nllb",
            ["tokenizer.target_language=deu"],
            "no language 'deu'. Add --set tokenizer.target_language=CODE, with one of its codes, such as deu_Latn",
        ),
        ("t5", ["tokenizer.target_language=de"], "data.source_prefix"),
        ("t5", ["model.layers=3"], "its own shape"),
        ("t5", ["tokenizer.lowercase=true"], "its own tokenizer"),
        ("t5", ["parallel.strategy=pipeline"], "Use ddp or fsdp"),
    ],
)
def test_keys_that_do_not_suit_the_model_are_refused(tune, models, family, keys, message):
    assert message in tune(models(family), *sets(*keys), status=2).err


def test_without_transformers_the_message_says_how_to_install_it(tune, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'transformers" in tune("google-t5/t5-small", status=2).err
