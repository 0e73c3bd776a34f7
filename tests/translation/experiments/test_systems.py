"""Several systems side by side, with ``evaluate RUN RUN``."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from runs import sets
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from fpharness.run.files.folder import distinct_names

GREEDY = ("--beam-size", 1)


def lines(path):
    return Path(path).read_text(encoding="utf-8").splitlines()


def test_the_scores_and_p_values_are_sacrebleus_and_the_first_run_is_the_baseline(cli, trained):
    other = shutil.copytree(trained, "other")
    short = "search.max_length=6"
    outputs = [
        (name, cli("translate", run, "--input", trained / "test.src", *GREEDY, *keys).out.splitlines())
        for name, run, keys in (("trained", trained, ()), ("other", other, sets(short)))
    ]
    metrics = {"bleu": BLEU(), "chrf": CHRF(), "chrf++": CHRF(word_order=2)}
    signatures, expected = PairedTest(outputs, metrics, [lines(trained / "test.ref")], test_type="bs")()
    words = ("evaluate", trained, other, *GREEDY, "--set-for", other, short, *sets("score.metrics=chrF++"))
    found = json.loads(cli(*words, "--json", "--output", "t.csv").out)
    assert (found["baseline"], found["sentences"]) == ("trained", 25)
    for metric, name in zip(metrics, signatures, strict=True):
        assert found["signatures"][metric] == str(signatures[name])
        for system, result in zip(found["systems"].values(), expected[name], strict=True):
            ours = system["scores"][metric]
            assert (ours["score"], ours["ci"], ours["p_value"]) == (result.score, result.ci, result.p_value)
    assert "other is significantly worse than trained in BLEU" in found["answer"]
    assert found["answer"].startswith("The test set is too small")
    row = [*csv.DictReader(lines("t.csv"))][1]
    assert (row["system"], float(row["bleu_p_value"])) == ("other", expected["BLEU"][1].p_value)
    assert row["chrf++_signature"] == str(signatures["chrF2++"])


def test_identical_systems_do_not_differ_and_tables_have_their_names_and_the_signatures(cli, trained):
    runs = [shutil.copytree(trained, Path(parent, "run")) for parent in ("a_1", "b&c")]
    said = cli("evaluate", *runs, *GREEDY, "--output", "t.tex").out
    assert "same translations" in said and "1.000" in said and "0.001" not in said and "bs:1000" in said
    table = Path("t.tex").read_text()
    assert r" & a\_1/run & b\&c/run \\" in table and r"\scriptsize BLEU: nrefs:1\textbar{}bs:1000" in table


def test_folders_keep_as_much_of_their_paths_as_tells_them_apart():
    paths = ["x/a/run", "y/a/run", "b/run", "runs/c", "runs/../runs/c"]
    assert distinct_names([*map(Path, paths)]) == ["x/a/run", "y/a/run", "b/run", "c", "c (2)"]


def test_runs_need_the_same_sentences_and_tokenizer_or_are_told_how_to_get_them(cli, trained, tiny):
    val = ("--test-src", tiny.parent / "val.en", "--test-tgt", tiny.parent / "val.de")
    cli("train", tiny, "--out", "other", *val, "--no-eval", *sets("train.max_updates=1", "score.tokenize=char"))
    assert "--set score.tokenize=13a" in cli("evaluate", trained, "other", status=2).err
    words = ("evaluate", trained, "other", *GREEDY, *sets("score.tokenize=intl", "search.max_length=4"))
    assert "different sentences" in cli(*words, status=2).err
    cli(*words, "--src", val[1], "--ref", val[3], "--output", "t.md")
    assert "|  | trained | other |" in lines("t.md") and "|tok:intl|" in Path("t.md").read_text()


@pytest.mark.parametrize(
    ("words", "fact"),
    [
        ("--precision fp32,bf16", "one run in several"),
        ("--ensemble trained", "by itself"),
        ("--output t.xlsx", ".tex"),
        ("--set-for missing search.beam_size=1", "missing"),
        ("--set-for trained score.tokenize=char", "same for all"),
        ("--set data.source_prefix=x", "after training"),
    ],
)
def test_options_that_cannot_apply_to_several_systems_are_refused(cli, trained, words, fact):
    assert fact in cli("evaluate", "trained", "trained", *words.split(), status=2).err
