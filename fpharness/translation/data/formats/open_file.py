"""An open corpus file, and the tests that recognize its format from its first bytes and its suffix."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from io import BufferedReader

from fpharness.translation.data.formats import files
from fpharness.translation.data.formats.parsers import json_records, po, subtitles, tagged
from fpharness.translation.data.formats.parsers.bitext_xml import BITEXTS, Bitext
from fpharness.translation.data.formats.parsers.xml_stream import root_of
from fpharness.translation.data.formats.rows import Reading
from fpharness.translation.data.text import preview, read_lines

UNSUPPORTED = {  # by suffix, the formats to convert the file to
    **dict.fromkeys(("ass", "ssa", "sbv"), "SRT or WebVTT"),
    **dict.fromkeys(("yaml", "yml", "toml", "properties", "strings"), "JSON or CSV"),
}
_TABBED_LINE = re.compile(r"(?![<{\[#]|msg|WEBVTT)[^\r\n\t]*\t[^\r\n]*\S")  # the lookahead is how other formats begin


@dataclass
class OpenFile:
    name: str
    stream: BufferedReader
    reading: Reading
    kind: str  # the file's suffix. For a table, data.format overrides it
    is_target: bool = False  # for a side, which of the two it is
    tabs_only: bool = False  # for a table, whether commas and other separators are ruled out

    @cached_property
    def start(self) -> str:
        """The start of the text. Raises an error for a known binary format, such as PDF."""
        files.require_text(self.stream, self.name)
        return preview(self.stream, self.reading.settings.encoding)

    @cached_property
    def root(self) -> str | None:
        """The name of the XML or SGML element that the text starts with."""
        return root_of(self.start)

    @property
    def bitext(self) -> Bitext:
        return BITEXTS[self.root]

    def lines(self) -> Iterator[str]:
        return read_lines(self.stream, self.name, self.reading.settings.encoding)

    def is_arrow(self) -> bool:
        return self.stream.peek().startswith((files.PARQUET, files.ARROW))

    def is_workbook(self) -> bool:
        return self.stream.peek().startswith(files.ZIP)

    def is_plain_tsv(self) -> bool:
        return self.kind in ("tsv", "txt") and bool(_TABBED_LINE.match(self.start))

    def is_wmt_xml(self) -> bool:
        return self.root == "dataset"

    def is_bitext_xml(self) -> bool:
        return self.root in BITEXTS

    def is_sgml(self) -> bool:
        return self.root in tagged.SGML_ROOTS

    def is_sgml_fragment(self) -> bool:
        return self.root in ("doc", "seg", "p") and bool(tagged.SEGMENT.search(self.start))

    def is_iwslt_text(self) -> bool:
        return self.root in tagged.TALK_ROOTS or (self.root is not None and ".tags." in self.name)

    def declares_xml(self) -> bool:
        return self.start.startswith("<?xml")

    def is_markup(self) -> bool:
        return self.start.startswith("<!DOCTYPE") or (self.root is not None and self.kind in ("xml", "html", "htm"))

    def is_forced_text(self) -> bool:
        return self.reading.settings.format == "text" or self.reading.as_second_release

    def is_subtitles(self) -> bool:
        return not self.reading.as_second_release and subtitles.is_subtitles(self.start, self.kind)

    def is_gettext(self) -> bool:
        return not self.reading.as_second_release and po.is_po(self.start, self.kind)

    def is_unsupported(self) -> bool:
        return self.kind in UNSUPPORTED

    def is_json_table(self) -> bool:
        if self.kind in json_records.SUFFIXES:
            return bool(self.start)
        looks_like_json = json_records.OBJECT.match(self.start) or json_records.ARRAY.match(self.start)
        return bool(looks_like_json) and not self.reading.settings.format

    def is_json_side(self) -> bool:
        return json_records.is_side(self.start, self.kind)
