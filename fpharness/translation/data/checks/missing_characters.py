"""Count the characters that a pretrained tokenizer lacks, and add the training set's missing characters to it."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain

from fpharness.errors import InputError, abridge
from fpharness.json_record import JsonRecord
from fpharness.observer import Observer
from fpharness.translation.data.split import Split
from fpharness.translation.data.tokenizers.base import BaseTokenizer, name_characters
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.data.tokenizers.vocabulary_files import first_new_id, with_characters


class MissingCharacters(JsonRecord):
    counts: dict[str, int]  # the most frequent first
    share: float  # the missing characters' share of all the characters in the split
    pairs: int  # the number of pairs with a missing character

    def describe(self) -> str:
        share = f"{self.share:.2%}" if self.share >= 1e-4 else "under 0.01%"
        return f"{abridge(name_characters(self.counts), 40)} ({share} of the text, in {self.pairs:,} of its pairs)"


def _missing_in_pairs(tokenizer: BaseTokenizer, pairs: list[tuple[str, str]]) -> list[list[str]]:
    sources = tokenizer.missing_characters(tokenizer.prefixed(source for source, _ in pairs))
    targets = tokenizer.missing_characters((target for _, target in pairs), target=True)
    return [source + target for source, target in zip(sources, targets, strict=True)]


def count_missing(tokenizer: BaseTokenizer, split: Split, observer: Observer) -> MissingCharacters:
    counts = Counter[str]()
    characters = affected = 0
    for chunk in split.chunks("Looking for characters that the tokenizer lacks", observer):
        missing = _missing_in_pairs(tokenizer, chunk)
        counts.update(chain.from_iterable(missing))
        characters += sum(len(source) + len(target) for source, target in chunk)
        affected += sum(map(bool, missing))
    return MissingCharacters(counts=dict(counts.most_common()), share=counts.total() / characters, pairs=affected)


def with_missing_characters(tokenizer: PretrainedTokenizer, train: Split, observer: Observer) -> PretrainedTokenizer:
    """Return a tokenizer that covers the training set. New ids follow code-point order, so they are reproducible."""
    missing = count_missing(tokenizer, train, observer)
    if not missing.counts:
        return tokenizer
    extended = with_characters(tokenizer, sorted(missing.counts))
    if extended is None or not _is_extension(extended, tokenizer, missing.counts):
        raise InputError(
            f"The tokenizer of {tokenizer.name} lacks these characters of the training set, and cannot take new ones: "
            f"{missing.describe()}. Replace them in the corpus, or choose a model that knows them."
        )
    observer.note(
        f"The tokenizer lacks these characters of the training set, which are added to it and to the embeddings: "
        f"{missing.describe()}."
    )
    return extended


def _is_extension(extended: PretrainedTokenizer, original: PretrainedTokenizer, characters: Iterable[str]) -> bool:
    """Return True if the new tokenizer knows the characters, and every old token still maps to its own embedding."""
    first, count = first_new_id(original), len(extended) - len(original)
    moved = {token: i if i < first else i + count for token, i in original.backend.get_vocab().items()}
    unread = _missing_in_pairs(extended, [(character, character) for character in characters])
    return moved.items() <= extended.backend.get_vocab().items() and not any(unread)
