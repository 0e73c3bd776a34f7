"""The sentences that explain a verdict's numbers."""

from fpharness.advice.terms import NATS, OWN_UNIT, Terms
from fpharness.compare.verdicts.statistics import (
    LossDifference,
    verdict_of,
)


def percent(share: float) -> str:
    """Format a share, and never round a part of something to all or to nothing."""
    return "under 1%" if 0 < share < 0.005 else "over 99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"


def terms_for(script: bool | None) -> Terms:
    return OWN_UNIT if script else NATS


def describe_interval(mean: float, low: float, high: float, margin: float, terms: Terms = NATS) -> str:
    found = f"Its loss differs by {terms.amount(mean)} ({terms.number(low)} to {terms.number(high)})"
    found += f", or {terms.gist(mean)}." if terms.is_nats else "."
    place = {
        "no_worse": "The upper end is within",
        "worse": "Even the lower end is beyond",
        "inconclusive": "The interval crosses",
    }[verdict_of(low, high, margin)]
    return f"{found} {place} the margin of {margin:g}."


def what_would_settle(difference: LossDifference, seeds: int | None, terms: Terms) -> str:
    """A few seeds give only a rough mean, so they cannot show that more seeds would fail to settle it."""
    if seeds:
        return (
            f"If the mean and the spread stay as they are, --seeds {seeds} would settle it. "
            "--settle MINUTES adds seeds until there is a verdict."
        )
    if difference.sentence_part() > difference.half_width(difference.seeds) / 2**0.5:
        return f"Most of that width comes from the choice of {terms.examples}, so a larger validation set helps most."
    return f"The mean of these {difference.seeds} seeds is too near the margin to tell how many more would settle it."
