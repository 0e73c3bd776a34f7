"""Train and use the sentencepiece tokenizer that both languages share."""

import hashlib
import io
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import sentencepiece

from fpharness.errors import InputError
from fpharness.observer import Observer
from fpharness.translation.data.cache import cached
from fpharness.translation.data.corpus import Corpus
from fpharness.translation.data.settings import TokenizerSettings
from fpharness.translation.data.text import clean
from fpharness.translation.data.tokenizers.base import BaseTokenizer, Vocabulary

# sentencepiece uses U+2581 for a space, so we escape a real U+2581 as U+001F, which cleaned text never holds.
SPACE_MARK, STAND_IN = "\u2581", "\x1f"
_SAMPLE_CHARS = 1000
_SPECIAL_IDS = 4  # pad, unknown, start and end have the ids 0 to 3


class Tokenizer(BaseTokenizer):
    """Wraps a sentencepiece model, and renumbers its ids if its special tokens are not at 0 to 3."""

    def __init__(self, model: bytes, lowercase: bool = False, name: str = "the tokenizer") -> None:
        self.model, self.lowercase = model, lowercase
        try:
            self._pieces = pieces = sentencepiece.SentencePieceProcessor(model_proto=model or b"\0")
        except RuntimeError:
            raise InputError(f"{name} is not a sentencepiece model.") from None
        special = [pieces.pad_id(), pieces.unk_id(), pieces.bos_id(), pieces.eos_id()]
        # The model file's id for each of our ids, or -1 for a special token that the file lacks.
        self.file_ids = special + [i for i in range(len(pieces)) if i not in special]
        self._our_ids = {file_id: our_id for our_id, file_id in enumerate(self.file_ids)}
        self._same_ids = special == list(range(_SPECIAL_IDS))
        self.vocabulary = Vocabulary(len(self.file_ids))

    @classmethod
    def load(cls, path: Path, lowercase: bool) -> "Tokenizer":
        try:
            return cls(path.read_bytes(), lowercase, str(path))
        except OSError as error:
            raise InputError(f"Cannot read the tokenizer {path}: {error.strerror}.") from None

    def __len__(self) -> int:
        return len(self.file_ids)

    @property
    def identity(self) -> bytes:
        return f"{self.lowercase} ".encode() + self.model

    def encode(self, lines: Iterable[str]) -> list[list[int]]:
        encoded = self._pieces.encode([_prepare(line, self.lowercase) for line in lines])
        start, end = self.vocabulary.start, self.vocabulary.end
        return [[start, *(ids if self._same_ids else map(self._our_ids.__getitem__, ids)), end] for ids in encoded]

    def decode(self, ids: Sequence[int]) -> str:
        printable = (i for i in ids if _SPECIAL_IDS <= i < len(self) or i == self.vocabulary.unknown)
        text = self._pieces.decode([self.file_ids[i] for i in printable])
        return clean(text.replace(STAND_IN, SPACE_MARK))  # byte pieces can spell a line break

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return self._pieces.id_to_piece([self.file_ids[i] for i in ids])

    def merged_pieces(self) -> dict[int, float] | None:
        """Return the BPE merge rank of each ordinary piece, or None if this is not a BPE model."""
        model, ranks = self._pieces, {}
        for our_id, file_id in enumerate(self.file_ids[_SPECIAL_IDS:], _SPECIAL_IDS):
            if not (model.is_byte(file_id) or model.is_control(file_id) or model.is_unused(file_id)):
                ranks[our_id] = -model.get_score(file_id)
        return ranks if all(rank.is_integer() for rank in ranks.values()) else None


def _prepare(line: str, lowercase: bool) -> str:
    return (line.lower() if lowercase else line).replace(SPACE_MARK, STAND_IN)


def train_tokenizer(lines: Iterable[str], vocab_size: int, lowercase: bool = False) -> Tokenizer:
    model, wanted = io.BytesIO(), Vocabulary(min(max(vocab_size, _SPECIAL_IDS), 2**24))
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(_prepare(line[:_SAMPLE_CHARS], lowercase) for line in lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=wanted.size,
            hard_vocab_limit=False,
            character_coverage=0.9999,
            byte_fallback=True,  # together with the identity normalization, this means that no character is lost
            normalization_rule_name="identity",
            max_sentence_length=8 * _SAMPLE_CHARS,
            pad_id=wanted.pad,
            unk_id=wanted.unknown,
            bos_id=wanted.start,
            eos_id=wanted.end,
            num_threads=1,  # the number of threads changes the trained model
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise InputError(
                f"tokenizer.vocab_size is {vocab_size}, and this corpus needs at least {needed[1]} for its alphabet "
                f"and the 256 bytes. Add --set tokenizer.vocab_size={needed[1]}, or more."
            ) from None
        raise InputError(f"sentencepiece cannot learn from this corpus: {error}") from None
    return Tokenizer(model.getvalue(), lowercase)


def tokenizer_for(corpus: Corpus, settings: TokenizerSettings, observer: Observer) -> Tokenizer:
    """Return the user's own tokenizer model, or one trained on an even sample of the training pairs."""
    if settings.model:
        return Tokenizer.load(Path(settings.model), settings.lowercase)
    identity = repr((corpus.train.sha256, int(corpus.held_out.sum()), settings, sentencepiece.__version__))

    def learn(draft: Path) -> None:
        observer.progress("Learning the vocabulary", 0, None)
        sample = islice(corpus.training_pairs(), 0, None, -(-len(corpus.train) // settings.sample_pairs))
        lines = (line for pair in sample for line in pair)
        draft.write_bytes(train_tokenizer(lines, settings.vocab_size, settings.lowercase).model)
        observer.progress("Learning the vocabulary", 1, 1)

    path = cached("tokenizers", f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.model", learn, observer)
    tokenizer = Tokenizer.load(path, settings.lowercase)
    if len(tokenizer) < settings.vocab_size:
        observer.note(
            f"The vocabulary shrinks from {settings.vocab_size:,} to {len(tokenizer):,} pieces to fit the corpus."
        )
    return tokenizer
