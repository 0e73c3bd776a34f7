"""An open corpus file, with what a reader needs to recognize its format and to parse it."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from io import BufferedReader

from fpharness.errors import InputError
from fpharness.translation.data.formats.files import ARROW, PARQUET, require_text
from fpharness.translation.data.formats.parsers.xml_stream import root_of
from fpharness.translation.data.formats.rows import Reading
from fpharness.translation.data.settings import DataSettings
from fpharness.translation.data.text import preview, read_lines

_TABBED_LINE = re.compile(r"(?![<{\[#]|msg|WEBVTT)[^\r\n\t]*\t[^\r\n]*\S")  # the lookahead rules out other formats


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
