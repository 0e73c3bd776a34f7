"""The sentences that explain a verdict by BLEU."""

from fpharness.compare.verdicts.bleu import BleuDifference, bleu_verdict
from fpharness.compare.verdicts.statistics import CONFIDENCE, seeds_to_settle

_MOST_BLEU_SEEDS = 50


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
        return f"If the mean and the spread stay as they are, --seeds {seeds} would settle it."
    if difference.test_part > difference.half_width(difference.seeds) / 2**0.5:
        return "Most of that width comes from the choice of sentences, so a larger test set helps most."
    return f"These {difference.seeds} seeds cannot tell how many more would settle it."
