"""Parse the XML formats that hold both sides: TMX, XLIFF 1.2 and 2, and WMT's test sets since 2021."""

import re
from collections.abc import Iterator
from typing import IO, Any

from fpharness.errors import InputError
from fpharness.translation.data.columns.labels import find_named
from fpharness.translation.data.formats.parsers.xml_stream import elements, tag_of
from fpharness.translation.data.formats.reading import Keyed, OpenFile, Sentence

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_CODES = {"bpt", "ept", "it", "ph", "ut", "x", "bx", "ex", "sc", "ec"}  # inline codes, which hold markup and not text
_BREAK = re.compile(r"(?i)(x-)?(lb|br|tab|linebreak|xlf:lb)|<br\b.*|\\[nt]|\s+")


def _text(element: Any) -> str:
    """Return a segment's text without its inline codes. A code that stands for a line break becomes a space."""
    if element is None:
        return ""
    parts = [element.text or ""]
    for child in element:
        if (tag := tag_of(child)) in _CODES:
            clues = (child.text, *map(child.get, ("type", "ctype", "subType", "equiv-text", "equiv")))
            parts.append(" " if any(clue and _BREAK.fullmatch(clue) for clue in clues) else "")
        elif tag and child.get("mtype") != "x-sdl-deleted":  # Trados keeps text that a reviewer deleted
            parts.append(" " if tag == "cp" else _text(child))  # cp is a control character
        parts.append(child.tail or "")
    return "".join(parts)


def tmx_records(name: str, stream: IO[bytes]) -> Iterator[Keyed]:
    """Yield each translation unit as a record keyed by language, with the source language first."""
    declared = ""
    for element in elements(name, stream, "header", "tu"):
        if tag_of(element) == "header":
            declared = element.get("srclang", "")
            continue
        record: dict[str, str] = {}
        for variant in element.iterchildren("{*}tuv"):
            if (segment := variant.find("{*}seg")) is not None:
                language = variant.get(_XML_LANG) or variant.get("lang") or ""  # TMX 1.1 uses "lang"
                record.setdefault(language.lower().replace("_", "-"), _text(segment))
        languages = list(record)
        wanted = element.get("srclang", "") if declared in ("", "*all*") else declared
        yield element.sourceline, {languages[i]: "" for i in find_named(languages, wanted)} | record


def _segments(side: Any) -> dict[str, str]:
    marks = () if side is None else side.iter("{*}mrk")
    return {mark.get("mid"): _text(mark) for mark in marks if mark.get("mtype") == "seg"}


def xliff_records(name: str, stream: IO[bytes]) -> Iterator[Keyed]:
    for unit in elements(name, stream, "trans-unit", "unit"):
        excluded = any(node.get("translate") == "no" for node in (unit, *unit.iterancestors()))
        if excluded and unit.get("translate") != "yes":
            continue
        if tag_of(unit) == "unit":  # XLIFF 2
            home, attributes, parts = unit.getroottree().getroot(), ("srcLang", "trgLang"), unit.findall("{*}segment")
        else:
            home = next(unit.iterancestors("{*}file"), unit)
            attributes, parts = ("source-language", "target-language"), [unit]
        keys = [
            f"{role} ({home.get(attribute).lower()})" if home.get(attribute) else role
            for role, attribute in zip(("source", "target"), attributes, strict=True)
        ]
        for part in parts:
            source, target = part.find("{*}source"), part.find("{*}target")
            sources, targets = _segments(part.find("{*}seg-source")), _segments(target)
            pairs = [(sources[mid], targets.get(mid, "")) for mid in sources if targets]
            for pair in pairs or [(_text(source), _text(target))]:
                yield part.sourceline, dict(zip(keys, pair, strict=True))


def _documents(name: str, stream: IO[bytes]) -> Iterator[Any]:
    return (document for document in elements(name, stream, "doc") if document.get("testsuite") is None)


def wmt_records(name: str, stream: IO[bytes]) -> Iterator[Keyed]:
    """Yield each source segment with its references, under keys such as ``de:A``. System outputs are left out."""
    for document in _documents(name, stream):
        references = {
            ":".join(filter(None, (side.get("lang", "target"), side.get("translator")))): {
                segment.get("id"): _text(segment) for segment in side.iter("{*}seg")
            }
            for side in document.iterchildren("{*}ref")
        }
        for side in document.iterchildren("{*}src"):
            for segment in side.iter("{*}seg"):
                found = {key: texts.get(segment.get("id")) for key, texts in references.items()}
                yield segment.sourceline, {side.get("lang", "source"): _text(segment)} | found


def wmt_side(file: OpenFile) -> Iterator[Sentence]:
    """Yield the source or the target segments. The target is the reference translation, if the file has one."""
    for document in _documents(file.name, file.stream):
        order = ("ref", "hyp", "src") if file.is_target else ("src", "hyp", "ref")
        sides: list[Any] = next(filter(None, (document.findall(f"{{*}}{tag}") for tag in order)), [])
        if len(sides) > 1:
            raise InputError(
                f"{file.name}, line {document.sourceline}: this document has {len(sides)} translations. "
                f"{file.reading.for_both_sides}. In a file with both sides, data.columns chooses the translation."
            )
        yield from (Sentence(seg.sourceline, _text(seg)) for side in sides for seg in side.iter("{*}seg"))


# This maps a root element to the name of its format and to its parser.
BITEXTS = {"tmx": ("TMX", tmx_records), "xliff": ("XLIFF", xliff_records), "dataset": ("WMT's XML", wmt_records)}
