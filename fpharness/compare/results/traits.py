"""The ways in which a recipe's runs and a script's runs record different things.

Verdicts and reports ask for the trait that they need. Only this module asks which kind of run they have.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fpharness.advice.terms import NATS, OWN_UNIT, Terms
from fpharness.compare.results.records import RunRecord
from fpharness.compare.results.result import ComparisonResult


@dataclass(frozen=True)
class Traits:
    terms: Terms  # the unit of the loss
    has_recipe: bool  # a recipe fixes the model, the data, the schedule and the precision
    has_bleu: bool
    counts_tokens: bool  # if not, speed is in updates per second
    scored_at_shared_update: bool  # if not, each run is scored by its last call of run.validate


_RECIPE = Traits(NATS, has_recipe=True, has_bleu=True, counts_tokens=True, scored_at_shared_update=True)
_SCRIPT = Traits(OWN_UNIT, has_recipe=False, has_bleu=False, counts_tokens=False, scored_at_shared_update=False)


def traits_of(*arms: Sequence[RunRecord]) -> Traits:
    return _SCRIPT if any(record.setup.is_script for records in arms for record in records) else _RECIPE


def traits_of_result(result: ComparisonResult) -> Traits:
    return _SCRIPT if result.script else _RECIPE
