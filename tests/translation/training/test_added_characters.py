"""Characters of the training set that a pretrained tokenizer lacks."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from exports import readme_translate
from pretrained_models import FAMILIES, PAIRS, language_keys, load_original, save_tiny, save_two_vocabularies
from runs import interrupt_at, sets, summary

from fpharness import Translator
from fpharness.run.files.folder import RunFolder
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
