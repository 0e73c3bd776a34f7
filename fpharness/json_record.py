"""The base class of every record that is stored as a JSON object."""

import json
import math
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict

from fpharness.errors import InputError
from fpharness.storage import to_json, write_file

# A float that can be infinite or NaN. JSON stores both as null, which is read back as NaN.
Number = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


class JsonRecord(BaseModel):
    """A JSON object that stays readable across releases.

    A field with a default is optional, and is written only if it was set. Give every new field a default, so that older
    files still open. Unknown keys, such as those of a later release, are preserved.
    """

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:  # json.loads, because pydantic's parser rejects the surrogates in a file name that is not UTF-8
            return cls.model_validate(json.loads(path.read_bytes()))
        except (ValueError, RecursionError):
            raise InputError(f"{path} is damaged. Copy the run folder again.") from None

    def to_json(self) -> str:
        return to_json(self.model_dump(exclude_unset=True), indent=2)

    def write(self, path: Path) -> None:
        write_file(path, self.to_json() + "\n")
