"""The ``[data]`` and ``[tokenizer]`` sections of a recipe."""

import io
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fpharness.settings import Count, Fixed, Free, Inert, Positive, Settings, Unpairs

SPLITS = ("train", "val", "test")
FILE_KEYS = tuple(split + side for split in SPLITS for side in ("", "_src", "_tgt"))


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _comma_separated(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [int(part) if part.strip().isdecimal() else part.strip() for part in value.split(",")]


def _entries(value: Any) -> Any:
    """Accept a single value or a comma-separated string, as well as a list."""
    return value.split(",") if isinstance(value, str) else [value] if isinstance(value, int | float) else value


Files = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Tags = Annotated[tuple[str, ...], BeforeValidator(_entries)]
Weights = Annotated[tuple[Annotated[Positive, Field(le=1000)], ...], BeforeValidator(_entries)]


class Download(Settings):
    name: str  # the name that the recipe's file lists use, and its path inside a data folder
    url: Annotated[str, Field(pattern="^https?://")]
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None


class DataSettings(Settings):
    """The ``[data]`` section. A resume may change how the files are found and read, if the pairs stay the same."""

    synthetic: Free[bool] = False
    train: Free[Files] = ()
    train_src: Free[Files] = ()
    train_tgt: Free[Files] = ()
    val: Free[Files] = ()
    val_src: Free[Files] = ()
    val_tgt: Free[Files] = ()
    test: Free[Files] = ()
    test_src: Free[Files] = ()
    test_tgt: Free[Files] = ()
    train_weights: Fixed[Unpairs[Weights]] = ()  # like the tags below, either empty or one entry per corpus
    train_tags: Fixed[Tags] = ()
    val_tags: Fixed[Tags] = ()
    test_tags: Fixed[Tags] = ()
    dir: Inert[str | None] = None
    downloads: Inert[tuple[Download, ...]] = ()
    encoding: Free[str | None] = None
    format: Free[Literal["tsv", "csv", "jsonl", "text"] | None] = None  # "text" is for files with one language
    header: Free[bool | None] = None
    quoting: Free[bool | None] = None
    columns: Free[Annotated[tuple[Count | str, Count | str], BeforeValidator(_comma_separated)] | None] = None
    max_chars: Free[Count] = 2000
    latin1_only: Free[bool] = False
    drop_duplicates: Free[bool] = False
    drop_copies: Free[bool] = False
    drop_length_ratios: Free[bool] = False
    drop_markup: Free[bool] = False
    drop_mojibake: Free[bool] = False
    drop_tokenized: Free[bool] = False
    drop_subwords: Free[bool] = False
    drop_misaligned: Free[bool] = False
    holdout: Fixed[Count] = 1000
    source_prefix: Fixed[Unpairs[str | None]] = None

    def files(self, split: str) -> tuple[tuple[str, ...], ...]:
        """Return three lists of a split's files: those with both sides, the sources, and the targets."""
        return tuple(getattr(self, split + side) for side in ("", "_src", "_tgt"))

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding=name or "utf-8")
        except LookupError:
            raise ValueError("must be a text encoding, such as utf-8, cp1252 or latin-1") from None
        return name

    @model_validator(mode="after")
    def _sides_match(self) -> Self:
        for split in SPLITS:
            _, sources, targets = self.files(split)
            if len(sources) != len(targets):
                raise ValueError(
                    f"there are {len(sources)} source and {len(targets)} target files for {split}. Give --{split}-src "
                    f"and --{split}-tgt together, or --{split} for one file that holds both sides"
                )
        return self

    @model_validator(mode="after")
    def _one_for_each_corpus(self) -> Self:
        for key in ("train_weights", *(f"{split}_tags" for split in SPLITS)):
            split, entries = key.partition("_")[0], getattr(self, key)
            corpora = sum(map(len, self.files(split)[:2])) or int(self.synthetic)
            if entries and len(entries) != corpora:
                raise ValueError(
                    f"data.{key} needs one entry for each {split} corpus. It has {len(entries)}, and the recipe names "
                    f"{corpora}. Those of data.{split} come first, and then those of data.{split}_src"
                )
        return self


class TokenizerSettings(Settings):
    vocab_size: Count = 8000
    model: str | None = None
    lowercase: bool = False
    sample_pairs: Count = 100_000
    source_language: str | None = None
    target_language: str | None = None
