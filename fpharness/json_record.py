"""The base of everything that is written as a JSON object and read back."""

import json
import math
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict

from fpharness.errors import InputError
from fpharness.storage import to_json, write_file

# A float that may not be finite. JSON holds such a one as null, which comes back as NaN.
Number = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


class JsonRecord(BaseModel):
    """A field with a default is a key that may be absent: it is written only if it was given.

    So a new field needs a default, for older files to open. Keys that a later release added are kept as they are.
    """

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:  # pydantic's own JSON parser refuses the surrogates of a file name that is not UTF-8
            return cls.model_validate(json.loads(path.read_bytes()))
        except (ValueError, RecursionError):
            raise InputError(f"{path} is damaged. Copy the run folder again.") from None

    def to_json(self) -> str:
        return to_json(self.model_dump(exclude_unset=True), indent=2)

    def write(self, path: Path) -> None:
        write_file(path, self.to_json() + "\n")
