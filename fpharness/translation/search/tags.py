"""The tags that a model reads before a source, such as ``<de>`` for the target language."""

import re
from collections.abc import Iterable, Sequence

from fpharness.errors import InputError, abridge
from fpharness.translation.data.text import clean
from fpharness.translation.data.tokenizers.base import BaseTokenizer

_BRACKETED = re.compile(r"([^\w\s]+|_+)[\w:.=-]+?([^\w\s]+|_+)")  # as in <de>, >>deu<< and __de__


def _brackets(word: str) -> tuple[str, ...] | None:
    return match.groups() if (match := _BRACKETED.fullmatch(word)) else None


class Tags:
    """The tags that one model knows. An empty string among them means that the model also accepts untagged sources."""

    def __init__(self, tags: Iterable[str]) -> None:
        cleaned = dict.fromkeys(map(clean, tags))
        self.known = [tag for tag in cleaned if tag]
        self.required = bool(self.known) and "" not in cleaned
        self._longest_first = sorted(self.known, key=len, reverse=True)
        self._brackets = {_brackets(tag.split()[0]) for tag in self.known} - {None}

    @classmethod
    def of_model(cls, tags: Sequence[str], tokenizer: BaseTokenizer) -> "Tags":
        """Return the recipe's ``tags``.

        If there are none, and there is no source prefix, return a multilingual Marian model's language tags.
        """
        return cls(tags if tags or tokenizer.source_prefix else ["", *tokenizer.language_tags])

    def of_lines(self, lines: Iterable[str]) -> list[str]:
        return [self.split(clean(line))[0] for line in lines]

    def split(self, line: str) -> tuple[str, str]:
        """Split a cleaned line into its tag and the rest. The tag is empty if the line starts with no known tag."""
        for tag in self._longest_first:
            rest = line[len(tag) :]
            if line.startswith(tag) and not (tag[-1].isalnum() and rest[:1].strip()):
                return tag, rest.strip()
        return "", line

    def check(self, lines: Iterable[str], first_line: int = 1) -> None:
        """Raise if a cleaned line lacks a required tag, or starts with an unknown tag.

        A word counts as a tag if it has the same brackets as a known one, such as ``<fr>`` when ``<de>`` is known.
        """
        for number, line in enumerate(lines, first_line):
            if not line or self.split(line)[0]:
                continue
            word = line.partition(" ")[0]
            if (unknown := _brackets(word) in self._brackets) or self.required:
                raise InputError(
                    f"Line {number} {f'starts with the unknown tag {word}' if unknown else 'has no tag'}. Start each "
                    f"line with one of the model's tags and a space{'' if self.required else ', or with no tag'}: "
                    f"{abridge(self.known, 20)}."
                )
