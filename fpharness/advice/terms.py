"""The units and the words in which losses and shares are reported."""

import math
from dataclasses import dataclass


def perplexity_of(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf


def percent(share: float) -> str:
    """Format a share as a percentage. Never round to 0% or 100%."""
    return "under 1%" if 0 < share < 0.005 else "over 99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"


def _fixed_point(value: float) -> str:
    """Format with enough decimal places for two significant digits, but at least three and at most six."""
    digits = 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:+z.{min(6, max(3, digits))}f}"


def _in_perplexity(difference: float) -> str:
    if (ratio := perplexity_of(difference)) >= 10:
        return f"×{float(f'{ratio:.3g}'):,.0f}" if ratio < 1e9 else f"×{ratio:.3g}"
    return f"{ratio - 1:+z.{3 if abs(difference) < 1e-3 else 2 if ratio < 1.1 else 0}%}"


@dataclass(frozen=True)
class Terms:
    """How to word a loss. A recipe's loss is in nats per token, and a script's can have any unit and any size."""

    unit: str
    examples: str  # what the held-out set consists of
    is_nats: bool

    def number(self, difference: float) -> str:
        if self.is_nats or 1e-5 <= abs(difference) < 100:
            return _fixed_point(difference)
        return f"{difference:+z,.0f}" if 100 <= abs(difference) < 1e9 else f"{difference:+z.2g}"

    def with_unit(self, difference: float) -> str:
        return self.number(difference) + self.unit

    def effect(self, difference: float) -> str:
        """Return the difference as a change in perplexity, or as a plain number if the loss is not in nats."""
        return f"{_in_perplexity(difference)} in perplexity" if self.is_nats else self.number(difference)


NATS = Terms(" nats per token", "sentences", is_nats=True)
OWN_UNIT = Terms("", "examples", is_nats=False)
BY_BATCH = Terms("", "batches", is_nats=False)
