"""Turning the runs of a forecast into each arm's gap at the horizon, its verdict and its cost."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fpharness.advice.limits import USUAL_REACH
from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.forecast.extrapolation import BaselineLosses, Estimate, Growth, Interval, whole_gap
from fpharness.compare.forecast.runs import MOST_REACH, branch_label, lengths_of, uses_branches, whole_label
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.results.records import Groups, RunRecord, terms_of
from fpharness.compare.results.result import Forecast, GapAt, HeldOutLoss
from fpharness.compare.verdicts.held_out import SEEDS_TO_GIVE_UP, HeldOut, last_loss
from fpharness.compare.verdicts.statistics import ALPHA, LEAST_SEEDS, half_width, t_quantile, verdict_of
from fpharness.compare.verdicts.trend import growth_exponent

_PATH_POINTS = 13
_ONE_SIGMA = 0.16  # the probability beyond one standard deviation of a normal distribution
# In a well-trained small model, a format with m mantissa bits has a gap of up to _TRAINED_SENSITIVITY * loss / 4^m.
_TRAINED_SENSITIVITY = 0.5
# A format's relative harm, keyed by whether it is used in (the forward pass, the backward pass). The forward pass has
# 1/3 of the FLOPs, and causes about 4/5 of the gap.
_HARM_PER_FLOP: dict[tuple[bool, ...], float] = {(True, True): 1.0, (True, False): 2.4, (False, True): 0.3}
# Early in training, a tiny gap may still grow suddenly. A run is early if it has fewer than _EARLY_UPDATES updates, and
# a gap is tiny if it is under _INSENSITIVE times the gap of a well-trained model.
_INSENSITIVE, _EARLY_UPDATES = 0.05, 2000
_STILL_FALLING = 0.01  # as a share of the loss
_LONGER = 4  # when the runs are too short, we suggest this many times their length


class _NoForecastError(Exception):
    def __init__(self, cause: str, remedy: str, verdict: str = "inconclusive") -> None:
        self.cause, self.remedy, self.verdict = cause, remedy, verdict


def can_be_forecast(whole: HeldOutLoss) -> bool:
    return whole.difference is not None and not whole.withheld


def _point(updates: int, gap: Interval) -> GapAt:
    return GapAt(updates=updates, difference=gap.mean, low=gap.low, high=gap.high)


def _trained_gap(record: RunRecord, loss: float) -> float:
    """Return the largest gap that we would expect of the run's quantized formats, once the model is well trained."""
    shares = record.evidence.coverage.formats if record.evidence else {}
    plan, total = record.setup.plan, 0.0
    for mode in (each for each in plan.modes if each.operands):
        passes = tuple(any(getattr(entry, name) == mode for entry in plan.entries) for name in ("forward", "backward"))
        bits = min(mode.roles.inputs.mantissa_bits, mode.roles.weights.mantissa_bits)
        total += _HARM_PER_FLOP[passes] * shares.get(mode.name, 1) * 4.0**-bits
    return _TRAINED_SENSITIVITY * abs(loss) * total


def _has_begun_to_learn(baseline: Sequence[RunRecord], curve: BaselineLosses) -> bool:
    """Return True if the training loss fell by at least 1%. If its decrease is still accelerating, require 20%."""
    first, last = np.mean([(r.history.loss[0] / r.history.updates[0], r.loss_curve[-1]) for r in baseline], axis=0)
    speeding_up = curve.fall > 1.5 * (curve.quarter - curve.half) > 0
    return not first - last < abs(first) * (0.2 if speeding_up else _STILL_FALLING)


class Forecaster:
    """Forecasts each arm's gap. ``groups`` has the comparison's main runs, and ``added`` the forecast's extra runs."""

    def __init__(
        self, plan: ComparisonPlan, groups: Groups, added: Groups, folder: ComparisonFolder | None, margin: float
    ) -> None:
        self._plan, self._groups, self._folder, self._margin = plan, groups, folder, margin
        self._runs, self._baseline = {**groups, **added}, next(iter(groups))
        self._horizon, self._updates = plan.horizon or 1, plan.updates or 1
        self._terms = terms_of(groups)

    def of(self, label: str, whole: HeldOutLoss, noise: bool = True) -> Forecast:
        """Return the arm's forecast, given the verdict on its main runs. ``noise=False`` ignores the seeds' noise."""
        try:
            return self._forecast(label, whole, noise)
        except _NoForecastError as error:
            reason = f"There is no forecast, because {error.cause}. {error.remedy}".strip()
            withheld = None if error.verdict == "diverged" else error.cause
            nothing = dict.fromkeys(("difference", "low", "high"))
            return Forecast(updates=self._horizon, **nothing, verdict=error.verdict, reason=reason, withheld=withheld)

    def more_seeds_help(self, label: str, whole: HeldOutLoss) -> bool:
        """Return True if the forecast is inconclusive only because of the noise between seeds."""
        if self._plan.seeds_of(label) >= SEEDS_TO_GIVE_UP or self.of(label, whole).verdict != "inconclusive":
            return False
        return self.of(label, whole, noise=False).verdict != "inconclusive"

    def _gaps(self, label: str, updates: int) -> list[float]:
        """Return each seed's gap in runs of this length. These are the arm's branches, if it has any."""
        baseline = whole_label(self._baseline, updates, self._plan)
        branching = uses_branches(label, self._groups)
        arm = branch_label(label, updates) if branching else whole_label(label, updates, self._plan)
        groups = {name: [record for record in self._runs.get(name, ()) if record.summary] for name in (baseline, arm)}
        loss = HeldOut(groups, self._folder).of(arm, self._margin)
        if loss.verdict == "diverged":
            raise _NoForecastError(f"{arm} diverged", loss.reason, "diverged")
        if loss.withheld:
            raise _NoForecastError(loss.withheld, loss.reason.partition(f"{loss.withheld}. ")[2])
        if not loss.by_seed:
            raise _NoForecastError(f"{arm} has no result", "Continue the comparison, to make the missing runs.")
        return loss.by_seed

    def _loss_curve(self) -> BaselineLosses:
        arms = (self._runs.get(whole_label(self._baseline, each, self._plan), ()) for each in lengths_of(self._plan))
        losses = [{record.setup.seed: last_loss(record) for record in records} for records in arms]
        seeds = [seed for seed in losses[0] if all(math.isfinite(each.get(seed, math.nan)) for each in losses)]
        if not seeds:
            raise _NoForecastError("the baseline's shorter runs have no result", "See their logs.")
        return BaselineLosses(*(float(np.mean([each[seed] for seed in seeds])) for each in losses))

    def _with_whole_runs(self, growth: Growth, label: str, whole: HeldOutLoss) -> Growth:
        """Combine the growth measured on branches with the gap and the trend of the arm's whole runs."""
        gaps = whole.by_seed or []
        # A few seeds often understate their spread, so we widen it as a t interval would.
        stderr = half_width(np.std(gaps, ddof=1), len(gaps), _ONE_SIGMA) if len(gaps) > 1 else math.inf
        is_proven = whole.low is not None and whole.low > growth.full
        start = whole_gap(
            Estimate(growth.full, growth.stderr), Estimate(float(np.mean(gaps)), float(stderr)), is_proven
        )
        return replace(growth, whole=start, least_exponent=growth_exponent(label, self._groups, self._folder))

    def _forecast(self, label: str, whole: HeldOutLoss, noise: bool) -> Forecast:
        if whole.verdict == "diverged":
            raise _NoForecastError("it diverged in the short runs", "", "diverged")
        if not can_be_forecast(whole):
            raise _NoForecastError(whole.withheld or "its short runs have no result", "")
        record, (_, *lengths) = self._groups[label][0], lengths_of(self._plan)
        if (record.setup.settings.get("precision.switch_at") or 0) >= 1:
            raise _NoForecastError("it switches at a fixed update", "Give precision.switch_at as a fraction.")
        gaps, curve = [self._gaps(label, updates) for updates in lengths], self._loss_curve()
        seeds, degrees = min(map(len, gaps)), sum(len(each) - 1 for each in gaps)
        stderr = math.sqrt(np.mean([np.var(each, ddof=1) / len(each) for each in gaps])) if seeds > 1 else 0.0
        growth = Growth(float(np.mean(gaps[0])), float(np.mean(gaps[1])), stderr)
        if branching := uses_branches(label, self._groups):
            growth = self._with_whole_runs(growth, label, whole)
        quantile = t_quantile(degrees, ALPHA) if noise and seeds > 1 else 0
        baseline = [each for each in self._groups[self._baseline] if each.finished]
        trained_gap = _trained_gap(record, curve.full)
        still_learning = self._updates < _EARLY_UPDATES and curve.fall > _STILL_FALLING * abs(curve.full)
        # Early on, the gap can stay tiny for a few doublings and then grow twentyfold, which no trend predicts.
        insensitive = still_learning and abs(growth.full) < _INSENSITIVE * trained_gap

        def gap_at(updates: float) -> Interval:
            doublings = math.log2(updates / self._updates)
            gap = growth.after(doublings, curve, quantile)
            return gap._replace(high=max(gap.high, trained_gap * (1 - 2**-doublings))) if insensitive else gap

        gap = gap_at(self._horizon)
        verdict = verdict_of(gap.low, gap.high, self._margin)
        too_few_seeds = noise and (seeds < 2 or len(whole.by_seed or ()) < LEAST_SEEDS)
        learning = _has_begun_to_learn(baseline, curve)
        withheld = self._why_withheld(learning, insensitive and verdict == "inconclusive", too_few_seeds)
        ratio = curve.length_to_make_up(gap.mean, math.log2(self._horizon / self._updates))
        # On a flat loss curve, even a gap that is only noise would seem to need many more updates.
        if verdict == "no_worse" and gap.low <= 0:
            ratio = 1.0
        path = np.geomspace(self._updates, self._horizon, _PATH_POINTS)
        return Forecast(
            **_point(self._horizon, gap).model_dump(),
            verdict="inconclusive" if withheld else verdict,
            reason=f"There is no verdict, because {withheld}." if withheld else self._describe(gap, ratio),
            withheld=withheld,
            from_branches=branching,
            measured=[
                GapAt(updates=updates, difference=float(np.mean(each)), low=min(each), high=max(each))
                for updates, each in zip(lengths, gaps, strict=True)
            ],
            path=[_point(round(updates), gap_at(updates)) for updates in path],
            extra_updates=None if ratio is None else round((ratio - 1) * self._horizon),
            speedup_needed=ratio,
        )

    def _why_withheld(self, learning: bool, insensitive: bool, too_few_seeds: bool) -> str | None:
        """Return why the interval cannot support a verdict, with the remedy, or None if it can."""
        runs, longer = f"runs of {self._updates:,} updates", _LONGER * self._updates
        remedy = f"try --updates {longer}" if longer < self._horizon else "compare at the full length instead"
        if self._horizon > MOST_REACH * self._updates:
            enough = self._horizon // USUAL_REACH
            return f"{self._horizon:,} updates is too far beyond {runs} (--updates {enough} would do)"
        if not learning:
            return f"{runs} have not yet begun to learn ({remedy})"
        if insensitive:
            return f"{runs} have not yet learned enough to be sensitive to the rounding ({remedy})"
        return "there are too few seeds to show how much runs vary (--seeds 3 would do)" if too_few_seeds else None

    def _describe(self, gap: Interval, ratio: float | None) -> str:
        number, horizon, verdict = self._terms.number, self._horizon, verdict_of(gap.low, gap.high, self._margin)
        position = {"no_worse": "is within", "worse": "is beyond", "inconclusive": "crosses"}
        text = (
            f"At {horizon:,} updates, its gap is forecast to be {self._terms.with_unit(gap.mean)} "
            f"({number(gap.low)} to {number(gap.high)}). That interval {position[verdict]} the margin."
        )
        if ratio is None:
            return f"{text} The baseline's loss levels off, so more updates are not expected to make up for that."
        if ratio < 1.005:
            gain = " That is too small to show a need for more updates, so any speedup is a gain."
            return text + gain if verdict == "no_worse" else text
        extra = float(f"{(ratio - 1) * horizon:.2g}")
        return (
            f"{text} It needs about {extra:,.0f} more updates to reach the baseline's loss, so it breaks even at "
            f"{ratio:.2f} times the speed."
        )
