"""``plan.json``: what a comparison set out to do, so that it can be continued."""

from contextlib import suppress
from pathlib import Path

from fpharness.errors import InputError
from fpharness.json_record import JsonRecord, Number

PLAN_FILE = "plan.json"
DEFAULT_MODES = ("fp32", "fp16", "amp")
DEFAULT_SEEDS = 3
DEFAULT_MARGIN = 0.5


class ComparisonPlan(JsonRecord):
    name: str  # of the recipe
    modes: list[str]  # the baseline first
    seeds: int
    margin: Number  # in BLEU
    device: str | None = None
    corpus: dict[str, str] | None = None  # the SHA-256 of each split, once it has been read


def read_plan(folder: Path) -> ComparisonPlan | None:
    """None if the folder holds no comparison. A file of that name may be someone else's."""
    with suppress(OSError, InputError):
        return ComparisonPlan.read(folder / PLAN_FILE)
    return None
