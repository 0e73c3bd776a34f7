"""The loss of each held-out example at one update. ``compare`` pairs these losses between runs."""

import re
from pathlib import Path
from typing import Self

from pydantic import model_validator

from fpharness.json_record import JsonRecord, Number

FOLDER = "sentence-losses"  # its name inside a run folder


class ExampleLosses(JsonRecord):
    """For a recipe, a loss is the negative log-likelihood of a target sentence, in nats. A script defines its own."""

    tokens: list[int | float]  # the number of tokens that each loss is summed over
    own_precision: list[Number]
    in_fp32: list[Number] | None  # the losses with the model run in FP32. None if a script scored an unwrapped model
    examples: str | None = None  # a fingerprint of a script's batches
    by_batch: bool = False  # a script gave one loss for each batch, and not for each example

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        lengths = {len(self.tokens), len(self.own_precision), len(self.in_fp32 or self.tokens)}
        if len(lengths) > 1 or not min(self.tokens, default=0) > 0:
            raise ValueError("the examples do not line up")
        return self

    def keep(self, folder: Path, update: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.write(folder / f"update-{update:08d}.json")


def kept_in(folder: Path) -> dict[int, Path]:
    """Return the files of losses in a folder, by update."""
    matches = ((re.fullmatch(r"update-(\d+)", path.stem), path) for path in folder.glob("*.json"))
    return {int(match[1]): path for match, path in matches if match}
