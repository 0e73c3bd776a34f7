import io
import random
from collections import Counter

import numpy as np
import pytest
import sentencepiece

from fpharness.errors import InputError
from fpharness.translation.data.demo import demo_corpus
from fpharness.translation.data.store import TokenStore
from fpharness.translation.data.tokenizers.learnt import Tokenizer, train_tokenizer
from fpharness.translation.data.tokenizers.subword_dropout import SubwordDropout

LINES = [line for pair in demo_corpus()["train"][:200] for line in pair]
ODD = ["Zażółć 猫 the▁cat", "aaaaaaa sssss", "", "theth€ethe dogdog"]


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(LINES, 600)


def resplit(tokenizer, probability, lines, longest=1000):
    dropout, rng = SubwordDropout(tokenizer, probability, [], longest), random.Random(0)
    return [dropout.resplit(ids, 1, rng) for ids in tokenizer.encode(lines)]


def test_without_dropout_the_split_matches_sentencepiece(tokenizer):
    assert resplit(tokenizer, 0, LINES + ODD) == tokenizer.encode(LINES + ODD)


def test_dropout_keeps_the_text_and_adds_pieces_up_to_the_limit(tokenizer):
    splits = [resplit(tokenizer, probability, LINES + ODD) for probability in (0, 0.1, 0.5)]
    assert [*map(tokenizer.decode, splits[2])] == LINES + ODD
    sizes = [sum(map(len, split)) for split in splits]
    assert sizes[0] < sizes[1] < sizes[2]
    assert resplit(tokenizer, 0.9, LINES, longest=5) == tokenizer.encode(LINES)


def test_the_splits_have_the_probabilities_of_the_papers_algorithm():
    tokenizer = train_tokenizer(["a"] * 9, 300)  # its only merge joins the space mark and "a"
    counts = Counter(len(ids) for ids in resplit(tokenizer, 0.3, ["a a"] * 4000))
    assert [counts[4 + dropped] / 4000 for dropped in range(3)] == pytest.approx([0.49, 0.42, 0.09], abs=0.025)


def test_a_batch_depends_on_the_seed_and_the_position_and_keeps_its_tags_whole(tokenizer):
    sentences = tokenizer.encode_pairs([(f"the cat {LINES[0]}", LINES[1]), (LINES[2], LINES[3])])
    store = TokenStore(np.concatenate(sentences), np.array([*map(len, sentences)]), 0)

    def sources(seed, position):
        batch = SubwordDropout(tokenizer, 0.8, ["the cat"], 1000).store_of(store, np.array([1, 0]), seed, position)
        return batch.padded(np.arange(2), 0).tolist()

    assert sources(1, 2) != sources(1, 1) == sources(1, 1) != sources(2, 1)
    tag = tokenizer.encode(["the cat"])[0][:-1]
    assert sources(1, 1)[1][: len(tag)] == tag and tokenizer.decode(sources(1, 1)[0]) == LINES[2]


def test_a_unigram_model_is_refused():
    options = {"vocab_size": 100, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=(model := io.BytesIO()), **options
    )
    with pytest.raises(InputError, match="BPE"):
        SubwordDropout(Tokenizer(model.getvalue()), 0.1, [], 100)
