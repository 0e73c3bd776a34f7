"""A translation with its scores, and the translations of a line from those of its sentences."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from heapq import nlargest
from itertools import product

from fpharness.translation.search.sentences import join_sentences


@dataclass(frozen=True)
class Translation:
    text: str
    log_probability: float  # the natural logarithm, summed over the pieces and the end
    score: float  # after the length and coverage penalties, by which a beam is ranked
    pieces: tuple[str, ...]
    finished: bool  # if not, the length limit cut it off, and the two figures lack the end


def _joined(first: Translation, second: Translation) -> Translation:
    return Translation(
        join_sentences([first.text, second.text]),
        first.log_probability + second.log_probability,
        first.score + second.score,
        first.pieces + second.pieces,
        first.finished and second.finished,
    )


def best_of_line(sentences: Sequence[list[Translation]], count: int) -> list[Translation]:
    """The best ways to take one translation of each sentence."""

    def extend(so_far: list[Translation], following: list[Translation]) -> list[Translation]:
        pairs = nlargest(count, product(so_far, following), key=lambda pair: pair[0].score + pair[1].score)
        return [_joined(*pair) for pair in pairs]

    return reduce(extend, sentences) if sentences else []


def samples_of_line(sentences: Sequence[list[Translation]]) -> list[Translation]:
    """The first sample of each sentence, then the second of each, and so on."""
    return [reduce(_joined, drawn) for drawn in zip(*sentences, strict=True)]
