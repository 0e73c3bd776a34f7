"""Decode bytes into lines of text. Corpora and the input of ``translate`` are decoded here."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from functools import partial
from io import BufferedIOBase, BufferedReader
from itertools import chain

from charset_normalizer.utils import identify_sig_or_bom

from fpharness.errors import InputError

MAX_LINE_CHARS = 2**20
BLOCK_BYTES = 2**16


def clean(text: str) -> str:
    """Normalize a sentence: compose its accents (NFC), and turn each run of white space into one space."""
    if text.isprintable() and "  " not in text:  # the fast path: its only white space is single spaces
        return unicodedata.normalize("NFC", text.strip())
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", " ").replace("\ufeff", "").split()))


def _codec(head: bytes, encoding: str | None) -> str:
    return identify_sig_or_bom(head)[0] or encoding or "utf-8"


def preview(stream: BufferedReader, encoding: str | None) -> str:
    """Return the start of the text, without consuming it."""
    head = stream.peek()
    return head.decode(_codec(head, encoding), "ignore").lstrip("\ufeff").lstrip()


def decode(stream: BufferedIOBase, encoding: str | None) -> Iterator[str]:
    """Yield the text in pieces, decoded as its byte-order mark says, or else as ``encoding`` or UTF-8."""
    blocks = iter(partial(stream.read1, BLOCK_BYTES), b"")
    head = b""
    for block in blocks:  # a pipe may deliver the first line in several parts
        head += block
        if b"\n" in head or len(head) >= BLOCK_BYTES:
            break
    codec = _codec(head, encoding)
    # UTF-16 without a byte-order mark often decodes as UTF-8 with no error. Detect it by the NULs next to its line
    # breaks.
    start = head.decode(codec, "ignore")
    breaks = re.findall(r"\0?[\r\n]\0?", start) if "\0" in start else None
    if breaks is not None and sum("\0" in each for each in breaks) >= min(2, len(breaks)):
        raise UnicodeError("UTF-16 without a byte-order mark")
    pieces = codecs.iterdecode(chain([head], blocks), codec)
    if first := next(pieces, "").removeprefix("\ufeff"):
        yield first
    yield from pieces


def undecodable(where: str, error: UnicodeError) -> InputError:
    """Turn an error from ``decode`` into a message for the user."""
    if isinstance(error, UnicodeDecodeError):
        expected = f"{error.encoding.upper()} text" if error.encoding.startswith("utf") else "in the named encoding"
        cause, example = f"this is not {expected} (byte 0x{error.object[error.start]:02x})", "cp1252"
    else:
        cause, example = "this looks like UTF-16 without a byte-order mark", "utf-16-le (or utf-16-be)"
    return InputError(f"{where}: {cause}. Name its encoding, as in --set data.encoding={example}, or save it as UTF-8.")


def read_lines(stream: BufferedIOBase, name: str, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines of ``stream``, not yet cleaned. LF ends a line. CR does so only in a file that has no LF."""
    pending, count, line_end = "", 0, None
    try:
        for piece in chain(decode(stream, encoding), [""]):  # the empty piece marks the end
            pending += piece
            if line_end is None and ("\n" in pending or not piece or len(pending) > MAX_LINE_CHARS):
                line_end = "\n" if "\n" in pending else "\r"
            *lines, pending = pending.split(line_end or "\n")
            if not piece and pending.strip("\ufeff"):
                lines.append(pending)
            for line in lines:
                count += 1
                if len(line) > MAX_LINE_CHARS:
                    raise _too_long(name, count)
                yield line.removeprefix("\ufeff").removesuffix("\r")
            if len(pending) > MAX_LINE_CHARS:
                raise _too_long(name, count + 1)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # count the good lines in the block that failed
            pending += error.object[: error.start].decode(error.encoding, "ignore")
        count += pending.count(line_end or ("\n" if "\n" in pending else "\r"))
        raise undecodable(f"{name}, line {count + 1}", error) from None


def _too_long(name: str, number: int) -> InputError:
    return InputError(
        f"{name}, line {number}: a line may hold at most {MAX_LINE_CHARS:,} characters. "
        "Check that this is a text file with one sentence per line."
    )
