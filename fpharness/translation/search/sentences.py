"""Splits a line into sentences, and joins them again. The sentencex library splits only where it is sure."""

from collections.abc import Iterable

import sentencex

_FULL_WIDTH_ENDS = tuple("。！？」』）")


def split_sentences(line: str, language: str | None) -> list[str]:
    """Split at the sentence punctuation of any writing system. ``language`` only chooses the known abbreviations."""
    return [sentence.strip() for sentence in sentencex.segment(language or "en", line) if sentence.strip()]


def count_sentences(line: str, language: str | None) -> int:
    # If the language is unknown, we try the German rules too, since many languages write dates like "3. Mai". Those
    # rules need capital letters.
    languages = [language] if language or line.islower() else ["en", "de"]
    return min(len(split_sentences(line, rules)) for rules in languages)


def join_sentences(sentences: Iterable[str]) -> str:
    return "".join(text if text.endswith(_FULL_WIDTH_ENDS) else f"{text} " for text in sentences if text).rstrip()
