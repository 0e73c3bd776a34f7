"""A fine-tuned model of each family translates in the other runtimes as it does here."""

import json
import re
from pathlib import Path

import ctranslate2
import pytest
import torch
from exports import readme_translate
from pretrained_models import FAMILIES, LANGUAGES, language_keys, save_tiny, save_two_vocabularies
from runs import sets
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from fpharness import Translator

# These updates move the embedding of Marian's start token away from zero.
KEYS = ("train.max_updates=2", "optimizer.lr=0.01", "train.evaluate=false", "search.max_length=8")


def fine_tune(cli, tiny, family, *keys):
    original = save_tiny(family, Path(family))
    cli("train", tiny, "--pretrained", original, "--out", "run", *sets(*KEYS, *language_keys(family), *keys))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_translates_and_scores_as_we_do(cli, tiny, family, monkeypatch, tmp_path):
    prefix = "Der Hund: " * (family in ("t5", "marian"))
    fine_tune(cli, tiny, family, *[f"data.source_prefix={prefix}"] * bool(prefix))
    lines = [
        *Path("run/test.src").read_text(encoding="utf-8").splitlines()[:8],
        "",
        " The\tdog. ",
        "The dog sees a cat. " * 80,
    ]
    expected = Translator.load("run", beam_size=1).translate(lines)
    for name in ("ctranslate2", "transformers"):
        outcome = cli("export", tmp_path / "run", "--format", name, "--output", tmp_path / name)
        assert "25 of 25" in outcome.out and outcome.err == ""
        assert abs(float(re.search(r"differs by (\S+)", outcome.out)[1])) < 1e-3
        translate = readme_translate(tmp_path / name, monkeypatch)
        assert translate(lines, beam_size=1) == expected
        assert translate([]) == []

    # A random model may give every source the same translation, so compare log-probabilities too.
    [ours] = Translator.load(tmp_path / "run").score(["The dog sees a cat."], ["Der Hund"])
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "transformers")
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "transformers")
    source = tokenizer(prefix + "The dog sees a cat.").input_ids
    start, forced = model.generation_config.decoder_start_token_id, model.generation_config.forced_bos_token_id
    assert (forced is not None) == (family in LANGUAGES and family != "mbart")
    target = [*tokenizer(text_target="Der Hund", add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    given = [start, *[forced] * (forced is not None), *target[:-1]]
    logits = model(torch.tensor([source]), decoder_input_ids=torch.tensor([given])).logits[0, -len(target) :]
    assert logits.log_softmax(1)[range(len(target)), target].sum().item() == pytest.approx(ours, abs=2e-3)
    pieces = ([tokenizer.convert_ids_to_tokens(ids)] for ids in (source, given[1:]))
    [result] = ctranslate2.Translator(str(tmp_path / "ctranslate2")).score_batch(*pieces)
    assert sum(result.log_probs[-len(target) :]) == pytest.approx(ours, abs=2e-3)


def test_a_marian_model_with_a_vocabulary_for_each_side(cli, tiny):
    cli("train", tiny, "--pretrained", save_two_vocabularies(Path("two")), "--out", "run", *sets(*KEYS))
    for name in ("ctranslate2", "transformers"):
        assert "25 of 25" in cli("export", "run", "--format", name, "--output", name).out


def test_t5_in_bf16_runs_wo_in_fp32(cli, tiny, monkeypatch):
    fine_tune(cli, tiny, "flan")
    loss = json.loads(
        cli("export", "run", "--format", "transformers", "--output", "out", "--precision", "bf16", "--json").out
    )["held_out_loss"]["loss"]
    evaluated = json.loads(cli("evaluate", "run", "--precision", "out", "--json").out)
    assert evaluated["modes"]["out"]["held_out_loss"]["loss"] == loss
    for name, weight in readme_translate("out", monkeypatch).__globals__["model"].named_parameters():
        assert weight.dtype == (torch.float32 if ".wo." in name else torch.bfloat16)


def test_t5_in_fp16_keeps_wo_in_fp32_or_warns_that_it_cannot(cli, tiny):
    fine_tune(cli, tiny, "flan")
    cli("export", "run", "--format", "transformers", "--output", "half", "--precision", "fp16")
    for name, weight in load_file("half/model.safetensors").items():
        assert weight.dtype == (torch.float32 if ".wo." in name else torch.float16)
    assert (
        "needs wo in FP32"
        in cli("export", "run", "--format", "ctranslate2", "--output", "out", "--precision", "fp16").err
    )
    refusal = cli("export", "run", "--format", "onnx", "--output", "other", status=2).err
    assert "Use --format ctranslate2 or --format transformers." in refusal
