"""The interface that training and translation use, for our own tokenizer and for a pretrained model's."""

import copy
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from fpharness.translation.data.text import clean


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary's size and special ids. The default ids are GNMT's.

    A target is ``start``, its pieces and ``end``. A pretrained model may use ``pad`` or ``end`` as its ``start``.
    """

    size: int
    pad: int = 0
    unknown: int = 1
    start: int = 2
    end: int = 3

    @property
    def never_generated(self) -> list[int]:
        return sorted({self.pad, self.start} - {self.end})


def name_characters(characters: Iterable[str]) -> list[str]:
    """Spell characters for a message. An invisible one, such as a combining accent, is shown by its code point."""
    return [f"U+{ord(each[0]):04X}" if unicodedata.category(each[0])[0] in "CMZ" else each for each in characters]


class BaseTokenizer(ABC):
    """Turns clean text into ids and back."""

    vocabulary: Vocabulary
    source_prefix = ""
    language_tags: Sequence[str] = ()  # the tags by which a pretrained model chooses its target language
    source_marks = (1, 1)  # the number of special ids before and after a source's pieces
    longest: int | None = None  # the model's limit on the length of a sentence, special ids included

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def identity(self) -> bytes:
        """A cache key. Tokenizers with the same key give the same ids for any text, apart from a source prefix."""

    @abstractmethod
    def encode(self, lines: Iterable[str]) -> list[list[int]]:
        """Encode each line as a target: the start id, its pieces, and the end id."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return the vocabulary's string for each id of a target."""

    def missing_characters(self, lines: Iterable[str], target: bool = False) -> list[list[str]]:
        """Return the characters of each line that become the unknown token. With byte fallback there are none."""
        return [[] for _ in lines]

    def encode_sources(self, lines: Iterable[str]) -> list[list[int]]:
        return self.encode(self.prefixed(lines))

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[list[int]]:
        """Return the ids of the first source, the first target, the second source, and so on, cut to ``longest``."""
        sources = self.encode_sources(source for source, _ in pairs)
        targets = self.encode(target for _, target in pairs)
        if self.longest is not None:
            sources = [self.shortened_source(ids, self.longest - sum(self.source_marks)) for ids in sources]
            targets = [self.shortened_target(ids, self.longest - 2) for ids in targets]
        return [ids for both in zip(sources, targets, strict=True) for ids in both]

    def with_prefix(self, prefix: str | None) -> Self:
        """Return a copy that puts ``prefix`` and one space before each source."""
        other = copy.copy(self)
        other.source_prefix = clean(prefix or "")
        return other

    def prefixed(self, lines: Iterable[str]) -> Iterable[str]:
        return (f"{self.source_prefix} {line}".rstrip() for line in lines) if self.source_prefix else lines

    def shortened_source(self, ids: list[int], most: int) -> list[int]:
        """Cut a source to ``most`` pieces, and keep its special ids."""
        before, after = self.source_marks
        return ids if len(ids) <= before + most + after else ids[: before + most] + ids[len(ids) - after :]

    def shortened_target(self, ids: list[int], most: int) -> list[int]:
        return ids if len(ids) <= most + 2 else [*ids[: most + 1], ids[-1]]
