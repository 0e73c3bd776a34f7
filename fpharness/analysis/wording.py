"""The sentences that explain a verdict's numbers."""

import math
from dataclasses import dataclass

from fpharness.analysis.bleu import BleuDifference, bleu_verdict
from fpharness.analysis.limits import MOST_SEEDS
from fpharness.analysis.statistics import (
    CONFIDENCE,
    LossDifference,
    error_at,
    perplexity_of,
    seeds_to_settle,
    verdict_of,
)

_MOST_BLEU_SEEDS = 50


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
        if self.is_nats:
            return _nats(difference)
        return f"{difference:+z,.0f}" if 1000 <= abs(difference) < 1e9 else f"{difference:+z.3g}"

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


def what_would_settle(difference: LossDifference, margin: float) -> str:
    room = abs(margin - float(difference.mean))
    if seeds := seeds_to_settle(difference, room, MOST_SEEDS):
        return f"If the figures hold, --seeds {seeds} would settle it."
    if difference.sentence_part(error_at(MOST_SEEDS)) > room / 2:
        return "More seeds alone would not settle it: that takes a larger validation set."
    return f"It lies so near the margin that even {MOST_SEEDS} seeds would not settle it."


def describe_bleu(difference: BleuDifference, margin: float) -> str:
    if difference.interval is None:
        return "One seed cannot show how much runs vary. Use at least three: --seeds 3."
    low, high = difference.interval
    found = (
        f"The difference is {difference.mean:+.2f} BLEU, and its {CONFIDENCE:.0%} interval, {low:+.2f} to {high:+.2f},"
    )
    match bleu_verdict(difference, margin):
        case "equivalent":
            return f"{found} lies within the margin of {margin:g}."
        case "inconclusive":
            return f"{found} crosses the margin of {margin:g}. {_what_would_settle_bleu(difference, margin)}"
    return f"{found} lies wholly beyond the margin of {margin:g}."


def _what_would_settle_bleu(difference: BleuDifference, margin: float) -> str:
    room = abs(margin - abs(difference.mean))
    if seeds := seeds_to_settle(difference, room, _MOST_BLEU_SEEDS):
        return f"If the figures hold, --seeds {seeds} would settle it."
    if room and difference.test_part > room / 2:
        times = (2 * difference.test_part / room) ** 2
        return f"It would take more seeds and a test set about {times:,.0f} times as large, or another --margin."
    return f"At this margin, even {_MOST_BLEU_SEEDS} seeds would not settle it. Choose another --margin."
