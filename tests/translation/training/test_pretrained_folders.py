"""LoRA adapters, with peft's unmerged model as the reference, and ByT5."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers as hf
from pretrained_models import PAIRS, load_original, save_tiny
from runs import sets

from fpharness import Translator

SOURCE, TARGET = PAIRS[0]
KEYS = sets("train.max_updates=1", "search.beam_size=1", "search.max_length=6")


@pytest.fixture
def tune(cli):
    Path("pairs.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in PAIRS[:4]), encoding="utf-8")
    files = ("--train", "pairs.tsv", "--val", "pairs.tsv", "--out", "run")
    return lambda model, status=0: cli("train", "--pretrained", model, *files, "--no-eval", *KEYS, status=status)


def own_score(model, tokenizer):
    batch = tokenizer([SOURCE], text_target=[TARGET], return_tensors="pt")
    return pytest.approx([-model(**batch).loss.item() * batch["labels"].numel()], rel=1e-4)


def save_adapter(family="t5", new_tokens=(), **options):
    """Into ``tuned``, for the model in ``base``. Returns the score that it should give."""
    model, tokenizer, _ = load_original(family, save_tiny(family, Path("base")))
    if new_tokens:
        tokenizer.add_tokens([*new_tokens])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 4)  # resizing tied it
        tokenizer.save_pretrained("tuned")
    model = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["q", "v"], "r": 2} | options)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += torch.randn_like(weight) / 10
    model.save_pretrained("tuned", save_embedding_layers=bool(new_tokens))
    return own_score(model, tokenizer)


def edit_adapter(**keys):
    file = Path("tuned/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True, "use_rslora": True},
        {"target_modules": ["q", "lm_head"]},
        {"family": "marian", "target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"family": "flan", "new_tokens": ["Hund", "sees"]},
    ],
    ids=["dora", "tied head", "saved head", "added tokens"],
)
def test_an_adapter_alone_is_merged_and_the_run_needs_neither_folder(cli, tune, options):
    expected = save_adapter(**options)
    assert "merged into its base" in tune("tuned").err
    shutil.rmtree("base")
    shutil.rmtree("tuned")
    assert Translator.load("run/initial-weights").score([SOURCE], [TARGET]) == expected
    assert "4 of 4" in cli("export", "run", "--format", "transformers", "--output", "out").out


def test_an_adapter_is_merged_without_the_right_to_make_links(monkeypatch, tune):
    expected = save_adapter()
    monkeypatch.setattr(Path, "symlink_to", Mock(side_effect=OSError("A required privilege is not held by the client")))
    tune("tuned")
    assert Translator.load("run/initial-weights").score([SOURCE], [TARGET]) == expected


def test_an_adapter_beside_its_base_is_merged_once_and_imports_nothing(tune):
    expected = save_adapter()
    shutil.copytree("base", "tuned", dirs_exist_ok=True)
    edit_adapter(base_model_name_or_path="/no/such/folder", megatron_config={"a": 1}, megatron_core="no_such_module")
    tune("tuned")
    assert Translator.load("run/initial-weights").score([SOURCE], [TARGET]) == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: edit_adapter(base_model_name_or_path="/no/such/folder"), "needs its base model '/no/such/folder'"),
        (lambda: edit_adapter(peft_type="PREFIX_TUNING"), "of the type PREFIX_TUNING"),
        (lambda: edit_adapter(target_modules=["q"]), "does not fit its base"),
        (lambda: edit_adapter(target_modules=["q", "k", "v"]), "does not fit its base"),
        (lambda: Path("tuned/adapter_model.safetensors").unlink(), "neither adapter_model.safetensors"),
    ],
)
def test_an_adapter_that_cannot_be_merged_whole_is_refused(tune, damage, message):
    save_adapter()
    damage()
    assert message in tune("tuned", status=2).err


def test_byt5_needs_no_vocabulary_file(cli, tune):
    tokenizer = hf.ByT5Tokenizer()
    config = hf.AutoConfig.from_pretrained(save_tiny("flan", Path("flan")), vocab_size=len(tokenizer))
    model = hf.AutoModelForSeq2SeqLM.from_config(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained("model")
    tune("model")
    assert Translator.load("run/initial-weights").score([SOURCE], [TARGET]) == own_score(model, tokenizer)
    for name in ("transformers", "ctranslate2"):
        assert "4 of 4" in cli("export", "run", "--format", name, "--output", name).out
