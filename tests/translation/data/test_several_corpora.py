from pathlib import Path

import numpy as np
import pytest
from corpora import SENTENCES, each
from runs import sets

from fpharness.errors import InputError
from fpharness.observer import SILENT
from fpharness.translation.data.batches import WeightedPlan
from fpharness.translation.data.checks.report import report_of
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.data.demo import demo_corpus
from fpharness.translation.data.settings import DataSettings
from fpharness.translation.data.store import TokenStore
from fpharness.translation.recipe.files import load_recipe


def epochs(weights, count, **batching):
    lengths = np.random.default_rng(0).integers(3, 7, (len(weights), 2))
    store = TokenStore(np.zeros(lengths.sum()), lengths, 0)
    plan = WeightedPlan(store, np.arange(len(weights)), weights, 1, **batching)
    return lengths, [[plan.at(epoch * len(plan) + step) for step in range(len(plan))] for epoch in range(count)]


def test_an_integer_weight_repeats_each_pair_exactly_that_often():
    weights = np.repeat([3.0, 1.0], [100, 300])
    for batches in epochs(weights, 2, sentences=16, tokens=None)[1]:
        assert np.bincount(np.concatenate(batches)).tolist() == weights.tolist()


def test_a_light_corpus_has_its_share_of_each_epoch_and_in_time_shows_every_pair():
    lengths, found = epochs(np.repeat([1.0, 0.25], [200, 800]), 60, sentences=None, tokens=100)
    counts = np.array([np.bincount(np.concatenate(batches), minlength=1000) for batches in found])
    assert (counts.sum(1) == 400).all() and abs(counts[:, 200:].sum(1) - 200).max() < 12
    assert counts[:, 200:].max() == 1 and counts.sum(0).min() > 0
    assert max(lengths[batch].sum() for batches in found for batch in batches) <= 100


def test_tags_go_before_the_sources_and_hide_nothing_from_the_checks():
    pairs = list(dict(demo_corpus()["train"][:100]).items())
    Path("a.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in pairs))
    Path("b.tsv").write_text("Same words\tSame words\n" + "".join(f"{s}\tAuf {t}\n" for s, t in pairs))
    files = {"train": ["a.tsv", "b.tsv"], "test": "a.tsv", "drop_copies": True}
    plain = load_corpus(DataSettings(**files), SILENT)
    corpus = load_corpus(DataSettings(**files, train_tags=["", " <fr>\t"], test_tags="<de>"), SILENT)
    assert list(corpus.train) == [*pairs, *((f"<fr> {s}", f"Auf {t}") for s, t in pairs)]
    assert list(corpus.val) == [pair for pair, held in zip(corpus.train, plain.held_out, strict=True) if held]
    assert next(iter(corpus.test))[0] == f"<de> {pairs[0][0]}" and corpus.overlap == plain.overlap > 0
    assert not report_of(corpus).train.findings
    assert not set(corpus.hashes().values()) & set(plain.hashes().values())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train_weights", [1, 2], "one entry for each train corpus"),
        ("val_tags", ["a", "b"], "one entry for each val corpus"),
        ("train_weights", "much", "cannot be 'much'"),
        ("train_weights", [0], "greater than 0"),
        ("train_weights", [1e9], "1000"),
    ],
)
def test_lists_that_do_not_fit_the_corpora_are_refused(key, value, message):
    with pytest.raises(InputError, match=message):
        load_recipe("multi30k", {f"data.{key}": value})


@pytest.mark.parametrize("command", [("check",), ("train", "--no-eval", "--set=train.max_updates=1")])
def test_weights_and_tags_may_be_given_between_commas_and_are_shown(cli, command):
    Path("a.tsv").write_text(each("{s}\t{t}"))
    Path("b.tsv").write_text(each("{s}\t{t}", SENTENCES[:9]))
    keys = sets("data.train_weights=2, 0.5", "data.train_tags=,<bt>", "data.val_tags=<x>", "model.hidden_size=8")
    outcome = cli(*command, "--train", "a.tsv", "--train", "b.tsv", "--val", "b.tsv", *keys)
    said = " ".join((outcome.out + outcome.err).split())
    for facts in ("30 train pairs, weight 2, no tag", "9 train pairs, weight 0.5, tag <bt>", "9 val pairs, tag <x>"):
        assert facts in said


def test_a_single_weight_needs_no_list():
    assert load_recipe("multi30k", {"data.train_weights": 0.5}).data.train_weights == (0.5,)
