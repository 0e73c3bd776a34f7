"""A translation with its scores, and how the translations of several sentences are joined into one line."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from heapq import nlargest
from itertools import product

from fpharness.translation.search.sentences import join_sentences


@dataclass(frozen=True)
class Translation:
    text: str
    log_probability: float  # the natural logarithm, summed over the pieces and the end token
    score: float  # the log-probability after the length and coverage penalties. Beam search ranks by this
    pieces: tuple[str, ...]
    finished: bool  # if False, the length limit cut it off, and neither score includes the end token


def _joined(first: Translation, second: Translation) -> Translation:
    return Translation(
        join_sentences([first.text, second.text]),
        first.log_probability + second.log_probability,
        first.score + second.score,
        first.pieces + second.pieces,
        first.finished and second.finished,
    )


def best_of_line(sentences: Sequence[list[Translation]], count: int) -> list[Translation]:
    """Return the ``count`` combinations of one translation for each sentence that have the highest total score."""

    def extend(so_far: list[Translation], following: list[Translation]) -> list[Translation]:
        pairs = nlargest(count, product(so_far, following), key=lambda pair: pair[0].score + pair[1].score)
        return [_joined(*pair) for pair in pairs]

    return reduce(extend, sentences) if sentences else []


def samples_of_line(sentences: Sequence[list[Translation]]) -> list[Translation]:
    """Join the first samples of all sentences into one translation, their second samples into another, and so on."""
    return [reduce(_joined, drawn) for drawn in zip(*sentences, strict=True)]
