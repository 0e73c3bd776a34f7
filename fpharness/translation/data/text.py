"""From bytes to lines of text. Corpora, recipes and the input of ``translate`` all come through here."""

import codecs
import unicodedata
from collections.abc import Iterator
from io import BufferedIOBase, BufferedReader

from fpharness.errors import InputError

MAX_LINE_CHARS = 2**20
SET_ENCODING = "--set data.encoding=cp1252"
BLOCK_BYTES = 2**16
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def clean(text: str) -> str:
    """One spelling for a sentence: composed accents, and single spaces for white space of every kind."""
    if text.isprintable() and "  " not in text:  # so it has no white space but single spaces
        return unicodedata.normalize("NFC", text.strip())
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", " ").replace("\ufeff", "").split()))


def encoding_of(head: bytes, named: str | None) -> str:
    """Ours, because charset-normalizer and json.detect_encoding each misread some UTF-16, and UTF-8 with a NUL."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    if named and codecs.lookup(named).name not in ("utf-16", "utf-32"):  # those two need a byte order
        return named
    # Without a mark, UTF-16 shows in its spaces and line ends: a zero byte, always on the same side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    one_sided = max(even, odd) >= max(3, len(head) / 16) and min(even, odd) <= max(even, odd) / 8
    if one_sided and (b"\n" not in head or b"\n\0" in head or b"\0\n" in head):
        return "utf-16-be" if even > odd else "utf-16-le"
    return f"{codecs.lookup(named).name}-le" if named else "utf-8"


def preview(stream: BufferedReader, encoding: str | None) -> str:
    """How the text begins, without consuming it."""
    head = stream.peek()
    return head.decode(encoding_of(head, encoding), "ignore").lstrip("\ufeff").lstrip()


def read_lines(
    stream: BufferedIOBase, name: str, encoding: str | None = None, remedy: str = SET_ENCODING
) -> Iterator[str]:
    """The lines of ``stream``, not yet cleaned. LF ends a line; CR does only in a file that has no LF."""
    block = stream.read1(BLOCK_BYTES)
    while 0 < len(block) < 4 and b"\n" not in block and (more := stream.read1(BLOCK_BYTES)):
        block += more
    encoding = encoding_of(block, encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    pending, count, line_end = "", 0, None
    while True:
        try:
            pending += decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            before = pending + error.object[: error.start].decode(encoding, "ignore")
            line = count + 1 + before.count(line_end or ("\n" if "\n" in before else "\r"))
            raise InputError(
                f"{name}, line {line}: this is not {encoding.upper()} text (byte 0x{error.object[error.start]:02x}). "
                + (f"Name its encoding, as in {remedy}, or save it as UTF-8." if remedy else "Save it as UTF-8.")
            ) from None
        if line_end is None and ("\n" in pending or not block or len(pending) > MAX_LINE_CHARS):
            line_end = "\n" if "\n" in pending else "\r"
        *lines, pending = pending.split(line_end or "\n")
        if not block and pending.strip("\ufeff"):
            lines.append(pending)
        for line_text in lines:
            count += 1
            if len(line_text) > MAX_LINE_CHARS:
                raise _too_long(name, count)
            yield line_text.removeprefix("\ufeff").removesuffix("\r")
        if not block:
            return
        if len(pending) > MAX_LINE_CHARS:
            raise _too_long(name, count + 1)
        block = stream.read1(BLOCK_BYTES)


def _too_long(name: str, number: int) -> InputError:
    return InputError(
        f"{name}, line {number}: a line may hold at most {MAX_LINE_CHARS:,} characters. "
        "Check that this is a text file with one sentence to a line."
    )
