"""Parse JSON Lines, and JSON documents that hold a list of records. Both are streamed."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import ijson
import numpy as np

from fpharness.errors import InputError
from fpharness.translation.data.formats.limits import MAX_DEPTH, Meter, too_deep
from fpharness.translation.data.formats.reading import Keyed, OpenFile
from fpharness.translation.data.text import clean, decode, undecodable

SUFFIXES = ("jsonl", "ndjson", "json")
OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:')
_ARRAY = re.compile(r'\[\s*(\{\s*"[^"]*"\s*:|\[\s*")')
_STRINGS = re.compile(r'\[\s*"')
_OPENINGS = ("start_map", "start_array")
_DEPTH = 3  # the fields of nested objects become columns, down to this depth
_DECODER = json.JSONDecoder(strict=False)  # json.loads would build a decoder for each line
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as int8, +1 for an opening bracket and -1 for a closing one
_NO_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class Records(NamedTuple):
    description: str
    records: Iterator[Keyed]
    within: str = ""  # the key of the list that holds the records


class _Nesting:
    """Limits the nesting depth of streamed JSON. ijson has no such limit, and needs memory quadratic in the depth."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._depth = 0
        self._in_string = 0
        self._escape = b""

    def check(self, piece: bytes) -> None:
        plain = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        parts = plain.split(b'"')
        steps = b"".join(parts[self._in_string :: 2]).translate(_STEPS, _NO_BRACKETS)
        depths = self._depth + np.frombuffer(b"\0" + steps, np.int8).cumsum()
        if depths.max() > MAX_DEPTH:
            raise too_deep(self._where)
        self._depth = max(0, depths[-1])
        self._in_string = (self._in_string + len(parts) - 1) % 2
        self._escape = b"\\" if plain.endswith(b"\\") else b""


def fields_of(record: Any, depth: int = 0) -> dict[Any, Any]:
    """Return a record's fields, followed by its nested fields under names such as ``source.text``."""
    if isinstance(record, list):
        return dict(enumerate(record))
    if not isinstance(record, dict):
        return {} if record is None else {"text": record}
    if isinstance(sides := record.get("translation") or record.get("translations"), dict):
        languages, texts = sides.get("language"), sides.get("translation")
        if isinstance(languages, list) and isinstance(texts, list):  # Hugging Face's TranslationVariableLanguages
            return dict(zip(map(str, languages), texts, strict=False))
        if "translation" in record:  # Hugging Face's Translation
            return sides
    nested = [(key, value) for key, value in record.items() if isinstance(value, dict) and depth < _DEPTH]
    return record | {
        f"{key}.{name}": item for key, value in nested for name, item in fields_of(value, depth + 1).items()
    }


def _parsed(line: str) -> Any:
    try:
        return _DECODER.decode(line.strip())
    except (ValueError, RecursionError):
        return None


def line_records(name: str, lines: Iterable[str]) -> Iterator[Keyed]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_DEPTH and line.count("[") + line.count("{") > MAX_DEPTH:
            _Nesting(f"{name}, line {number}").check(line.encode())
        if isinstance(record := _parsed(line), dict | list | str) or line.strip() == "null":
            yield number, fields_of(record)
        elif clean(line):
            raise InputError(
                f"{name}, line {number}: this is not a whole JSON object. Remove any comment or code fence. "
                "JSON Lines has one object per line, with no comma after it."
            )
        else:
            yield number, None


def _opens_record(prefix: str, event: str) -> bool:
    return event in _OPENINGS and prefix.rpartition(".")[2] == "item"


def _place_of_records(file: OpenFile, first_line: str) -> str | None:
    """Return the ijson prefix of the document's records, or None for JSON Lines."""
    place = None
    with suppress(ijson.JSONError, UnicodeError):
        _Nesting(file.name).check(start := file.start.encode())
        for prefix, event, _ in ijson.parse(io.BytesIO(start)):
            if _opens_record(prefix, event) and not (place and prefix.startswith(place)):
                if place:  # a second list, so the whole document is the record
                    return ""
                place = prefix
    if place:
        return place
    return "" if first_line.strip() in ("{", "[", "[]") else None  # objects one after another, as jq prints them


def is_table(file: OpenFile) -> bool:
    if file.kind in SUFFIXES:
        return bool(file.start)
    return bool(OBJECT.match(file.start) or _ARRAY.match(file.start)) and not file.settings.format


def is_side(file: OpenFile) -> bool:
    """Return True if a file with one language is JSON.

    A sentence can start with a bracket too. So unless the suffix says JSON, the start of the file must parse.
    """
    start = file.start
    if file.kind in SUFFIXES:  # accept comments and code fences here, so that the parser can report them
        return start.startswith(("[", "{", '"', "null", "//", "/*", "```"))
    if not (OBJECT.match(start) or _ARRAY.match(start) or _STRINGS.match(start)):
        return False
    try:
        ijson.basic_parse_coro(ijson.sendable_list(), multiple_values=True).send(start.encode(errors="replace"))
    except ijson.JSONError:
        return False
    return True


def _only_list(name: str, events: Iterable[tuple[str, str, Any]], place: str) -> Iterator[tuple[str, str, Any]]:
    """Yield the parser's events, and raise an error if a second list of records appears outside ``place``."""
    for prefix, event, value in events:
        if not prefix.startswith(place) and _opens_record(prefix, event):
            lists = " and ".join(repr(each.removesuffix(".item")) for each in (place, prefix))
            raise InputError(f"{name} holds several lists, {lists}. Save the one with the pairs as a file of its own.")
        yield prefix, event, value


def _document_records(file: OpenFile, place: str) -> Iterator[Keyed]:
    """Yield the records of a JSON document, numbered from 1. The document may be one line of any length."""
    name, pieces, number = file.name, decode(file.stream, file.settings.encoding), 0
    nesting, meter = _Nesting(name), Meter(f"{name}, item 1")

    def read(size: int) -> bytes:
        if size == 0:  # ijson reads zero bytes only to learn whether the stream gives bytes or text
            return b""
        piece = next(pieces, "").encode()
        meter.add(len(piece))
        nesting.check(piece)
        return piece

    utf8 = SimpleNamespace(read=read)
    source = _only_list(name, ijson.parse(utf8), place) if "." in place else utf8
    try:
        for number, record in enumerate(ijson.items(source, place, use_float=True, multiple_values=True), 1):
            meter.restart(f"{name}, item {number + 1}")
            yield number, fields_of(record)
    except ijson.JSONError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise InputError(
            f"{name} is not valid JSON after item {number} ({cause}). Fix it, or fetch it again."
        ) from None
    except UnicodeError as error:
        raise undecodable(f"{name}, after item {number}", error) from None


def records_of(file: OpenFile, one_side: bool = False) -> Records:
    """Return the records of JSON in any layout. With ``one_side``, each string in an array is a record too."""
    first, *others = re.split(r"[\r\n]+", file.start.strip(), maxsplit=1)
    several_values = others and _parsed(first) is not None
    # Treat the file as JSON Lines even if the object on its first line is invalid.
    several_objects = others and first.startswith("{") and first.rstrip().endswith("}")
    place = None if several_values or several_objects else _place_of_records(file, first)
    if one_side and not place and not several_values:
        place = {"[": "item", "{": ""}.get(file.start[:1])
    if place is None or (file.kind == "jsonl" and OBJECT.match(first)):
        return Records("JSON Lines", line_records(file.name, file.lines()))
    within = place.removesuffix("item").removesuffix(".")
    return Records("JSON (line numbers count its items)", _document_records(file, place), within)
