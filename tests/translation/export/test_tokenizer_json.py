"""The exported ``AutoTokenizer`` encodes and decodes raw text exactly as our tokenizer does."""

import io

import pytest
import sentencepiece
from transformers import AutoTokenizer

from fpharness.errors import InputError
from fpharness.translation.data.demo import demo_corpus
from fpharness.translation.data.text import clean
from fpharness.translation.data.tokenizers.learnt import Tokenizer, train_tokenizer
from fpharness.translation.export.writers.portable import PortableModel
from fpharness.translation.export.writers.tokenizer_json import convert_tokenizer
from fpharness.translation.models.build import build_model
from fpharness.translation.models.settings import ModelSettings

LINES = [line for pair in demo_corpus()["train"][:300] for line in pair]
AWKWARD = [
    "",
    " \t The\u00a0dog \x1f\u2003 sees\0a\ufeffcat .\r",
    "Ma\u0308dchen, ﬁsh ①",
    "ΟΔΟΣ ΣΑΣ. Σ İSTANBUL STRAẞE",
    "<s> a </s> <pad> <unk> <0x41>",
    "a\u2581b \u2581",
    "犬が猫を見る 🐕",
    "the<tag>dog <tag> sees",
]


def users_own(**options):
    """Train a tokenizer with sentencepiece's defaults: other special ids, no padding token, NFKC, no byte fallback."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        vocab_size=150,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return Tokenizer(model.getvalue())


TOKENIZERS = {
    "ours": lambda: train_tokenizer(LINES, 500),
    "lowercase": lambda: train_tokenizer(LINES, 500, lowercase=True),
    "unigram": lambda: users_own(user_defined_symbols=["<tag>"]),
    "bpe": lambda: users_own(model_type="bpe", user_defined_symbols=["<tag>"], add_dummy_prefix=False),
    "char": lambda: users_own(model_type="char", bos_id=-1),
}


def portable(tokenizer):
    settings = ModelSettings(arch="transformer", hidden_size=4, layers=1)
    return PortableModel.of(build_model(settings, len(tokenizer)), settings, tokenizer)


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_it_encodes_and_decodes_as_we_do(kind, tmp_path):
    ours = TOKENIZERS[kind]()
    model = portable(ours)
    convert_tokenizer(model).save_pretrained(tmp_path)
    theirs, ids = AutoTokenizer.from_pretrained(tmp_path), model.vocabulary
    renumbered = dict(enumerate(ours.file_ids)) | {0: ids.pad, 2: ids.start, 3: ids.end}
    for line in LINES[:100] + AWKWARD:
        [expected] = ours.encode([clean(line)])
        found = theirs(line).input_ids
        assert found == [renumbered[i] for i in expected], line
        assert theirs.decode(found, skip_special_tokens=True) == ours.decode(expected), line


def test_a_tokenizer_of_whole_words_is_told_which_format_can_hold_it():
    with pytest.raises(InputError, match="--format ctranslate2"):
        convert_tokenizer(portable(users_own(model_type="word")))
