"""``format-costs.json``: for each arm, how much the loss rises when the baseline's weights run in its precision.

This is measured early in the run and at its end, to show whether the model is still becoming more sensitive.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np

from fpharness.json_record import JsonRecord, Number

FILE = "format-costs.json"
EARLY = 0.25  # the first measurement is at about this fraction of the run


class FormatCost(JsonRecord):
    update: int
    rise: Number  # the loss in the arm's precision minus that in the baseline's, per token
    # rise is a sum of one term per example. The 2-norm of those terms is its standard error, if the true rise is 0.
    stderr: Number
    examples: int

    @classmethod
    def between(cls, own: Sequence[float], other: Sequence[float], tokens: float, update: int) -> Self:
        """Compare each example's summed loss in the baseline's precision (``own``) with that in the ``other``."""
        changes = np.subtract(other, own) / tokens
        return cls(update=update, rise=changes.sum(), stderr=float(np.linalg.norm(changes)), examples=len(changes))


class FormatCosts(JsonRecord):
    by_arm: dict[str, tuple[FormatCost, FormatCost]]  # early in the run, and at its end
