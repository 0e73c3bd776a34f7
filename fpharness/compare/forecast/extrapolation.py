"""Extrapolating a gap that was measured at two lengths, M/2 and M, to a run of M * 2^k updates.

We call k the number of *doublings*. There are two laws, and the forecast takes the larger result:

- Late in training, the gap grows in proportion to the baseline's decrease in loss. That decrease shrinks by a ratio r
  with each doubling, so the gap becomes gap(M) + (gap(M) - gap(M/2)) * (r + r^2 + ... + r^k).
- Early in training, the gap grows as length^p, and the exponent p decays by a ratio q with each doubling. So the gap
  becomes gap(M) * 2^(p * (q + q^2 + ... + q^k)). q is larger while the decrease in loss is still accelerating.

The interval's lower end assumes that the growth nearly stops. Its upper end assumes that the growth slows down later
than expected. Both ends also allow for the noise of the measurements, and for an error that grows with k. The constants
were calibrated on the GPT and the Transformer of ``benchmarks/forecast.py``.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

_MAX_DECAY = 0.8  # the upper bound on r
_MAX_EXPONENT = 1.3  # the upper bound on p
_EXPONENT_DECAYS = (0.5, 0.75)  # the bounds on q
_SLOWER_DECAY = 0.15  # the interval's upper end adds this to q
_LEAST_GROWTH = 0.3  # the share of the expected growth that the interval's lower end assumes
_ERROR_PER_DOUBLING = 0.07  # as a share of the gap
_WHOLE_PER_BRANCH, _RATIO_SD = 1.4, 0.5  # the mean and the standard deviation of (whole run's gap / branch's gap)


def _series(ratio: float, terms: float) -> float:
    """Return ratio + ratio^2 + ..., for a number of terms that need not be whole."""
    return terms if ratio == 1 else ratio * (1 - ratio**terms) / (1 - ratio)


class Interval(NamedTuple):
    low: float
    mean: float
    high: float


@dataclass(frozen=True)
class BaselineLosses:
    """The baseline's final held-out loss in runs of M/4, M/2 and M updates."""

    quarter: float
    half: float
    full: float

    @property
    def fall(self) -> float:
        """Return the decrease in loss over the last doubling."""
        return self.half - self.full

    @property
    def decay(self) -> float:
        """Return r, the expected ratio between the decreases in loss over two successive doublings."""
        before = self.quarter - self.half
        return 0.0 if self.fall <= 0 else min(_MAX_DECAY, self.fall / before) if before > 0 else _MAX_DECAY

    @property
    def exponent_decay(self) -> float:
        """Return q, which is half the measured ratio between the last two decreases in loss, within its bounds."""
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
        remaining = self.fall * self.decay ** (doublings + 1) / (1 - self.decay)  # the total remaining decrease
        return 2 ** math.log(1 - gap / remaining, self.decay) if gap < 0.99 * remaining else None


class Estimate(NamedTuple):
    mean: float
    stderr: float

    @property
    def shrunk(self) -> float:
        """The James-Stein estimate, which shrinks the mean toward zero if it is small compared with its noise."""
        return self.mean * max(0, 1 - (self.stderr / self.mean) ** 2) if self.mean else 0


def whole_gap(branch: Estimate, whole: Estimate, is_proven: bool) -> Estimate:
    """Estimate a whole run's gap, as the inverse-variance weighted mean of ``whole`` and the scaled-up ``branch``.

    Set ``is_proven`` if the whole runs' gap is significantly larger than the branch's. The branch is then ignored.
    """
    spread = math.hypot(_RATIO_SD * branch.mean, _WHOLE_PER_BRANCH * branch.stderr)
    expected = Estimate(_WHOLE_PER_BRANCH * branch.mean, spread)
    if is_proven and whole.mean > expected.mean:
        return whole
    weight = spread**2 / (spread**2 + whole.stderr**2) if spread else 0
    return Estimate(expected.mean + weight * (whole.mean - expected.mean), spread * math.sqrt(1 - weight))


@dataclass(frozen=True)
class Growth:
    """An arm's gap in runs of M/2 and M updates."""

    half: float
    full: float
    stderr: float = 0.0  # the standard error of each gap
    whole: Estimate | None = None  # if the gaps were measured on branches, a whole run's gap at the full length
    least_exponent: float = 0.0  # a lower bound on p, from the trend in the model's sensitivity (verdicts/trend.py)

    @property
    def _exponent(self) -> float:
        """Return p. We add the standard error to both gaps, so that two tiny ones cannot give a large ratio."""
        earlier, later = (max(gap, 0) + self.stderr for gap in (self.half, self.full))
        own = math.log2(later / earlier) if earlier and later else 0.0
        return min(_MAX_EXPONENT, max(0, own, self.least_exponent))

    def after(
        self, doublings: float, curve: BaselineLosses, quantile: float = 0, falls: float | None = None
    ) -> Interval:
        """Return the forecast gap of a whole run that is 2^doublings times as long.

        The interval includes ``quantile`` standard errors of noise. If the baseline's further decrease in loss is
        known, pass it as ``falls``, in units of ``curve.fall``.
        """
        falls = curve.falls_within(doublings) if falls is None else falls
        start, factor = self.whole or Estimate(self.full, self.stderr), _WHOLE_PER_BRANCH if self.whole else 1
        rise = Estimate(factor * max(0, self.full - self.half), factor * self.stderr * math.sqrt(2))

        def extrapolated(gap: float, in_proportion: float, decay: float) -> float:
            return max(gap + in_proportion, gap * 2 ** (self._exponent * _series(decay, doublings)))

        mean = extrapolated(start.shrunk, rise.shrunk * falls, curve.exponent_decay)
        low = min(start.mean, start.shrunk) + _LEAST_GROWTH * (mean - start.shrunk)
        if self.whole:
            # A gap that the branches do not show may come from a slower start, which a longer run makes up for.
            if start.mean > (_WHOLE_PER_BRANCH + 3 * _RATIO_SD) * (self.full + self.stderr):
                low = min(low, self.full)
            high = extrapolated(start.mean + start.stderr, rise.mean * doublings, curve.exponent_decay + _SLOWER_DECAY)
        else:  # the arm changes more than the matmuls, so its harm may grow without a limit, or the model may recover
            high = extrapolated(start.mean, rise.mean * doublings, 1)
            low += min(0, self.full - self.half) * _series(_EXPONENT_DECAYS[0], doublings)
        high = max(high, mean)

        # Extrapolation multiplies the noise in the rise by this much.
        leverage = max(falls, _series(_EXPONENT_DECAYS[0], doublings))
        noise = quantile * factor * self.stderr * math.hypot(1 + leverage, leverage)
        below, above = (math.hypot(noise, _ERROR_PER_DOUBLING * doublings * end) for end in (low, high))
        return Interval(low - below, mean, high + above)
