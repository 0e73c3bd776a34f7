"""Phrases that several parts of a comparison's answer share."""

from fpharness.advice.terms import NATS, Terms
from fpharness.compare.verdicts.statistics import verdict_of

IS_BASELINE = "This is the baseline, which the others are compared with."


def percent(share: float) -> str:
    """Format a share as a percentage. Only exactly nothing is 0%, and only exactly all is 100%."""
    return "under 1%" if 0 < share < 0.005 else "over 99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"


def describe_interval(mean: float, low: float, high: float, margin: float, terms: Terms = NATS) -> str:
    difference = f"Its loss differs by {terms.with_unit(mean)} ({terms.number(low)} to {terms.number(high)})"
    difference += f", or {terms.effect(mean)}." if terms.is_nats else "."
    position = {
        "no_worse": "The whole interval is within",
        "worse": "The whole interval is beyond",
        "inconclusive": "The interval crosses",
    }[verdict_of(low, high, margin)]
    return f"{difference} {position} the margin of {margin:g}."
