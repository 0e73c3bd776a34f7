import hashlib
import json
import re
from pathlib import Path

import pytest
from corpora import SENTENCES, each
from runs import column, sets

from fpharness.observer import SILENT
from fpharness.translation.data import corpus
from fpharness.translation.data.formats import legacy
from fpharness.translation.data.settings import DataSettings

PLAIN = each("{s}\t{t}")
# A file, and the pairs that the first release took from it.
MISREAD = {
    "scores.tsv": (each("1.{i}\t{s}\t{t}"), each("1.{i}\t{s}")),
    "three.tsv": (each("{s}\t{t}\tLe numéro {i} dort."), PLAIN),
    "header.tsv": ("en\tyor\n" + PLAIN, "en\tyor\n" + PLAIN),
    "glossary.tsv": ("English\tEnglisch\n" + PLAIN, PLAIN),
    "quoted.tsv": (PLAIN + '"A ""b"""\tc\n', PLAIN + '"A ""b"""\tc\n'),
    "ids.jsonl": (each('{{"id": "{i}", "en": "{s}", "yo": "{t}"}}'), each("{i}\t{s}")),
}


@pytest.mark.parametrize("name", MISREAD)
def test_the_readers_of_release_1_give_the_same_pairs_as_they_did(name):
    content, pairs = MISREAD[name]
    Path(name).write_text(content, encoding="utf-8")
    found = corpus.load_corpus(DataSettings(train=name), SILENT, release=1)
    assert found.train.sha256 == hashlib.sha256(pairs.encode()).hexdigest()


DIALOGUES = [
    {"title": f"About {source[:-6]}", "tag": target[:-6], "lines": [{"en": source, "de": target}]}
    for source, target in SENTENCES
]


def test_the_readers_of_release_2_give_the_same_pairs_as_they_did():
    Path("talks.json").write_text(json.dumps(DIALOGUES))
    Path("side.jsonl").write_text(each('"{s}"'))
    Path("side.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nHello\n")
    settings = DataSettings(
        train="talks.json", val_src="side.jsonl", val_tgt="side.jsonl", test_src="side.srt", test_tgt="side.srt"
    )
    found = corpus.load_corpus(settings, SILENT, release=2)
    assert list(found.train) == [(talk["title"], talk["tag"]) for talk in DIALOGUES]
    assert [source for source, _ in found.val] == [f'"{source}"' for source, _ in SENTENCES]
    assert [source for source, _ in found.test] == ["1", "00:00:01,000 --> 00:00:02,000", "Hello"]


def test_a_run_that_began_on_the_titles_of_documents_resumes_on_them(cli, tiny):
    Path("talks.json").write_text(json.dumps([talk | {"lines": None} for talk in DIALOGUES]))
    for out, updates in (("whole", 4), ("run", 2)):
        limits = sets(f"train.max_updates={updates}", "schedule.updates=4")
        cli("train", tiny, "--train", "talks.json", "--no-eval", "--out", out, *limits)
    Path("talks.json").write_text(json.dumps(DIALOGUES))
    resumed = cli("train", "--resume", "--out", "run", *sets("train.max_updates=4"))
    assert "keeps the pairs that it began with" in resumed.err
    assert column("run", "loss") == column("whole", "loss")


def test_tags_were_text_to_the_first_release():
    Path("side").write_text('<srcset>\n<seg id="1">a</seg>\n')
    assert [row.source for row in legacy.read_aligned("side", "side", None)] == ["<srcset>", '<seg id="1">a</seg>']


@pytest.mark.parametrize("name", ["scores.tsv", "three.tsv"], ids=["now read otherwise", "now refused"])
def test_a_run_that_began_on_misread_pairs_resumes_and_replays_on_them_with_a_warning(cli, tiny, name):
    content, pairs = MISREAD[name]
    start = ("train", tiny, "--train", name, "--no-eval")
    Path(name).write_text(pairs, encoding="utf-8")
    for out, updates in (("whole", 4), ("run", 2)):
        cli(*start, "--out", out, *sets(f"train.max_updates={updates}", "schedule.updates=4", "data.columns=1,2"))
    for file in Path("run").glob("r*.*"):  # as if nobody had named the columns
        file.write_text(re.sub(r"columns = \[[^\]]*\]", "", file.read_text()))
    Path(name).write_text(content, encoding="utf-8")

    assert "keeps the pairs that it began with" in cli("replay", "run").err
    resume = ("train", "--resume", "--out", "run")
    assert "keeps the pairs that it began with" in cli(*resume, *sets("train.max_updates=4")).err
    assert column("run", "loss") == column("whole", "loss")
    Path(name).write_text(each("1.{i}\t{s}\t{t}", SENTENCES[1:]), encoding="utf-8")
    assert "has changed" in cli(*resume, *sets("train.max_updates=5"), status=2).err
