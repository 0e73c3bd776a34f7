"""The loss of each validation sentence at one update, which is what ``compare`` pairs."""

import re
from pathlib import Path
from typing import Self

from pydantic import model_validator

from fpharness.json_record import JsonRecord, Number

FOLDER = "sentence-losses"  # in a run


class ExampleLosses(JsonRecord):
    """-log p of each target sentence, in nats and without smoothing."""

    tokens: list[int]
    own_precision: list[Number]
    in_fp32: list[Number]  # of the same weights

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        if not len(self.tokens) == len(self.own_precision) == len(self.in_fp32) or min(self.tokens, default=0) < 1:
            raise ValueError("the sentences do not line up")
        return self

    def keep(self, folder: Path, update: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.write(folder / f"update-{update:08d}.json")


def kept_in(folder: Path) -> dict[int, Path]:
    """The files in a folder, by update."""
    matches = ((re.fullmatch(r"update-(\d+)", path.stem), path) for path in folder.glob("*.json"))
    return {int(match[1]): path for match, path in matches if match}
