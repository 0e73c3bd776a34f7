import gzip
import json
import re
import shutil
from pathlib import Path

import pytest
from corpora import each
from runs import column, sets

from fpharness.observer import SILENT
from fpharness.translation.data import corpus, kept_pairs
from fpharness.translation.data.downloads import Locator
from fpharness.translation.data.settings import DataSettings
from fpharness.translation.data.split import Split

TSV = each("{s}\t{t}") + "A row with one column\n"
RESUME = ("train", "--resume", "--out", "run", *sets("train.max_updates=4"))


@pytest.fixture
def start(cli, tiny, monkeypatch):
    monkeypatch.setenv("FPHARNESS_CACHE", "cache")
    Path("pairs.tsv").write_text(TSV, encoding="utf-8")

    def train(out, updates, *keys):
        limits = sets(f"train.max_updates={updates}", "schedule.updates=4", *keys)
        cli("train", tiny, "--train", "pairs.tsv", "--no-eval", "--out", out, *limits)

    return train


def change_the_readers(monkeypatch):
    """Imitate a later release in which every reader swaps the source and the target."""

    def swapped(*arguments, rows=corpus._rows):
        return (row._replace(source=row.target, target=row.source) for row in rows(*arguments))

    monkeypatch.setattr(corpus, "_rows", swapped)


@pytest.mark.parametrize("keys", [(), ("data.val_src=none", "data.val_tgt=none", "data.train_tags=<de>")])
def test_a_changed_reader_does_not_affect_resume_or_replay_even_of_moved_files(cli, start, monkeypatch, keys):
    start("whole", 4, *keys)
    start("run", 2, *keys)
    change_the_readers(monkeypatch)
    cli("replay", "run")
    Path("pairs.tsv").rename("moved.tsv")
    assert "Warning" not in cli(*RESUME, "--train", "moved.tsv").err
    assert column("run", "loss") == column("whole", "loss")


def test_runs_share_one_copy_and_their_folders_hold_no_training_text(start):
    start("first", 1)
    entries = sorted(Path("cache/pairs").iterdir())
    start("second", 1, "seed=5")
    assert sorted(Path("cache/pairs").iterdir()) == entries
    assert not [path for path in Path("first").rglob("*") if path.is_file() and b"dog sleeps" in path.read_bytes()]


def test_the_copy_does_not_hide_an_edited_file_or_other_reading_settings(cli, start):
    start("run", 2)
    assert "train data has changed" in cli(*RESUME, *sets("data.columns=2,1"), status=2).err
    Path("pairs.tsv").write_text(TSV.replace("Hund", "Dackel"), encoding="utf-8")
    assert "train data has changed" in cli(*RESUME, status=2).err
    Path("pairs.tsv").write_bytes(TSV.replace("\n", "\r\n").encode("utf-16"))  # the same pairs
    cli(*RESUME)


@pytest.mark.parametrize("damaged", [False, True])
def test_a_lost_copy_is_never_replaced_by_other_pairs_and_a_replay_restores_it(cli, start, monkeypatch, damaged):
    start("run", 2)
    for file in Path("cache/pairs").glob("*/pairs.tsv.gz"):
        file.write_bytes(gzip.compress(b"a\tb\n")) if damaged else shutil.rmtree(file.parent)
    with monkeypatch.context() as later:
        change_the_readers(later)
        assert "this release reads them differently" in cli(*RESUME, status=2).err
    cli("replay", "run")
    change_the_readers(monkeypatch)
    cli(*RESUME)


def test_an_older_run_on_unmarked_utf16_resumes_with_the_option_that_the_error_names(cli, start):
    start("run", 2, "data.val_src=none", "data.val_tgt=none", "data.test_src=none", "data.test_tgt=none")
    info = json.loads(Path("run/run.json").read_text())
    del info["corpus_inputs"]
    Path("run/run.json").write_text(json.dumps(info))
    Path("pairs.tsv").write_bytes(TSV.encode("utf-16-le"))
    cli(*RESUME, *sets(re.search(r"data\.encoding=[\w-]+", cli(*RESUME, status=2).err)[0]))


def test_the_hash_of_the_inputs_and_the_layout_of_an_entry_never_change():
    Path("a.tsv").write_bytes(b"Yes\tJa\n")
    settings = DataSettings(train="a.tsv", header=False, max_chars=2000)
    assert kept_pairs.hash_inputs(settings, Locator(settings, SILENT)) == {
        "train": "22fcae3edca8cc34a5efcec5641033965e5a2df17a2d3f061175ff131818e48c"
    }
    (entry := Path("entry")).mkdir()
    (entry / "pairs.tsv.gz").write_bytes(gzip.compress(b"Yes\tJa\n"))
    (entry / "lines").write_bytes(b"\7\0\0\0")
    facts = {"files": ["a.tsv"], "starts": [0], "notes": [], "dropped": {}, "dropped_lines": {}}
    (entry / "split.json").write_text(json.dumps(facts))
    split = Split.load(entry)
    assert (list(split), split.origin(0)) == ([("Yes", "Ja")], ("a.tsv", 7))
