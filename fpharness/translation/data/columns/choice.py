"""Choose a table's source and target columns, by their names and their contents."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import shorten

from fpharness.errors import InputError
from fpharness.translation.data.columns.contents import CODES, CONSTANT, NOTHING, Contents
from fpharness.translation.data.columns.labels import find_named, label_of, names_text
from fpharness.translation.data.text import clean

_SHOWN = 12  # the most columns that a message lists


class SeveralChoicesError(InputError):
    """The file holds pairs, but it can be read in several ways, and the user must choose one."""


@dataclass(frozen=True)
class Columns:
    """A table's column names and a sample of each column's contents."""

    file: str
    names: list[str]  # empty if there is no header
    contents: list[Contents]

    def name(self, index: int) -> str:
        return clean(self.names[index]) if index < len(self.names) else ""

    def title(self, index: int) -> str:
        return f"column {index + 1}" + (f" ({self.name(index)})" if self.name(index) else "")

    def holding(self, index: int) -> str:
        """Describe what a column holds, for a message."""
        column = self.contents[index]
        if column.kind == CODES and column.distinct > 1:
            return "several languages"
        return column.kind or "other text"

    def listing(self) -> str:
        """Return a line about each column, with an example, for a message."""

        def line(index: int, column: Contents) -> str:
            cell = column.cells[0]
            example = shorten(cell, 60, placeholder="...") if " " in cell else cell[:60]
            return f"\n  {self.title(index)}: {f'{column.kind}, such as ' if column.kind else ''}{example!r}"

        lines = [line(index, column) for index, column in enumerate(self.contents) if column.cells]
        return "".join(lines[:_SHOWN]) + (f"\n  and {len(lines) - _SHOWN:,} more" if len(lines) > _SHOWN else "")

    def option(self, pair: Sequence[int]) -> str:
        """Return the ``--set`` option that would select this pair of columns."""
        names = [self.name(index) for index in pair]
        usable = all(name and "," not in name and not name.isdecimal() for name in names) and len(set(names)) > 1
        return "--set " + shlex.quote("data.columns=" + ",".join(names if usable else (str(i + 1) for i in pair)))

    def too_few(self, pair: Sequence[int], place: str = "") -> InputError:
        override = f" To take two columns as they are, add {self.option(pair)}." if len(pair) == 2 else ""
        return InputError(
            f"{self.file} does not have two columns of sentences{place}:{self.listing()}\n"
            f"If each language has its own file, use --train-src and --train-tgt.{override}"
        )

    def given(self, wanted: Sequence[int | str]) -> list[int]:
        """Return the indices of the columns that ``data.columns`` names."""
        chosen = []
        for column in wanted:
            found = [column - 1] if isinstance(column, int) else find_named(self.names, column)
            if len(found) != 1 or found[0] >= len(self.contents):
                these = "these" if self.names else "these, and no header"
                trouble = "several of that language" if len(found) > 1 else these
                raise InputError(f"data.columns names {column!r}, but {self.file} has {trouble}:{self.listing()}")
            chosen.append(found[0])
        if len(set(chosen)) < len(chosen):
            raise InputError("data.columns names the same column twice.")
        return chosen

    def choose(self) -> list[int]:
        """Return the indices of the source and the target, or raise an error if the choice is unclear.

        If the sample shows fewer than two columns of text, choose two columns by their names, or take the only two that
        are not empty. The caller then checks that later rows hold sentences.
        """
        texts = [i for i, column in enumerate(self.contents) if column.kind is None]
        if len(texts) < 2:
            filled = [i for i, column in enumerate(self.contents) if column.kind != NOTHING]
            pair = self.by_name(range(len(self.names))) or filled
            if len(pair) != 2:
                raise self.too_few(filled[:2])
            return pair
        varied = [i for i in texts if not self._is_categorical(i, texts)]
        texts = varied if len(varied) > 1 else texts
        if named := self.by_name(texts):
            return named
        texts = self._without_keys(texts)
        untranslated = [i for i, column in enumerate(self.contents) if column.kind == NOTHING and self._is_side(i)]
        if all(self._is_remark(i, texts[:2]) for i in texts[2:]) and not untranslated:
            return texts[:2]
        raise SeveralChoicesError(
            f"{self.file} has more than two columns that could be the sentences:{self.listing()}\n"
            f"Name the source and the target, as in {self.option(texts[:2])}."
        )

    def _is_side(self, index: int) -> bool:
        """Return True if the column's name is a language, or means "target"."""
        label = label_of(self.name(index))
        return bool(label and (label.language or label.role == "target")) and self.name(index).lower() != "id"

    def by_name(self, candidates: Sequence[int]) -> list[int] | None:
        """Return the columns named source and target or, failing that, the only two that are named after languages."""
        labels = {i: label for i in candidates if (label := label_of(self.name(i)))}
        sources, targets = ([i for i in labels if labels[i].role == role] for role in ("source", "target"))
        if all(len({(labels[i].language, labels[i].variety) for i in side}) == 1 for side in (sources, targets)):
            return [sources[0], targets[0]]
        languages = [i for i in labels if labels[i].language and (self.contents[i].kind is None or self._is_side(i))]
        if len(languages) != 2:
            return None
        return languages[::-1] if languages[1] in sources or targets == languages[:1] else languages

    def named_texts(self, candidates: Sequence[int]) -> list[int]:
        return [i for i in candidates if names_text(self.name(i))]

    def _is_categorical(self, index: int, texts: Sequence[int]) -> bool:
        """Return True if the column repeats a few short values, such as domains or speakers."""
        column = self.contents[index]
        most = max(self.contents[i].distinct for i in texts)
        return column.terse and 4 * column.distinct <= min(len(column.cells), most)

    def _without_keys(self, texts: list[int]) -> list[int]:
        """Drop the columns of short ids, such as ``Genesis 1:3`` or user names, if two columns of sentences remain."""

        def keys(pattern: str) -> set[int]:
            short = (i for i in texts if self.contents[i].terse and not self._is_side(i))
            return {i for i in short if all(re.fullmatch(pattern, cell) for cell in self.contents[i].cells)}

        words = keys(r"[!-~]+")  # one column of single words holds ids, but two could be a glossary
        rest = [i for i in texts if i not in keys(r".*\d.*") | (words if len(words) == 1 else set())]
        return rest if len(rest) == 2 and not any(self.contents[i].terse for i in rest) else texts

    def _is_remark(self, index: int, pair: Sequence[int]) -> bool:
        """Return True if an extra text column is too sparse, repetitive or short to be a third translation."""
        column, sides = self.contents[index], [self.contents[i] for i in pair]
        return not self._is_side(index) and (
            (column.formulaic and not any(side.formulaic for side in sides))
            or column.distinct == 1 < len(column.cells)
            or all(3 * column.distinct <= side.distinct for side in sides)
            or (column.terse and all(2 * column.size < side.size and not side.terse for side in sides))
        )

    def doubts(self, pair: Sequence[int]) -> list[int]:
        """Return the chosen columns that do not hold sentences. A table of one repeated pair is accepted."""
        kinds = [self.contents[i].kind for i in pair]
        return [] if kinds == [CONSTANT] * 2 else [i for i, kind in zip(pair, kinds, strict=True) if kind]
