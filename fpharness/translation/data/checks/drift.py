"""Finding where two sides part. A sentence and its translation are long or short together, and questions together.

Each clue is an array [pair, side]. A stretch has drifted if the targets of other lines fit it far better than its own.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_FEWEST, _LENGTH_WINDOW, _QUESTION_WINDOW = 20, 50, 500  # pairs
_MOST_SHIFT = 20  # lines
_SPREAD = 0.15  # between the quartiles of log lengths; with less, as in a sorted corpus, a correlation is noise
_ALIGNED, _UNRELATED, _MARGIN = 0.6, 0.3, 0.35  # correlations; that of 50 unrelated pairs is 0 ± 0.14
_UNRELATED_WINDOWS = 4  # in a row
_SENTENCE = np.log(20)  # the lengths of shorter texts, as in a glossary, agree too loosely
_MISMATCHES = 8  # questions that are answered by a statement
_BLOCK = 2**14  # pairs

# From a window's sources, its targets [shift, pair] and the row of those in place: the row that fits, or None.
Judge = Callable[[np.ndarray, np.ndarray, int], int | None]


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(-1, keepdims=True)) / (values.std(-1, keepdims=True) + 1e-9)


def _spread(values: np.ndarray) -> float:
    ordered = np.sort(values)
    return ordered[len(values) * 3 // 4] - ordered[len(values) // 4]


def _by_length(source: np.ndarray, targets: np.ndarray, own: int) -> int | None:
    if min(_spread(source), _spread(targets[own])) < _SPREAD:
        return own
    fits = _standard(targets) @ _standard(source) / len(source)
    needed = _ALIGNED + 0.15 * (len(source) < _LENGTH_WINDOW)
    if fits[own] < _ALIGNED and fits.max() >= max(needed, fits[own] + _MARGIN):
        return int(fits.argmax())
    return None if fits[own] < _UNRELATED and max(source.mean(), targets[own].mean()) > _SENTENCE else own


def _by_questions(source: np.ndarray, targets: np.ndarray, own: int) -> int:
    misses = (targets != source).sum(1)
    return int(misses.argmin()) if misses[own] >= max(_MISMATCHES, 4 * misses.min()) else own


def _logs(clue: np.ndarray, start: int, end: int, side: int) -> np.ndarray:
    return np.log1p(clue[np.arange(start, end).clip(0, len(clue) - 1), side], dtype=np.float64)


def _onset(clue: np.ndarray, start: int, end: int, shift: int) -> int:
    """The pair between ``start`` and ``end`` from which the shifted targets fit better than those in place."""
    source, here, there = (_logs(clue, start + by, end + by, side) for side, by in ((0, 0), (1, 0), (1, shift)))
    source += here.mean() - source.mean()
    return start + int(np.cumsum([0, *((source - here) ** 2 - (source - there) ** 2)])[:-1].argmin())


def _correlations(clue: np.ndarray, starts: np.ndarray, size: int) -> Iterator[float]:
    """That of the two sides in each window. Most windows need no other judge, and this is far quicker."""
    for some in np.array_split(starts, 1 + len(starts) * size // _BLOCK):
        windows = some[:, None] + np.arange(size)
        source, target = (_standard(np.log1p(clue[windows, side], dtype=np.float64)) for side in (0, 1))
        yield from (source * target).mean(-1)


def _mark(found: np.ndarray, clue: np.ndarray, window: int, judge: Judge, enough: float = np.inf) -> None:
    """A window whose sides correlate by ``enough`` is in place."""
    size, unrelated = min(window, max(_FEWEST, len(clue) // 2)), 0
    reach = min(_MOST_SHIFT, size // 4)
    starts = [*range(0, len(clue) - size, size), len(clue) - size]
    for start, correlation in zip(starts, _correlations(clue, np.array(starts), size), strict=True):
        if correlation >= enough:
            unrelated = 0
            continue
        before, end = max(0, start - size), start + size
        targets = sliding_window_view(_logs(clue, start - reach, end + reach, 1), size)
        best, goes_on = judge(_logs(clue, start, end, 0), targets, reach), found[before:start].any()
        unrelated = unrelated + 1 if best is None else 0
        if best is None and (goes_on or unrelated >= _UNRELATED_WINDOWS):
            found[max(0, end - unrelated * size) : end] = True
        elif best is not None and best != reach:
            found[start if goes_on else _onset(clue, before, end, best - reach) : end] = True


def misaligned(lengths: np.ndarray, questions: np.ndarray) -> np.ndarray:
    """For each pair, whether it lies in a stretch whose sides do not belong together."""
    found = np.zeros(len(lengths), bool)
    if len(lengths) >= _FEWEST:
        _mark(found, lengths, _LENGTH_WINDOW, _by_length, _ALIGNED)
        _mark(found, questions, _QUESTION_WINDOW, _by_questions)
    return found
