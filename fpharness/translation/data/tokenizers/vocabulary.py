"""What batches and the search need to know of a tokenizer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    """Its size and its special ids. The defaults are GNMT's.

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
