"""The sentences that explain a verdict's numbers."""

import math
from dataclasses import dataclass

from fpharness.analysis.limits import MOST_SEEDS
from fpharness.analysis.verdicts.statistics import (
    LossDifference,
    perplexity_of,
    verdict_of,
)


def _nats(value: float) -> str:
    """With two significant digits or more, down to a millionth."""
    digits = 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:+z.{min(6, max(3, digits))}f}"


def _in_perplexity(difference: float) -> str:
    if (ratio := perplexity_of(difference)) >= 10:
        return f"×{float(f'{ratio:.3g}'):,.0f}" if ratio < 1e9 else f"×{ratio:.3g}"
    return f"{ratio - 1:+z.{3 if abs(difference) < 1e-3 else 2 if ratio < 1.1 else 0}%}"


@dataclass(frozen=True)
class Terms:
    """How to speak of a loss. Of a script's, we know neither the unit nor the size."""

    unit: str
    example: str
    is_nats: bool

    def number(self, difference: float) -> str:
        if self.is_nats or 1e-5 <= abs(difference) < 100:
            return _nats(difference)
        return f"{difference:+z,.0f}" if 100 <= abs(difference) < 1e9 else f"{difference:+z.2g}"

    def amount(self, difference: float) -> str:
        return self.number(difference) + self.unit

    def gist(self, difference: float) -> str:
        return f"{_in_perplexity(difference)} in perplexity" if self.is_nats else self.number(difference)


NATS = Terms(" nats a token", "sentence", is_nats=True)
OWN_UNIT = Terms("", "example", is_nats=False)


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


def what_would_settle(difference: LossDifference, margin: float, seeds: int | None) -> str:
    if seeds:
        return f"If the figures hold, --seeds {seeds} would settle it. --settle MINUTES adds just what is needed."
    if difference.sentence_part() > abs(margin - float(difference.mean)) / 2:
        return "More seeds alone would not settle it: that takes a larger validation set."
    return f"It lies so near the margin that even {MOST_SEEDS} seeds would not settle it."
