import json
import random
from pathlib import Path

import pytest
from corpora import SENTENCES, each
from runs import sets

from fpharness.observer import SILENT
from fpharness.translation.data.checks.report import report_of
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.data.settings import DataSettings

HARMFUL = {
    "duplicates": SENTENCES[3],
    "copies": ("All rights reserved.", "All Rights Reserved."),
    "length_ratios": ("Yes.", "Das ist ein ganz anderer und viel längerer Satz."),
    "markup": ('Click <a href="x">here</a>.', "Klick hier&nbsp;drauf."),
    "mojibake": ("Some cheese.", "Etwas KÃ¤se."),
    "tokenized": ("Well , it sleeps .", "Nun , er schläft ."),
    "subwords": ("The hedge@@ hog eats.", "Der Ig@@ el frisst."),
}
HARMLESS = [("Is 1 < 2 > 0?", "Vraiment ? Oui !"), ("R&D; wait ...", "F&E; warte . . ."), ("1984", "1984")]


def save(pairs):
    Path("t.tsv").write_text(each("{s}\t{t}", pairs), encoding="utf-8")
    return "t.tsv"


def findings(pairs, **settings):
    return report_of(load_corpus(DataSettings(train=save(pairs), **settings), SILENT)).train.findings


def prose(count, scale=1.2):
    """Return pairs whose lengths correlate as in real translations."""
    draw = random.Random(1)
    sizes = [draw.lognormvariate(4, 0.4) for _ in range(count)]
    return [
        (f"{'a' * int(n)} {i}.", f"{'b' * int(n * scale * draw.uniform(0.8, 1.25))} {i}.") for i, n in enumerate(sizes)
    ]


@pytest.mark.parametrize("kind", HARMFUL)
def test_a_harm_is_counted_with_its_line_and_dropped_only_when_asked(cli, kind):
    def train(pairs, *keys):
        return json.loads(cli("check", "--train", save(pairs), "--json", *sets(*keys)).out)["train"]

    pairs, path = [*SENTENCES, HARMFUL[kind], *HARMLESS], str(Path("t.tsv").absolute())
    kept = train(pairs)
    assert {name: (found["count"], found["lines"]) for name, found in kept["findings"].items()} == {
        kind: (1, {path: [31]})
    }
    assert kept["kept"] == 34 and f"--set data.drop_{kind}=true" in kept["findings"][kind]["message"]
    rest = train(pairs, f"data.drop_{kind}=true")
    assert (rest["pairs"], rest["dropped_lines"], rest["findings"]) == (34, {kind: {path: [31]}}, {})
    assert rest["sha256"] == train(SENTENCES + HARMLESS)["sha256"]


def test_duplicates_are_found_however_far_apart():
    assert findings([(f"a {i % 17_000}", "b c" * (1 + i % 2)) for i in range(17_500)])["duplicates"].count == 500


@pytest.mark.parametrize("scale", [1.2, 0.3], ids=["like German", "like Chinese"])
def test_aligned_prose_raises_nothing(scale):
    assert findings(prose(3000, scale)) == {}


@pytest.mark.parametrize("lost", [1, -3])
def test_drift_is_found_near_where_it_begins_and_can_be_dropped(lost):
    sides = [list(side) for side in zip(*prose(1000), strict=True)]
    del sides[lost > 0][620 : 620 + abs(lost)]
    pairs = list(zip(*sides, strict=False))
    drift = findings(pairs)["misaligned"]
    assert drift.serious and drift.lines["t.tsv"] == [pytest.approx(621, abs=4)]
    kept = load_corpus(DataSettings(train="t.tsv", drop_misaligned=True), SILENT).train
    assert len(kept) == pytest.approx(620, abs=4)


def test_drift_in_a_second_file_is_not_blamed_on_the_first():
    sources, targets = zip(*prose(1000), strict=True)
    Path(save(zip(sources[:430], targets, strict=False))).rename("first.tsv")
    files = ["first.tsv", save(zip(sources[430:], targets[431:], strict=False))]
    drift = report_of(load_corpus(DataSettings(train=files), SILENT)).train.findings["misaligned"]
    assert drift.lines == {"t.tsv": [pytest.approx(1, abs=4)]}


def test_drift_shows_in_the_questions_of_a_corpus_that_is_sorted_by_length():
    ends = random.Random(1).choices("?.", [1, 4], k=1201)
    targets = [f"Satz {i:04}{end}" for i, end in enumerate(ends) if i != 700]
    drift = findings([(f"Line {i:04}{ends[i]}", target) for i, target in enumerate(targets)])["misaligned"]
    assert drift.lines["t.tsv"] == [pytest.approx(701, abs=10)]


def test_sides_that_have_nothing_to_do_with_each_other_are_found():
    sources, targets = zip(*prose(1000), strict=True)
    assert findings(list(zip(sources, reversed(targets), strict=True)))["misaligned"].count > 900


def test_train_warns_only_of_what_is_serious_and_no_key_filters_the_test_set(cli, tiny):
    pairs = prose(200)
    files = ("--train", save([*pairs, *pairs[:9], HARMFUL["markup"]]), "--test", "t.tsv")
    said = cli("train", tiny, *files, "--no-eval", *sets("train.max_updates=1")).err
    assert "Warning: 9 of the 210 train pairs are duplicates" in said and "markup" not in said
    report = json.loads(cli("check", *files, "--json", *sets("data.drop_duplicates=true")).out)
    assert (report["train"]["kept"], report["test"]["kept"]) == (201, 210)


def test_check_shows_pairs_as_the_model_will_see_them(cli):
    file = save([("A  Dog\x1b.", "Ein Hund."), *SENTENCES])
    shown = cli("check", "--train", file, *sets("tokenizer.lowercase=true"))
    assert f"train, line 1 of {Path(file).absolute()}\n  source  a dog\\x1b.\n  target  ein hund.\n" in shown.out
    assert f"train, line 31 of {Path(file).absolute()}\n  source  the tiger drinks here.\n" in shown.out
