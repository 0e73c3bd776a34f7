"""Stream XML one element at a time, without expanding external entities or fetching a DTD."""

import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import IO, Any

from lxml import etree

from fpharness.errors import InputError
from fpharness.translation.data.formats.limits import MAX_RECORD_SIZE, Meter, too_deep, too_large

# The gap between two records may be larger than a record, because XLIFF may embed a document there, and a sheet may
# list its links.
_BETWEEN_RECORDS = 5 * MAX_RECORD_SIZE
_ROOT = re.compile(r"(?:<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^\[>]*+(?:\[.*?\]\s*)?>|\s)*+<(?:\w+:)?([\w.-]+)[\s>/]", re.S)


def root_of(start: str) -> str | None:
    """Return the name of the element that the text starts with, if any."""
    return match[1].lower() if (match := _ROOT.match(start)) else None


def tag_of(element: Any) -> str:
    """Return an element's name without its namespace, or an empty string for a comment."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def elements(name: str, stream: IO[bytes], *tags: str) -> Iterator[Any]:
    """Yield the elements with these tags. Requesting the next element frees the current one and all earlier ones."""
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
        remedy = "Fix it or export it again"
        if "Entity '" in message:
            remedy = "Write its text out: external entities are never read"
        if line == 1 or "ncoding" in message:
            remedy += ", and check that it is saved in the encoding that it declares"
        raise InputError(f"{name}, line {line}: this is not well-formed XML ({message.strip()}). {remedy}.") from None
