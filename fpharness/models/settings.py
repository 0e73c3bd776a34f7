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

    def parameter_count(self, vocab_size: int) -> int:
        """Without building the model. Of a user's class, only the embedding is known."""
        size, layers = self.hidden_size, self.layers
        count = vocab_size * size
        if self.arch == "transformer":
            inner = self.feed_forward or 4 * size
            attention, feed_forward, norm = 4 * size * (size + 1), (2 * size + 1) * inner + size, 2 * size
            count += layers * (3 * attention + 2 * feed_forward + 5 * norm)
        elif self.arch == "gnmt":
            narrow, wide = (4 * size * (inputs + size + 2) for inputs in (size, 2 * size))  # LSTMs
            count += (layers + 1) * narrow + layers * wide
            count += 2 * size * size + (2 * size + 1) * (self.attention == "additive")
            count += size * (2 * size + 3) * self.output_layer + vocab_size * (1 + size * (not self.tie_classifier))
        return count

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
