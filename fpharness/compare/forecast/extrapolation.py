"""Continuing a gap that was measured at two lengths, one twice the other, to a longer run.

Time is counted in *doublings* of the length. With each doubling, the baseline's loss falls by a little less than with
the one before. Once a model has learned the basics, its gap grows in proportion to that fall. Earlier on it grows
faster, as a power of the length. The exponent of that power dies away, and does so later if the fall in loss is still
gathering speed. The forecast takes whichever of the two laws gives more.

The interval's lower end assumes that the growth nearly stops, and its upper end that the growth slows much later than
expected. Both add an allowance for each doubling, and the noise of the measurements. The constants were calibrated on
the GPT and the Transformer of ``benchmarks/forecast.py``.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

_MAX_DECAY = 0.8  # the loss's fall per doubling shrinks to at most this share, even if it has not begun to shrink yet
_MAX_EXPONENT = 1.3
_EXPONENT_DECAYS = (0.5, 0.75)  # the share of the exponent that outlasts a doubling lies in this range
_SLOWER_DECAY = 0.15  # the upper end adds this to that share
_LEAST_GROWTH = 0.3  # the share of the expected growth that the lower end keeps
_ERROR_PER_DOUBLING = 0.07  # as a share of the gap
_WHOLE_PER_BRANCH, _ITS_SPREAD = 1.4, 0.5  # a whole run's gap over its branch's, and the standard deviation of that


def _series(ratio: float, terms: float) -> float:
    """Return ratio + ratio^2 + ..., for a number of terms that need not be whole."""
    return terms if ratio == 1 else ratio * (1 - ratio**terms) / (1 - ratio)


class Interval(NamedTuple):
    low: float
    mean: float
    high: float


@dataclass(frozen=True)
class LossCurve:
    """The baseline's final held-out loss in runs of a quarter, a half and the whole of the measured length."""

    quarter: float
    half: float
    full: float

    @property
    def fall(self) -> float:
        return self.half - self.full

    @property
    def decay(self) -> float:
        """The share of one doubling's fall in loss that the next doubling is expected to bring."""
        before = self.quarter - self.half
        return 0.0 if self.fall <= 0 else min(_MAX_DECAY, self.fall / before) if before > 0 else _MAX_DECAY

    @property
    def exponent_decay(self) -> float:
        least, most = _EXPONENT_DECAYS
        before = self.quarter - self.half
        return least if self.fall <= 0 else min(most, max(least, self.fall / before / 2)) if before > 0 else most

    def falls_within(self, doublings: float) -> float:
        """Return how far the loss is expected to fall in these further doublings, in units of ``fall``."""
        return _series(self.decay, doublings)

    def length_to_make_up(self, gap: float, doublings: float) -> float | None:
        """Return how many times longer a run must be to lower its loss by ``gap``, or None if no length would do."""
        if gap <= 0:
            return 1.0
        remaining = self.fall * self.decay ** (doublings + 1) / (1 - self.decay)  # the fall that is left in all
        return 2 ** math.log(1 - gap / remaining, self.decay) if gap < 0.99 * remaining else None


class Estimate(NamedTuple):
    mean: float
    stderr: float

    @property
    def shrunk(self) -> float:
        """The James-Stein estimate, which keeps little of a mean that is no larger than its noise."""
        return self.mean * max(0, 1 - (self.stderr / self.mean) ** 2) if self.mean else 0


def whole_gap(branch: Estimate, whole: Estimate, is_proven: bool) -> Estimate:
    """Estimate a whole run's gap from its own noisy measurement and from its branch's, weighted by their precision.

    If ``is_proven``, the whole runs alone show that their gap is the larger. They have harm that a branch misses.
    """
    spread = math.hypot(_ITS_SPREAD * branch.mean, _WHOLE_PER_BRANCH * branch.stderr)
    expected = Estimate(_WHOLE_PER_BRANCH * branch.mean, spread)
    if is_proven and whole.mean > expected.mean:
        return whole
    weight = spread**2 / (spread**2 + whole.stderr**2) if spread else 0
    return Estimate(expected.mean + weight * (whole.mean - expected.mean), spread * math.sqrt(1 - weight))


@dataclass(frozen=True)
class Growth:
    """An arm's gap at half the measured length, and at the whole of it."""

    half: float
    full: float
    stderr: float = 0.0  # of each of the two
    whole: Estimate | None = None  # if those two are from branches, the gap of a whole run at the full length
    least_exponent: float = 0.0  # from another measurement of how fast the model is becoming more sensitive

    @property
    def _exponent(self) -> float:
        """The gap grew as the length to this power. Adding the noise keeps two tiny gaps from giving a large ratio."""
        earlier, later = (max(gap, 0) + self.stderr for gap in (self.half, self.full))
        own = math.log2(later / earlier) if earlier and later else 0.0
        return min(_MAX_EXPONENT, max(0, own, self.least_exponent))

    def after(self, doublings: float, curve: LossCurve, quantile: float = 0, falls: float | None = None) -> Interval:
        """Return the gap of a whole run that is longer by these doublings.

        The interval takes in ``quantile`` standard errors of noise. ``falls`` can replace the curve's own prediction.
        """
        falls = curve.falls_within(doublings) if falls is None else falls
        start, factor = self.whole or Estimate(self.full, self.stderr), _WHOLE_PER_BRANCH if self.whole else 1
        rise = Estimate(factor * max(0, self.full - self.half), factor * self.stderr * math.sqrt(2))

        def continued(gap: float, in_proportion: float, decay: float) -> float:
            return max(gap + in_proportion, gap * 2 ** (self._exponent * _series(decay, doublings)))

        mean = continued(start.shrunk, rise.shrunk * falls, curve.exponent_decay)
        low = min(start.mean, start.shrunk) + _LEAST_GROWTH * (mean - start.shrunk)
        if self.whole:
            high = continued(start.mean + start.stderr, rise.mean * doublings, curve.exponent_decay + _SLOWER_DECAY)
        else:  # harm that only whole runs show can add up without levelling off, and can also heal
            high = continued(start.mean, rise.mean * doublings, 1)
            low += min(0, self.full - self.half) * _series(_EXPONENT_DECAYS[0], doublings)
        high = max(high, mean)

        leverage = max(falls, _series(_EXPONENT_DECAYS[0], doublings))  # of the noise in the rise
        noise = quantile * factor * self.stderr * math.hypot(1 + leverage, leverage)
        below, above = (math.hypot(noise, _ERROR_PER_DOUBLING * doublings * end) for end in (low, high))
        return Interval(low - below, mean, high + above)
