import json
from pathlib import Path

import pytest
from runs import sets

from fpharness.observer import SILENT
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.data.demo import demo_corpus
from fpharness.translation.data.settings import DataSettings


def write(name, lines):
    Path(name).write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return name


def test_check_counts_drops_by_reason_with_their_lines_and_never_filters_the_test_set(cli):
    lines = ["a b\tc", "\tonly target", "d\te f g", "x" * 3000 + "\ty", "lonely", "h\ti"]
    files = ("--train", write("t.tsv", lines), "--val", write("v.tsv", ["v\tw"]), "--test", write("e.tsv", lines[:4]))
    report = json.loads(cli("check", *files, "--json").out)
    train = report["train"]
    assert (train["pairs"], train["kept"], train["dropped"]) == (6, 3, {"empty": 1, "too_long": 1, "missing_column": 1})
    assert train["dropped_lines"]["too_long"] == {str(Path("t.tsv").absolute()): [4]}
    assert (train["words"]["source"]["max"], train["words"]["target"]["median"]) == (2, 1)
    assert (report["test"]["kept"], report["test"]["dropped"], report["overlap"]) == (4, {}, 2)
    assert "t.tsv, line 4" in cli("check", *files).out
    assert "t.tsv, line 4" in cli("train", *files, "--no-eval", *sets("train.max_updates=1", "model.hidden_size=8")).err
    assert "line 5" in cli("check", *files[:4], "--test", "t.tsv", status=2).err


def test_several_files_and_other_formats_give_the_same_hash(cli):
    write("a.en", ["one", "two"]), write("a.de", ["eins", "zwei"]), write("b.en", ["three"]), write("b.de", ["drei"])
    write("all.csv", ["en;de", "one; eins", "two;zwei", "three;drei"])
    apart = ("--train-src", "a.en", "--train-tgt", "a.de", "--train-src", "b.en", "--train-tgt", "b.de")
    hashes = [
        json.loads(cli("check", *a, "--json").out)["train"]["sha256"]
        for a in (apart, ("--train", "all.csv"), apart[:4])
    ]
    assert hashes[0] == hashes[1] != hashes[2]


def test_unequal_files_give_both_counts_and_an_empty_result_is_refused(cli):
    files = ("--train-src", write("en", ["a", "b", "c", "", ""]), "--train-tgt", write("de", ["x", "y"]))
    message = cli("check", *files, status=2).err
    assert "en has 3 lines" in message and "de has 2" in message
    assert (
        "no usable train pair"
        in cli("check", "--train", write("t.tsv", ["a\tb c"]), *sets("data.max_chars=2"), status=2).err
    )


def test_the_held_out_part_shares_no_source_sentence_with_training():
    lines = [f"{'Sentence' if i % 2 else 'sentence'} {i % 101}\tSatz {i}" for i in range(400)]
    corpus = load_corpus(DataSettings(train=write("t.tsv", lines)), SILENT)
    kept = {source.lower() for (source, _), held in zip(corpus.train, corpus.held_out, strict=True) if not held}
    held = {source.lower() for source, _ in corpus.val}
    assert (len(kept), len(held), len(corpus.val)) == (96, 5, corpus.held_out.sum())
    assert not kept & held


def test_the_demo_keeps_its_test_sentences_out_of_training_and_reorders():
    corpus = demo_corpus()
    assert not {source for source, _ in corpus["train"]} & {source for source, _ in corpus["test"] + corpus["val"]}
    pairs = dict(corpus["train"])
    assert all(target.split()[-1][0].islower() for source, target in pairs.items() if "because" in source)
    assert all(
        target.split()[1].endswith(("t", "n", "ss", "d"))
        for source, target in pairs.items()
        if source.startswith("Today")
    )


@pytest.mark.parametrize(
    ("arguments", "counts"),
    [(["multi30k"], [29_000, 1014, 1000]), (["--train", "tatoeba/deu-eng.zip"], [169_197])],
    ids=["multi30k", "tatoeba"],
)
def test_real_corpora_are_read_whole_and_raise_no_alarm(cli, real_data, arguments, counts):
    report = json.loads(cli("check", *arguments, "--data-dir", real_data, "--json").out)
    assert [report[split]["kept"] for split in ("train", "val", "test")[: len(counts)]] == counts
    assert '"serious": true' not in json.dumps(report) and "Warning" not in json.dumps(report)


def test_files_in_opposite_directions_are_refused(cli):
    files = ("--train", write("a.csv", ["en,de", "Yes,Ja"]), "--val", write("b.csv", ["de,en", "Nein,No"]))
    assert "other way round" in cli("check", *files, status=2).err
    cli("check", *files, *sets("data.columns=en,de"))


@pytest.mark.parametrize(
    ("key", "limit"),
    [
        *((key, 10**12) for key in ("data.max_chars", "data.holdout", "tokenizer.sample_pairs")),
        ("tokenizer.vocab_size", 2**24),
    ],
)
def test_a_size_has_a_limit_and_its_refusal_states_it(cli, key, limit):
    files = ("--train", write("t.tsv", ["a b\tc", "d\te f"]))
    cli("check", *files, *sets(f"{key}={limit}"))
    assert str(limit) in cli("check", *files, *sets(f"{key}={limit + 1}"), status=2).err.replace(",", "")
