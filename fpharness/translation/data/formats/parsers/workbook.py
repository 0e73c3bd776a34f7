"""Parse xlsx. Even openpyxl's read-only mode keeps all strings in memory, so we feed its parsers row by row."""

import re
import tempfile
import warnings
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from fpharness.errors import InputError, abridge
from fpharness.extras import require
from fpharness.storage import cache_folder
from fpharness.translation.data.formats.files import split_member, suffix_of
from fpharness.translation.data.formats.limits import MAX_RECORD_SIZE, Meter, too_large
from fpharness.translation.data.formats.parsers.xml_stream import elements
from fpharness.translation.data.formats.reading import Cells, OpenFile

_READ_WHOLE = re.compile(r"\[Content_Types\]\.xml|workbook[^/]*$")  # the parts that openpyxl does not stream


class _SharedStrings:
    """The workbook's table of shared strings, stored in a temporary file."""

    def __init__(self, file: IO[bytes], meter: Meter) -> None:
        self._file = file
        self._meter = meter  # limits a row's size, since a row can refer to one long string thousands of times
        self._ends = array("Q", [0])

    def append(self, text: str) -> None:
        self._ends.append(self._ends[-1] + self._file.write(text.encode()))

    def __getitem__(self, index: int) -> str:
        size = self._ends[index + 1] - self._ends[index]
        self._meter.add(size)
        self._file.seek(self._ends[index])
        return self._file.read(size).decode()


class Workbook:
    MAX_ROWS = 2**20

    def __init__(self, file: OpenFile) -> None:
        require(f"Reading {file.name}", "openpyxl")
        from openpyxl.reader.excel import ExcelReader
        from openpyxl.xml.constants import SHARED_STRINGS

        self._name = file.name
        self._meter = Meter(file.name)
        spool = file.stack.enter_context(tempfile.TemporaryFile(dir=cache_folder("spool")))  # noqa: SIM115
        self._strings = _SharedStrings(spool, self._meter)
        with self._explaining(), warnings.catch_warnings(action="ignore"):
            reader = ExcelReader(file.stream, read_only=True, keep_links=False)
            self._archive = file.stack.enter_context(reader.archive)
            for info in self._archive.infolist():
                if _READ_WHOLE.search(info.filename) and info.file_size > MAX_RECORD_SIZE:
                    raise too_large(f"{file.name}, in {info.filename}")
            reader.read_manifest()
            reader.read_workbook()
            sheets = [(sheet, link) for sheet, link in reader.parser.find_sheets() if link.Type.endswith("/worksheet")]
            self.sheets: dict[str, str] = {sheet.name: link.target for sheet, link in sheets}
            self.visible: list[str] = [sheet.name for sheet, _ in sheets if sheet.state in (None, "visible")]
            if part := reader.package.find(SHARED_STRINGS):
                for item in self._elements(part.PartName[1:], "si"):
                    # Take only the text elements, which leaves out rPh, the phonetic guide to kanji.
                    runs = (*item.findall("{*}t"), *item.findall("{*}r/{*}t"))
                    self._strings.append("".join(run.text or "" for run in runs))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, SyntaxError, zlib.error):
            raise InputError(
                f"{self._name} is not a valid xlsx workbook. Save it again, or unpack it if it is an archive."
            ) from None

    def _elements(self, part: str, tag: str) -> Iterator[Any]:
        with self._archive.open(part) as stream:
            yield from elements(self._name, stream, tag)

    def named_sheet(self) -> str | None:
        """Return the sheet that the file's name asks for, as in ``book.xlsx::Sheet2``, if any."""
        path, member = split_member(self._name)
        if not member or suffix_of(member) == "xlsx":
            return None
        if member not in self.sheets:
            raise InputError(f"{path} has no sheet {member}. It has {abridge(list(self.sheets), 8)}.")
        return member

    def records(self, sheet: str) -> Iterator[Cells]:
        """Yield a sheet's rows, each up to its last value. A formula gives its stored result, and an error a blank."""
        from openpyxl.utils.escape import unescape
        from openpyxl.worksheet._reader import WorkSheetParser

        parser = WorkSheetParser(None, self._strings, data_only=True)
        with self._explaining():
            for element in self._elements(self.sheets[sheet], "row"):
                self._meter.restart(f"{self._name}, line {element.get('r')}")
                number, cells = parser.parse_row(element)
                parser.row_dimensions.clear()
                values = {c["column"]: c["value"] for c in cells if c["value"] is not None and c["data_type"] != "e"}
                texts = [unescape(str(values.get(column, ""))) for column in range(1, max(values, default=0) + 1)]
                # An escaped emoji is two surrogates, which the round trip joins into one character.
                yield number, [text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for text in texts]
