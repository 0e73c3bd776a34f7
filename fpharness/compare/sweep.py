"""The stored form of ``--sweep``: one key, its values, and each arm's loss at each value. ``tuning.py`` runs it."""

import math
from collections.abc import Iterator

from fpharness.errors import InputError
from fpharness.json_record import JsonRecord, Number

MOST_VALUES = 20


class Sweep(JsonRecord):
    key: str
    values: list[str]  # as they were typed
    # By arm, the held-out loss at each value. It is NaN where the run diverged or failed.
    losses: dict[str, list[Number]] = {}  # noqa: RUF012 (pydantic copies it)

    def __str__(self) -> str:
        return f"{self.key}={','.join(self.values)}"

    def best(self, label: str) -> str:
        losses = [loss if math.isfinite(loss) else math.inf for loss in self.losses[label]]
        return self.values[losses.index(min(losses))]

    def numbers(self) -> list[float] | None:
        """Return the values as numbers, or None if any is not a number."""
        try:
            return [float(value) for value in self.values]
        except ValueError:
            return None


def parse_sweep(text: str) -> Sweep:
    key, _, values = text.partition("=")
    sweep = Sweep(key=key.strip(), values=list(dict.fromkeys(value.strip() for value in values.split(","))))
    if not (sweep.key and all(sweep.values) and 2 <= len(sweep.values) <= MOST_VALUES):
        raise InputError(
            f"--sweep takes a key and 2 to {MOST_VALUES} different values, as in --sweep optimizer.lr=0.002,0.004."
        )
    return sweep


def doubts_about(sweep: Sweep) -> Iterator[str]:
    """Yield a warning if some arm's best value is the lowest or the highest one tried."""
    trained = [label for label, losses in sweep.losses.items() if any(map(math.isfinite, losses))]
    if numbers := sweep.numbers():
        for end, name, beyond in ((min(numbers), "lowest", "lower"), (max(numbers), "highest", "higher")):
            if arms := [label for label in trained if float(sweep.best(label)) == end]:
                yield f"The best {sweep.key} of {', '.join(arms)} is the {name} tried, so a {beyond} one may be better."
