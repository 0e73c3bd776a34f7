"""A run's training curves in bounded memory. Updates are merged into bins, which keep their sums and extremes."""

import math
from array import array
from dataclasses import dataclass

import numpy as np

from fpharness.run.files.events import Skip, Step

MOST_BINS = 2**14  # in a run with fewer updates than this, each update has a bin of its own
_SUMS, _MAXIMA = 5, 3  # when bins merge, History's first 5 arrays are summed, and its last 3 keep their extremes


@dataclass(frozen=True)
class History:
    """Each array has a value for each bin of ``width`` updates. The last bin may hold fewer."""

    width: int
    updates: np.ndarray
    loss: np.ndarray  # this and the next three are sums over the bin
    tokens: np.ndarray
    seconds: np.ndarray
    skip_seconds: np.ndarray  # the time lost to skipped attempts
    highest_loss: np.ndarray
    highest_scale: np.ndarray
    lowest_scale: np.ndarray

    @property
    def ends(self) -> np.ndarray:
        """The last update of each bin."""
        return np.cumsum(self.updates)

    def smoothed(self, sums: np.ndarray, window: int) -> np.ndarray:
        """Return the moving average per update, over about ``window`` updates up to each bin's end."""
        ends = np.arange(1, len(sums) + 1)
        starts = np.maximum(0, ends - max(1, round(window / self.width)))
        totals, counts = (np.concatenate([[0], np.cumsum(values)]) for values in (sums, self.updates))
        return (totals[ends] - totals[starts]) / (counts[ends] - counts[starts])


@dataclass(frozen=True)
class Peak:
    value: float = -math.inf
    update: int = 0


class HistoryBuilder:
    """Builds a ``History`` from a log's steps and skips. When it runs out of bins, it merges them in pairs."""

    def __init__(self) -> None:
        self._width, self._bins = 1, np.empty((MOST_BINS, _SUMS + _MAXIMA))
        self._full = 0
        self._pending: list[tuple[float, ...]] = []
        self._skip_seconds, self._recent_loss = 0.0, math.nan
        self.skip_attempts, self.skip_updates, self.skip_scales = array("q"), array("q"), array("d")
        self.loss_jump = self.norm_peak = Peak()

    def skip(self, skip: Skip) -> None:
        self._skip_seconds += skip.seconds
        self.skip_attempts.append(skip.attempt)
        self.skip_updates.append(skip.update)
        self.skip_scales.append(skip.loss_scale)

    def step(self, step: Step) -> None:
        loss, scale = step.loss, step.loss_scale
        sums = (1, loss, step.tokens, step.seconds, self._skip_seconds)
        self._pending.append((*sums, loss, scale, -scale))  # the maximum of -scale gives its minimum
        self._skip_seconds = 0.0
        if len(self._pending) == self._width:
            self._close_bin()
        if loss - self._recent_loss > self.loss_jump.value:
            self.loss_jump = Peak(loss - self._recent_loss, step.update)
        if step.grad_norm > self.norm_peak.value:
            self.norm_peak = Peak(step.grad_norm, step.update)
        self._recent_loss = 0.9 * self._recent_loss + 0.1 * loss if math.isfinite(self._recent_loss) else loss

    def _close_bin(self) -> None:
        self._bins[self._full] = _merged(np.array(self._pending))
        self._full, self._pending = self._full + 1, []
        if self._full == MOST_BINS:
            self._full, self._width = MOST_BINS // 2, self._width * 2
            self._bins[: self._full] = _merged(self._bins.reshape(self._full, 2, -1))

    def history(self) -> History:
        last = [_merged(np.array(self._pending))] if self._pending else []
        *columns, negated_lowest = np.vstack([self._bins[: self._full], *last]).T
        return History(self._width, *columns, lowest_scale=-negated_lowest)  # type: ignore[misc]


def _merged(rows: np.ndarray) -> np.ndarray:
    """Merge the rows [..., row, column] into one bin [..., column]."""
    return np.concatenate([rows[..., :_SUMS].sum(-2), np.fmax.reduce(rows[..., _SUMS:], -2)], -1)
