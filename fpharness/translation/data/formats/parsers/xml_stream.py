"""XML, one element at a time. No external entity is expanded, and no DTD is fetched."""

import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import IO, Any

from lxml import etree

from fpharness.errors import InputError
from fpharness.translation.data.formats.limits import MAX_RECORD_SIZE, Meter, too_deep, too_large

_BETWEEN_RECORDS = 5 * MAX_RECORD_SIZE  # XLIFF may embed its document, and a sheet ends with all its links
_ROOT = re.compile(r"(?:<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^\[>]*+(?:\[.*?\]\s*)?>|\s)*+<(?:\w+:)?([\w.-]+)[\s>/]", re.S)


def root_of(start: str) -> str | None:
    """The name of the element with which a text begins."""
    return match[1].lower() if (match := _ROOT.match(start)) else None


def tag_of(element: Any) -> str:
    """An element's name without its namespace. A comment has none."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def elements(name: str, stream: IO[bytes], *tags: str) -> Iterator[Any]:
    """The elements with these names. Each is forgotten, with all before it, once the next is asked for."""
    meter = Meter(name, _BETWEEN_RECORDS)

    def read(size: int) -> bytes:
        piece = stream.read(size)
        meter.add(len(piece))
        return piece

    found = etree.iterparse(
        SimpleNamespace(read=read),
        events=("start", "end"),
        tag=[f"{{*}}{tag}" for tag in tags],
        resolve_entities="internal",
        no_network=True,
        remove_comments=True,
    )
    try:
        for event, element in found:
            if event == "start":
                meter.restart(f"{name}, line {element.sourceline}")
                continue
            meter.restart(name, _BETWEEN_RECORDS)
            yield element
            element.clear()
            for node in (element, *element.iterancestors()):
                while node.getprevious() is not None and node.getparent() is not None:
                    del node.getparent()[0]
    except etree.XMLSyntaxError as error:
        cause = found.error_log[0] if len(found.error_log) else None
        line, message = (cause.line, cause.message) if cause else (error.lineno, error.msg)
        if "Excessive depth" in message:
            raise too_deep(f"{name}, line {line}") from None
        if re.search("too (long|big)|huge|size limit", message, re.I):
            raise too_large(f"{name}, line {line}") from None
        remedy = (
            "Write its text out: external entities are never read"
            if "Entity '" in message
            else "Mend or export it again"
        )
        remedy += (
            ", and see that it is saved in the encoding that it declares" if line == 1 or "ncoding" in message else ""
        )
        raise InputError(f"{name}, line {line}: this is not well-formed XML ({message.strip()}). {remedy}.") from None
