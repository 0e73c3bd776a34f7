"""The ``[search]`` and ``[score]`` sections of a recipe, and the options of sampling."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from fpharness.errors import InputError
from fpharness.settings import Count, NotNegative, Settings


class SearchSettings(Settings):
    beam_size: Count = 5
    batch_size: Count = 128
    length_penalty: NotNegative = 0.6
    length_offset: NotNegative = 5.0
    coverage_penalty: NotNegative = 0.1
    max_length: Count = 300
    max_length_ratio: NotNegative = 2.0  # 0 leaves only the fixed limit
    max_source_length: Count = 250
    split_sentences: bool = False
    source_language: str | None = None
    extra_tags: tuple[str, ...] | None = None  # the tags that the model knows besides data.train_tags
    spare_tokens: Count = 10  # added to the limit from max_length_ratio, which alone is too tight for a short source


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    seed: int = 1

    def __post_init__(self) -> None:
        if not 1e-6 <= self.temperature <= 1e6:
            raise InputError(
                f"The temperature must be from 1e-6 to 1e6, not {self.temperature}. For greedy search, use a beam of 1."
            )
        if self.top_k is not None and not (isinstance(self.top_k, int) and self.top_k >= 1):
            raise InputError(f"Top-k must be an integer of 1 or more, not {self.top_k}. Omit it to allow all tokens.")
        if not (isinstance(self.seed, int) and self.seed >= 0):
            raise InputError(f"The seed must be an integer of 0 or more, not {self.seed}.")

    @classmethod
    def chosen(cls, sample: bool, temperature: float | None, top_k: int | None, seed: int | None) -> "Sampling | None":
        """Return the settings for sampling, or None for a beam search. An option that was left out is None."""
        options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "seed": seed}
        given = {name: value for name, value in options.items() if value is not None}
        if given and not sample:
            flag = f"--{next(iter(given)).replace('_', '-')}"
            raise InputError(f"{flag} has no effect on a beam search. Add --sample (in Python, sample=True).")
        return cls(**given) if sample else None


def _metric_names(value: Any) -> Any:
    """Accept a comma-separated string as well as a list. Names are lowercased, so that chrF++ is accepted too."""
    names = value.split(",") if isinstance(value, str) else value
    return [str(name).strip().lower() for name in names] if isinstance(names, list | tuple) else names


class ScoreSettings(Settings):
    tokenize: Literal[
        "13a", "intl", "zh", "char", "none", "ja-mecab", "ko-mecab", "spm", "flores101", "flores200", "spBLEU-1K"
    ] = "13a"
    metrics: Annotated[
        tuple[Literal["chrf++", "bleu_moses_lc", "bleu_intl_lc", "bleu_moses_split"], ...],
        BeforeValidator(_metric_names),
    ] = ()
    language: str = "de"
