import numpy as np
import pytest

from fpharness.observer import SILENT
from fpharness.translation.data import store as stores
from fpharness.translation.data.batches import BatchPlan
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.data.settings import DataSettings
from fpharness.translation.data.tokenizers.learnt import train_tokenizer


@pytest.fixture(scope="module")
def store():
    rng = np.random.default_rng(0)
    lengths = (rng.integers(5, 25, (5000, 1)) + rng.integers(0, 4, (5000, 2))).astype(np.int32)
    return stores.TokenStore(np.ones(lengths.sum(), np.uint16), lengths, 0)


def epoch(plan, number):
    return [plan.at(number * len(plan) + index) for index in range(len(plan))]


@pytest.mark.parametrize(("sentences", "tokens"), [(32, None), (None, 900), (None, 1)])
def test_each_epoch_holds_every_pair_once_within_the_limit_and_with_little_padding(store, sentences, tokens):
    plan = BatchPlan(store, np.arange(5000), 1, sentences, tokens)
    for batches in (epoch(plan, 0), epoch(plan, 1)):
        assert sorted(np.concatenate(batches)) == list(range(5000))
        assert all(
            len(b) <= sentences if sentences else len(b) == 1 or store.lengths[b].sum() <= tokens for b in batches
        )
        padded = [len(batch) * store.lengths[batch].max(0).sum() for batch in batches]
        assert store.lengths.sum() / sum(padded) > 0.97
        assert len(plan.largest()) * store.lengths[plan.largest()].max(0).sum() == max(padded)


def test_the_order_depends_on_seed_and_position_alone(store):
    first, again, other = (BatchPlan(store, np.arange(5000), seed, 32, None) for seed in (1, 1, 2))
    batches = [{frozenset(batch) for batch in epoch(first, number)} for number in (0, 1)]
    assert len(batches[0] & batches[1]) < len(first) / 10
    assert first.at(200).tolist() == again.at(200).tolist() != other.at(200).tolist()


def test_the_store_is_written_once_is_mapped_and_is_rebuilt_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("FPHARNESS_CACHE", str(tmp_path))
    split = load_corpus(DataSettings(synthetic=True), SILENT).val
    tokenizer = train_tokenizer((line for pair in split for line in pair), 400)
    stores.open_store(split, tokenizer, SILENT)
    (ids,) = tmp_path.glob("tokens/*/ids")
    written = ids.stat().st_mtime_ns
    assert isinstance(stores.open_store(split, tokenizer, SILENT)._ids, np.memmap)
    assert ids.stat().st_mtime_ns == written
    ids.write_bytes(b"cut")
    store = stores.open_store(split, tokenizer, SILENT)
    for side, lines in enumerate(zip(*split, strict=True)):
        assert [tokenizer.decode(row) for row in store.padded(np.arange(len(split)), side).tolist()] == list(lines)
