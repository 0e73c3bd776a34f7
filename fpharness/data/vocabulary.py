"""What batches and the search need to know of a tokenizer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    """Its size and its special ids. The defaults are GNMT's."""

    size: int
    pad: int = 0
    unknown: int = 1
    start: int = 2
    end: int = 3
