"""The input of every reader, which is an open file with its options, and the types that readers yield."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from io import BufferedReader
from typing import Any, NamedTuple

from fpharness.errors import InputError
from fpharness.observer import SILENT
from fpharness.translation.data.columns.labels import label_of
from fpharness.translation.data.formats.files import ARROW, PARQUET, require_text
from fpharness.translation.data.formats.parsers.xml_stream import root_of
from fpharness.translation.data.settings import DataSettings
from fpharness.translation.data.text import clean, preview, read_lines

HEAD_ROWS = 200  # this many rows decide a table's separator and header

Note = Callable[[str], None]
Span = tuple[int, int]  # the start and end of a subtitle cue, in milliseconds
Cells = tuple[int, list[str]]  # a line number and that row's cells
# A line number and its record, which is None for a blank line. A JSON list becomes a record with the keys 0, 1, 2, ...
Keyed = tuple[int, Mapping[Any, Any] | None]
_TABBED_LINE = re.compile(r"(?![<{\[#]|msg|WEBVTT)[^\r\n\t]*\t[^\r\n]*\S")  # the lookahead rules out other formats


class Sentence(NamedTuple):
    line: int
    text: str
    document: str = ""
    id: str = ""
    span: Span | None = None


class Row(NamedTuple):
    line: int
    source: str
    target: str
    fault: str | None = None  # why the row cannot be split into a source and a target


def without_blank_end(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield the rows, except for blank ones at the end of the file."""
    first_blank, blanks = 0, 0
    for row in rows:
        if not (row.source or row.target or row.fault):
            first_blank, blanks = first_blank if blanks else row.line, blanks + 1
            continue
        if blanks:
            yield from (Row(first_blank + i, "", "") for i in range(blanks))
            blanks = 0
        yield row


class Directions:
    """Remembers each file's column names, to refuse a corpus whose files have the languages in opposite orders."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], str] = {}

    def check(self, name: str, source: str, target: str) -> None:
        source, target = clean(source).casefold(), clean(target).casefold()
        languages = [label.language if (label := label_of(side)) else None for side in (source, target)]
        if languages[0] and languages[1] and languages[0] != languages[1]:
            source, target = languages[0], languages[1]
        if source != target and (other := self._seen.get((target, source))):
            raise InputError(
                f"{name} has {source} before {target}, and {other} has them the other way round. "
                f"Say which is the source, as in --set data.columns={source},{target}."
            )
        self._seen[source, target] = name


@dataclass(frozen=True)
class Reading:
    """The settings for reading a file, and a ``note`` function that tells the user what was read."""

    settings: DataSettings
    note: Note
    directions: Directions = field(default_factory=Directions)
    # If True, read as release 2 did, so that its runs can resume. That release did not support nested pairs or gettext.
    # It read a file with one language as plain lines, even if the file was JSON, CSV or subtitles.
    as_second_release: bool = False
    # This advice is shown if a source or target file turns out to hold both languages. Each command can set its own,
    # because the commands have different options.
    for_both_sides: str = "Give a file with both sides as --train, --val or --test"

    def changed(self, **settings: Any) -> "Reading":
        return replace(self, settings=self.settings.model_copy(update=settings))

    def for_trial(self) -> "Reading":
        """Return a silent copy, for testing whether a sheet or an archive's member holds pairs."""
        return replace(self.changed(format=None), note=SILENT.note, directions=Directions())


@dataclass
class OpenFile:
    name: str
    stream: BufferedReader
    stack: ExitStack  # closes whatever a parser opens, when the file has been read
    reading: Reading
    kind: str  # the file's suffix. For a table, data.format overrides it
    is_target: bool = False  # for a file with one language, whether that is the target language

    @property
    def settings(self) -> DataSettings:
        return self.reading.settings

    @cached_property
    def start(self) -> str:
        """The start of the text. Raises an error for a known binary format, such as PDF."""
        require_text(self.stream, self.name)
        return preview(self.stream, self.settings.encoding)

    @cached_property
    def root(self) -> str | None:
        """The name of the XML or SGML element that the text starts with."""
        return root_of(self.start)

    def lines(self) -> Iterator[str]:
        return read_lines(self.stream, self.name, self.settings.encoding)

    def note(self, message: str) -> None:
        self.reading.note(f"{self.name}: {message}")

    def is_arrow(self) -> bool:
        return self.stream.peek().startswith((PARQUET, ARROW))

    def is_plain_tsv(self) -> bool:
        return self.kind in ("tsv", "txt") and bool(_TABBED_LINE.match(self.start))

    def unknown_xml(self) -> InputError:
        return InputError(
            f"{self.name} is XML of a kind that cannot be read{f' (<{self.root}>)' if self.root else ''}. Export it as "
            "TMX, XLIFF or text. From OPUS, take the Moses or the TMX download."
        )
