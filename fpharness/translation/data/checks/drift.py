"""Find stretches of a corpus where the sources and targets have drifted out of alignment.

A sentence and its translation have similar lengths, and if one is a question, so is the other. So we use two features,
the length and the final question mark, each stored as an array [pair, side]. A window of pairs has drifted if its
sources match the targets a few lines away far better than their own. Single wrong pairs are not detected.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_MIN_PAIRS, _LENGTH_WINDOW, _QUESTION_WINDOW = 20, 50, 500  # pairs
_MAX_SHIFT = 20  # lines
# If the interquartile range of the log lengths is below this, as in a sorted corpus, their correlations are noise.
_MIN_SPREAD = 0.15
# These are thresholds on the correlation of lengths. For 50 random pairs, the correlation is 0 ± 0.14.
_ALIGNED, _UNRELATED, _MARGIN = 0.6, 0.3, 0.35
_UNRELATED_WINDOWS = 4  # this many uncorrelated windows in a row count as drift, even if no shift explains them
_MIN_LOG_LENGTH = np.log(20)  # the lengths of shorter texts, as in a glossary, correlate too weakly
_MIN_MISMATCHES = 8  # a window needs this many pairs in which only one side is a question
_BLOCK = 2**14  # pairs

# A matcher takes a window's sources [pair], its targets at every shift [shift, pair], and the index of the unshifted
# row. It returns the index of the row that matches the sources, or None if no row does.
Matcher = Callable[[np.ndarray, np.ndarray, int], int | None]


def _standardized(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(-1, keepdims=True)) / (values.std(-1, keepdims=True) + 1e-9)


def _spread(values: np.ndarray) -> float:
    ordered = np.sort(values)
    return ordered[len(values) * 3 // 4] - ordered[len(values) // 4]


def _by_length(source: np.ndarray, targets: np.ndarray, unshifted: int) -> int | None:
    if min(_spread(source), _spread(targets[unshifted])) < _MIN_SPREAD:
        return unshifted
    fits = _standardized(targets) @ _standardized(source) / len(source)
    needed = _ALIGNED + 0.15 * (len(source) < _LENGTH_WINDOW)
    if fits[unshifted] < _ALIGNED and fits.max() >= max(needed, fits[unshifted] + _MARGIN):
        return int(fits.argmax())
    long_enough = max(source.mean(), targets[unshifted].mean()) > _MIN_LOG_LENGTH
    return None if fits[unshifted] < _UNRELATED and long_enough else unshifted


def _by_questions(source: np.ndarray, targets: np.ndarray, unshifted: int) -> int:
    misses = (targets != source).sum(1)
    return int(misses.argmin()) if misses[unshifted] >= max(_MIN_MISMATCHES, 4 * misses.min()) else unshifted


def _logs(feature: np.ndarray, start: int, end: int, side: int) -> np.ndarray:
    return np.log1p(feature[np.arange(start, end).clip(0, len(feature) - 1), side], dtype=np.float64)


def _onset(feature: np.ndarray, start: int, end: int, shift: int) -> int:
    """Return the first pair between ``start`` and ``end`` from which the shifted targets match better."""
    source, here, there = (_logs(feature, start + by, end + by, side) for side, by in ((0, 0), (1, 0), (1, shift)))
    source += here.mean() - source.mean()
    return start + int(np.cumsum([0, *((source - here) ** 2 - (source - there) ** 2)])[:-1].argmin())


def _correlations(feature: np.ndarray, starts: np.ndarray, size: int) -> Iterator[float]:
    """Yield the correlation of the two sides in each window. This cheap test rules out drift in most windows."""
    for some in np.array_split(starts, 1 + len(starts) * size // _BLOCK):
        windows = some[:, None] + np.arange(size)
        source, target = (_standardized(np.log1p(feature[windows, side], dtype=np.float64)) for side in (0, 1))
        yield from (source * target).mean(-1)


def _mark(found: np.ndarray, feature: np.ndarray, window: int, matcher: Matcher, enough: float = np.inf) -> None:
    """Set ``found`` for the windows that have drifted. Skip any window whose correlation reaches ``enough``."""
    size, unrelated = min(window, max(_MIN_PAIRS, len(feature) // 2)), 0
    reach = min(_MAX_SHIFT, size // 4)
    starts = [*range(0, len(feature) - size, size), len(feature) - size]
    for start, correlation in zip(starts, _correlations(feature, np.array(starts), size), strict=True):
        if correlation >= enough:
            unrelated = 0
            continue
        before, end = max(0, start - size), start + size
        targets = sliding_window_view(_logs(feature, start - reach, end + reach, 1), size)
        best, continues = matcher(_logs(feature, start, end, 0), targets, reach), found[before:start].any()
        unrelated = unrelated + 1 if best is None else 0
        if best is None and (continues or unrelated >= _UNRELATED_WINDOWS):
            found[max(0, end - unrelated * size) : end] = True
        elif best is not None and best != reach:
            found[start if continues else _onset(feature, before, end, best - reach) : end] = True


def misaligned(lengths: np.ndarray, questions: np.ndarray) -> np.ndarray:
    """Return a mask of the pairs that lie in a misaligned stretch."""
    found = np.zeros(len(lengths), bool)
    if len(lengths) >= _MIN_PAIRS:
        _mark(found, lengths, _LENGTH_WINDOW, _by_length, _ALIGNED)
        _mark(found, questions, _QUESTION_WINDOW, _by_questions)
    return found
