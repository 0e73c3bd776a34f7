"""The sentences of a line, by sentencex, which would rather miss a boundary than cut a sentence in two."""

from collections.abc import Iterable

import sentencex

_FULL_WIDTH_ENDS = tuple("。！？」』）")


def split_sentences(line: str, language: str | None) -> list[str]:
    """Every script's sentence ends are known in any language, which only chooses the abbreviations."""
    return [sentence.strip() for sentence in sentencex.segment(language or "en", line) if sentence.strip()]


def count_sentences(line: str, language: str | None) -> int:
    """Without a language, German rules must agree too, as many languages write "3. Mai". Those need capitals."""
    languages = [language] if language or line.islower() else ["en", "de"]
    return min(len(split_sentences(line, rules)) for rules in languages)


def join_sentences(sentences: Iterable[str]) -> str:
    return "".join(text if text.endswith(_FULL_WIDTH_ENDS) else f"{text} " for text in sentences if text).rstrip()
