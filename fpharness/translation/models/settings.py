"""The ``[model]`` section of a recipe."""

import re
from typing import Any, Literal, Self

from pydantic import model_serializer, model_validator

from fpharness.settings import Count, Fixed, Positive, Settings, Share

_PRETRAINED_KEYS = ("arch", "pretrained", "revision", "dropout")
_TRANSFORMER_ONLY = ("decoder_layers", "pre_norm", "attention_dropout", "activation_dropout")


class ModelSettings(Settings):
    """The defaults give GNMT v2 as published."""

    arch: str = "gnmt"
    pretrained: str | None = None
    revision: str | None = None
    hidden_size: Count = 1024
    layers: Count = 4
    dropout: Fixed[Share] = 0.2  # every rate draws the same random numbers, so arms that differ in it stay paired
    attention: Literal["additive", "dot"] = "additive"
    tie_classifier: bool = False
    embedding_scale: Positive = 1.0
    first_residual: Literal[2, 3] = 3
    output_layer: bool = False
    shortcuts: bool = False
    heads: Count = 4
    feed_forward: Count | None = None
    decoder_layers: Count | None = None
    pre_norm: bool = False
    aligned_init: bool | None = None
    attention_dropout: Share = 0.0
    activation_dropout: Share = 0.0
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)

    @property
    def is_users_class(self) -> bool:
        return self.arch not in ("gnmt", "transformer", "pretrained")

    @property
    def decoder_depth(self) -> int:
        return self.decoder_layers or self.layers

    @property
    def how_to_shrink(self) -> str:
        if self.pretrained:
            return "Choose a smaller model."
        return "Lower model.hidden_size, model.layers or tokenizer.vocab_size."

    def parameter_count(self, vocab_size: int) -> int:
        """Count the parameters without building the model. For a user's class, count only the embedding."""
        if self.pretrained:
            return 0  # not known until its config has been read
        size, layers = self.hidden_size, self.layers
        count = vocab_size * size
        if self.arch == "transformer":
            inner = self.feed_forward or 4 * size
            attention, feed_forward, norm = 4 * size * (size + 1), (2 * size + 1) * inner + size, 2 * size
            count += layers * (attention + feed_forward + 2 * norm) + 2 * norm * self.pre_norm
            count += self.decoder_depth * (2 * attention + feed_forward + 3 * norm)
        elif self.arch == "gnmt":
            lstm, double_input_lstm = (4 * size * (inputs + size + 2) for inputs in (size, 2 * size))
            count += (layers + 1) * lstm + layers * double_input_lstm
            count += (2 + self.shortcuts) * size * size + (2 * size + 1) * (self.attention == "additive")
            count += size * (2 * size + 3) * self.output_layer + vocab_size * (1 + size * (not self.tie_classifier))
        return count

    @model_validator(mode="before")
    @classmethod
    def _check_pretrained(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if values.get("pretrained") is None:
            if values.get("arch") == "pretrained" or values.get("revision"):
                raise ValueError("no pretrained model is named. Add --pretrained NAME_OR_FOLDER")
            return values
        if not values["pretrained"]:
            raise ValueError("--pretrained is empty. Give a model's name on the Hugging Face Hub, or its folder")
        values = {"arch": "pretrained"} | values
        other = ["arch"] if values["arch"] != "pretrained" else [key for key in values if key not in _PRETRAINED_KEYS]
        if other:
            raise ValueError(f"model.{other[0]} cannot be set, because a pretrained model has its own shape")
        return values

    @model_serializer(mode="wrap")
    def _drop_unused_keys(self, dump: Any) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key in _PRETRAINED_KEYS or not self.pretrained}

    @model_validator(mode="after")
    def _check_architecture(self) -> Self:
        if self.is_users_class and not re.fullmatch(r".+:\w+", self.arch):
            raise ValueError(
                f"model.arch is gnmt, transformer, or a class as in my_model.py:MyModel, not {self.arch!r}"
            )
        if self.arch == "gnmt" and self.layers < 2:
            raise ValueError("GNMT needs model.layers of at least 2")
        if self.arch == "transformer" and self.hidden_size % self.heads:
            raise ValueError(f"model.hidden_size must be a multiple of model.heads, which is {self.heads}")
        chosen = [key for key in _TRANSFORMER_ONLY if getattr(self, key)]
        if chosen and self.arch != "transformer":
            raise ValueError(f'model.{chosen[0]} is only for model.arch = "transformer"')
        if self.aligned_init and not (self.arch == "transformer" and self.pre_norm):
            raise ValueError("model.aligned_init is for a Transformer with model.pre_norm. Set it to false")
        if self.options and not self.is_users_class:
            raise ValueError("model.options is only for a model class of your own")
        return self
