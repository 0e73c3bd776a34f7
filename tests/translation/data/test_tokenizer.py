import io
import re
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st
from runs import sets

from fpharness.translation.data.demo import demo_corpus
from fpharness.translation.data.text import clean
from fpharness.translation.data.tokenizers.learnt import Tokenizer, train_tokenizer

LINES = [line for pair in demo_corpus()["val"] for line in pair]


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(LINES, 500)


@given(st.text().map(clean))
@example("½ ﬁ Ω 😀 ▁x▁ <s> <0x0A> ⁇")
def test_no_character_is_lost(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode([text])[0]) == text


def test_bytes_never_decode_to_a_line_break(tokenizer):
    assert tokenizer.decode([4 + ord(char) for char in "a\n\rb"] + [10**6]) == "a b"


def test_training_twice_gives_the_same_model(tokenizer):
    assert train_tokenizer(LINES, 500).model == tokenizer.model


def test_a_vocabulary_too_large_shrinks_and_one_too_small_gets_the_minimum(cli, tiny):
    def train(size, status=0):
        return cli(
            "train", tiny, "--no-eval", *sets(f"tokenizer.vocab_size={size}", "train.max_updates=1"), status=status
        ).err

    assert "shrinks from 50,000" in train(50_000)
    minimum = int(re.search(r"at least (\d+)", train(2, status=2))[1])
    assert f"at least {minimum}" in train(minimum - 1, status=2)
    assert "shrinks" not in train(minimum)


def test_a_users_own_model_works_with_its_own_special_ids(cli, tiny):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, vocab_size=120, minloglevel=2
    )
    tokenizer = Tokenizer(model.getvalue())
    (ids,) = tokenizer.encode(LINES[:1])
    assert (ids[0], ids[-1], min(ids[1:-1]) > 3, tokenizer.decode(ids)) == (2, 3, True, LINES[0])
    Path("own.model").write_bytes(model.getvalue())
    cli("train", tiny, "--out", "run", *sets("tokenizer.model=own.model"))
    assert Path("run/tokenizer.model").read_bytes() == model.getvalue()
    assert "not a sentencepiece model" in cli("train", tiny, *sets(f"tokenizer.model={tiny}"), status=2).err
