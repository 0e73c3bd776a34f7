"""The units and the words in which a difference in loss is reported."""

import math
from dataclasses import dataclass


def perplexity_of(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf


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
