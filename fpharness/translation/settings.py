"""The ``[search]`` and ``[score]`` sections of a recipe."""

from typing import Literal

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
    split_sentences: bool | None = None  # unset, these two stay out of recipe.toml, which release 0.1 can then read
    source_language: str | None = None


class ScoreSettings(Settings):
    tokenize: Literal["13a", "intl", "zh", "char", "none"] = "13a"
    metrics: tuple[Literal["bleu_moses_lc", "bleu_intl_lc"], ...] = ()
    language: str = "de"
