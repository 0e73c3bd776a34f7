from pathlib import Path

import numpy as np
import pytest
from corpora import each

from fpharness.observer import Observer
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.data.settings import DataSettings, TokenizerSettings
from fpharness.translation.data.store import open_store
from fpharness.translation.data.tokenizers.learnt import tokenizer_for

DAMAGE = {
    "zeroed": lambda path: path.write_bytes(path.read_bytes()[:-8] + bytes(8)),
    "swapped": lambda path: path.write_bytes((data := path.read_bytes())[4:] + data[:4]),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["tokens/*/ids", "tokens/*/lengths", "tokenizers/*.model"])
def test_a_damaged_file_in_the_cache_is_noticed_and_built_again(monkeypatch, file, damage):
    def prepare():
        observer = Observer()
        observer.note = (notes := []).append
        tokenizer = tokenizer_for(corpus, TokenizerSettings(vocab_size=310), observer)
        store = open_store(corpus.train, tokenizer, observer)
        return (tokenizer.model, [store.padded(np.arange(30), side).tolist() for side in (0, 1)]), len(notes)

    monkeypatch.setenv("FPHARNESS_CACHE", "cache")
    Path("t.tsv").write_text(each("{s}\t{t}"), encoding="utf-8")
    corpus = load_corpus(DataSettings(train="t.tsv"), Observer())
    first, _ = prepare()
    DAMAGE[damage](next(Path("cache").glob(file)))
    assert [prepare(), prepare()] == [(first, 1), (first, 0)]
