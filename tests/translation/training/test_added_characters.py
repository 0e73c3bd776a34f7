"""Characters of the training set that a pretrained tokenizer lacks."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from exports import readme_translate
from pretrained_models import FAMILIES, PAIRS, language_keys, load_original, save_tiny, save_two_vocabularies
from runs import column, interrupt_at, sets, summary
from safetensors.torch import load_file

from fpharness import Translator
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.checks.missing_characters import with_missing_characters
from fpharness.translation.stored.opening import recipe_of
from fpharness.translation.stored.tokenizers import open_tokenizer
from fpharness.translation.training import initial_weights

# At the start, in the middle and at the end of a word, alone, in a row, and before a space and a full stop.
NEW = [("Žena čte ř .", "Kočka řčí u dveř."), ("a 猫猫 a", "č ěř ž")]
KEYS = ("train.max_updates=2", "train.batch_sentences=8", "search.beam_size=1", "search.max_length=6")


def write_pairs(name, pairs):
    Path(name).write_text("".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")


@pytest.fixture
def tune(cli):
    write_pairs("pairs.tsv", [*PAIRS[:6], *NEW])

    def call(*more, out="run", status=0):
        return cli(
            "train", "--train", "pairs.tsv", "--val", "pairs.tsv", "--out", out, *sets(*KEYS), *more, status=status
        )

    return call


def tokenizer_of(path):
    run = RunFolder.open(path)
    return open_tokenizer(run, recipe_of(run))


@pytest.mark.parametrize("family", ["flan", "marian", "m2m100", "nllb", "mbart50", "two vocabularies"])
def test_each_family_learns_them_and_both_exports_have_them(cli, tune, family, monkeypatch, tmp_path):
    folder = save_tiny(family, Path("model")) if family in FAMILIES else save_two_vocabularies(Path("model"))
    said = tune("--pretrained", folder, "--no-eval", *sets(*language_keys(family), "optimizer.lr=1e-12")).err
    assert all(character in said for character in "Žčřě猫")

    ours, lines = tokenizer_of("run"), [line for pair in NEW for line in pair]
    assert [*map(ours.decode, ours.encode(lines))] == lines
    assert not any(ours.vocabulary.unknown in ids for ids in ours.encode_sources(lines))
    if family in FAMILIES:
        before, after = ours.source_marks
        assert [ours.backend.decode(ids[before:-after]) for ids in ours.encode_sources(lines)] == lines

    # Text that was known is split as before, and its tokens have their old weights.
    old, new = (Translator.load(path)._engine for path in ("run/initial-weights", "run"))
    logits = []
    for engine in (old, new):
        source, target = (torch.tensor([ids]) for ids in engine.tokenizer.encode_pairs(PAIRS[:1]))
        states = engine.model.decode(engine.model.encode(source), source, target)
        logits.append(engine.model.classifier(states)[0, :, target[0]])
    torch.testing.assert_close(*logits)

    expected = Translator.load("run").translate(lines)
    for name in ("ctranslate2", "transformers"):
        assert "8 of 8" in cli("export", tmp_path / "run", "--format", name, "--output", tmp_path / name).out
        assert readme_translate(tmp_path / name, monkeypatch)(lines, beam_size=1) == expected
        theirs = hf.AutoTokenizer.from_pretrained(tmp_path / name)
        assert theirs(lines).input_ids == ours.encode_sources(lines)
        assert theirs.batch_decode(theirs(text_target=lines, add_special_tokens=False).input_ids) == lines


def test_the_score_before_training_is_the_untouched_models_and_a_resume_agrees(cli, tune, monkeypatch):
    options = ("--pretrained", save_tiny("t5", Path("model")), *sets("train.label_smoothing=0"))
    tune(*options)
    model, tokenizer, _ = load_original("t5", "model")
    sources, targets = map(list, zip(*PAIRS[:6], *NEW, strict=True))
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    assert summary("run")["before_training"]["validation_loss"] == pytest.approx(model(**batch).loss.item(), rel=1e-4)

    interrupt_at(monkeypatch, 1)
    tune(*options, out="broken", status=130)
    assert "from the start" in cli("train", "--resume", "--out", "broken").err
    assert summary("broken")["weights_sha256"] == summary("run")["weights_sha256"]
    assert json.loads(cli("replay", "run", "--json", "--attempt", 1).out)["cause"] == "none"


def test_a_run_without_them_keeps_its_tokenizer_and_names_lines_and_a_new_one_from_it_adds_them(cli, tune, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(initial_weights, "with_missing_characters", lambda tokenizer, *unused: tokenizer)
        tune("--pretrained", save_tiny("t5", Path("model")), "--no-eval")
    cli("train", "--resume", "--out", "run", *sets("train.max_updates=3"))
    assert Path("run/pretrained/tokenizer.json").read_bytes() == Path("model/tokenizer.json").read_bytes()

    Path("in.txt").write_text(f"{PAIRS[0][0]}\n\na č\na\u200b\n", encoding="utf-8")
    assert "Lines 3, 4: the source has characters" in (said := cli("translate", "run", "--input", "in.txt").err)
    assert "unknown: č, U+200B" in said
    assert "Lines 3, 4: the target has" in cli("score", "run", "--src", "in.txt", "--tgt", "in.txt").err

    tune("--init-from", "run", "--no-eval", out="next")
    assert "Line 4: the source has" in cli("translate", "next", "--input", "in.txt").err


def test_check_counts_them(cli):
    write_pairs("pairs.tsv", [("a ča", "ačřč"), ("a", "a")])
    command = ("check", "--train", "pairs.tsv", "--val", "pairs.tsv", "--pretrained", save_tiny("t5", Path("model")))
    assert "č, ř (40.00% of the text, in 1 of its pairs)" in " ".join(cli(*command).out.split())
    found = json.loads(cli(*command, "--json").out)["missing_characters"]["train"]
    assert found == {"counts": {"č": 3, "ř": 1}, "share": 0.4, "pairs": 1}


def test_a_tokenizer_that_cannot_take_them_is_refused_with_their_share(tune):
    save_tiny("t5", Path("model"))
    for file in Path("model").glob("tokenizer*"):
        file.unlink()
    pieces = ["[PAD]", "[SEP]", "[UNK]", "[CLS]", "[MASK]", "a", "##a"]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    hf.BertTokenizer(vocab=vocabulary, eos_token="[SEP]", do_lower_case=False).save_pretrained("model")
    write_pairs("pairs.tsv", [("aa", "ač")])
    assert "cannot take new ones: č (25.00% of the text" in tune("--pretrained", "model", status=2).err
    assert not Path("run").exists()


def scores_of(run):
    return Translator.load(run, precision="fp32").score(*zip(*NEW, strict=True))


def tables_of(path):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(path)
    layers = model.get_encoder().embed_tokens, model.get_decoder().embed_tokens, model.get_output_embeddings()
    return [layer.weight for layer in layers]


@pytest.mark.parametrize(
    ("family", "mode"),
    [("t5", "fp8"), ("flan", "bf16"), ("m2m100", "amp"), ("mbart50", "bf16-lean"), ("two vocabularies", "fp32")],
)
def test_under_lora_their_rows_learn_and_no_others(cli, tune, family, mode):
    folder = save_tiny(family, Path("model")) if family in FAMILIES else save_two_vocabularies(Path("model"))
    options = "--no-eval", *sets(*language_keys(family), "precision.init_scale=1")
    tune("--pretrained", folder, "--lora", 2, "--precision", mode, "--lr", 0.01, *options)
    tune("--pretrained", folder, "--lr", 1e-20, *options, out="untrained")
    for run in ("run", "untrained"):
        cli("export", run, "--format", "transformers", "--output", f"{run}-export")
    ours = tokenizer_of("run")
    encoded = ours.encode_sources(["猫"])[0], *ours.encode(["ř", "ř"])
    count = len(ours) - len(tokenizer_of("run/initial-weights"))
    for after, before, ids in zip(tables_of("run-export"), tables_of("untrained-export"), encoded, strict=True):
        moved = {*((after - before).abs().amax(1) > 1e-6).nonzero()[:, 0].tolist()}
        assert len(moved) <= count and len(moved & {*ids}) == 1

    # Merging the rows gives the model that was trained, and a further adapter trains them on.
    tune("--init-from", "run", "--lora", 2, "--no-eval", out="next")
    assert scores_of("next/initial-weights") == pytest.approx(scores_of("run"), rel=1e-4)
    assert rows_of("next") and all(rows.any() for rows in rows_of("next"))


def rows_of(run):
    weights = load_file(max(Path(run).glob("checkpoints/attempt-*")) / "weights.safetensors")
    return [value for name, value in weights.items() if name.endswith("lora_rows.change")]


def test_under_lora_the_training_loss_is_that_of_the_search(tune):
    keys = sets("train.label_smoothing=0", "validation.use_last=true")
    tune("--pretrained", save_tiny("t5", Path("model")), "--lora", 2, "--lr", 0.05, *keys)
    sources, targets = zip(*PAIRS[:6], *NEW, strict=True)
    tokens = sum(len(ids) - 1 for ids in tokenizer_of("run").encode(targets))
    loss = -sum(Translator.load("run").score(sources, targets)) / tokens
    assert column("run", "loss", "validation")[-1] == pytest.approx(loss, rel=1e-4)


def test_a_lora_run_of_an_earlier_release_keeps_them_frozen_and_a_new_one_from_it_trains_them(cli, tune, monkeypatch):
    def uncounted(*arguments):
        (tokenizer := with_missing_characters(*arguments)).added = 0
        return tokenizer

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(initial_weights, "with_missing_characters", uncounted)
        tune("--pretrained", save_tiny("t5", Path("model")), "--lora", 2, "--no-eval")
    cli("train", "--resume", "--out", "run", *sets("train.max_updates=3"))
    assert not rows_of("run")
    tune("--init-from", "run", "--lora", 2, "--no-eval", out="next")
    (rows,) = rows_of("next")
    assert rows.any(1).sum() == len(tokenizer_of("run")) - len(tokenizer_of("run/initial-weights"))
