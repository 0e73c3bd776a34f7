"""What training and translation need of a tokenizer, whether it is ours or a pretrained model's."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from fpharness.data.vocabulary import Vocabulary


class BaseTokenizer(ABC):
    """Turns clean text into ids and back."""

    vocabulary: Vocabulary
    source_prefix = ""
    source_marks = (1, 1)  # how many special ids come before a source's pieces, and how many after
    longest: int | None = None  # the ids of one side, special ones included, for which the model has positions

    @property
    @abstractmethod
    def identity(self) -> bytes:
        """Tokenizers that have the same one give the same ids for the same text. The source prefix is no part of it."""

    @abstractmethod
    def encode(self, lines: Iterable[str]) -> list[list[int]]:
        """Each line's ids as a target, between start and end."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The vocabulary's entry for each id of a target."""

    def encode_sources(self, lines: Iterable[str]) -> list[list[int]]:
        return self.encode(self.prefixed(lines))

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[list[int]]:
        """The first pair's source, its target, the second pair's source, and so on."""
        sides = self.encode_sources(source for source, _ in pairs), self.encode(target for _, target in pairs)
        return [ids for both in zip(*sides, strict=True) for ids in both]

    def prefixed(self, lines: Iterable[str]) -> Iterable[str]:
        return (f"{self.source_prefix} {line}".rstrip() for line in lines) if self.source_prefix else lines

    def shortened_source(self, ids: list[int], most: int) -> list[int]:
        """With no more than ``most`` pieces between its special ids."""
        before, after = self.source_marks
        return ids if len(ids) <= before + most + after else ids[: before + most] + ids[len(ids) - after :]

    def shortened_target(self, ids: list[int], most: int) -> list[int]:
        return ids if len(ids) <= most + 2 else [*ids[: most + 1], ids[-1]]
