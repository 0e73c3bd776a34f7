"""The facts about a tokenizer that batching and search need."""

from dataclasses import dataclass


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
