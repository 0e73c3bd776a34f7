"""The ``[model]`` section of a recipe."""

import re
from typing import Any, Literal, Self

from pydantic import model_validator

from fpharness.settings import Count, Positive, Settings, Share


class ModelSettings(Settings):
    """The defaults are GNMT v2, faithfully."""

    arch: str = "gnmt"
    hidden_size: Count = 1024
    layers: Count = 4
    dropout: Share = 0.2
    attention: Literal["additive", "dot"] = "additive"
    tie_classifier: bool = False
    embedding_scale: Positive = 1.0
    first_residual: Literal[2, 3] = 3
    output_layer: bool = False
    heads: Count = 4
    feed_forward: Count | None = None
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)

    @property
    def is_users_class(self) -> bool:
        return self.arch not in ("gnmt", "transformer")

    @model_validator(mode="after")
    def _fits_the_architecture(self) -> Self:
        if self.is_users_class and not re.fullmatch(r".+:\w+", self.arch):
            raise ValueError(
                f"model.arch is gnmt, transformer, or a class as in my_model.py:MyModel, not {self.arch!r}"
            )
        if self.arch == "gnmt" and self.layers < 2:
            raise ValueError("GNMT needs model.layers of at least 2")
        if self.arch == "transformer" and self.hidden_size % self.heads:
            raise ValueError(f"model.hidden_size must be a multiple of model.heads, which is {self.heads}")
        if self.options and not self.is_users_class:
            raise ValueError("model.options is only for a model class of your own")
        return self
