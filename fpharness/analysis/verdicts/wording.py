"""The sentences that explain a verdict's numbers."""

import math
from dataclasses import dataclass

from fpharness.analysis.verdicts.statistics import (
    LossDifference,
    perplexity_of,
    verdict_of,
)


def _nats(value: float) -> str:
    """With two significant digits or more, down to a millionth."""
    digits = 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:+z.{min(6, max(3, digits))}f}"


def percent(share: float) -> str:
    """Format a share, and never round a part of something to all or to nothing."""
    return "under 1%" if 0 < share < 0.005 else "over 99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"


def _in_perplexity(difference: float) -> str:
    if (ratio := perplexity_of(difference)) >= 10:
        return f"×{float(f'{ratio:.3g}'):,.0f}" if ratio < 1e9 else f"×{ratio:.3g}"
    return f"{ratio - 1:+z.{3 if abs(difference) < 1e-3 else 2 if ratio < 1.1 else 0}%}"


@dataclass(frozen=True)
class Terms:
    """How to speak of a loss. Of a script's, we know neither the unit nor the size."""

    unit: str
    example: str  # what one held-out loss is of
    examples: str
    is_nats: bool

    def number(self, difference: float) -> str:
        if self.is_nats or 1e-5 <= abs(difference) < 100:
            return _nats(difference)
        return f"{difference:+z,.0f}" if 100 <= abs(difference) < 1e9 else f"{difference:+z.2g}"

    def amount(self, difference: float) -> str:
        return self.number(difference) + self.unit

    def gist(self, difference: float) -> str:
        return f"{_in_perplexity(difference)} in perplexity" if self.is_nats else self.number(difference)


NATS = Terms(" nats a token", "sentence", "sentences", is_nats=True)
OWN_UNIT = Terms("", "example", "examples", is_nats=False)
BY_BATCH = Terms("", "batch", "batches", is_nats=False)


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
