"""Parse gettext catalogs (PO files), which hold messages and their translations."""

import gettext
import re
from collections.abc import Iterator
from typing import Any

from fpharness.errors import InputError
from fpharness.extras import require
from fpharness.translation.data.formats.limits import metered
from fpharness.translation.data.formats.reading import Keyed, OpenFile
from fpharness.translation.data.text import read_lines

_START = re.compile(r'(?:#[^\r\n]*+\s++)*+msg(?:id|ctxt) +"')
_STRING = re.compile(r'(?:msg[\w\[\]]+\s+)?"(?:[^"\\]|\\.)*+"')


def is_po(file: OpenFile) -> bool:
    return bool(_START.match(file.start) or (file.kind in ("po", "pot") and file.start.startswith("#")))


def _catalogue(file: OpenFile) -> Any:
    require(f"Reading {file.name}", "polib")
    import polib

    name, encoding = file.name, file.settings.encoding or polib.detect_encoding(file.start)
    lines = metered(name, read_lines(file.stream, name, encoding), _START.match)
    text = [" ".join(line.splitlines()).strip() for line in lines]  # polib would end a line at U+2028 too
    for number, line in enumerate(text, 1):
        # polib would silently drop the last character of a string that has no closing quotation mark.
        if line and not line.startswith("#") and not _STRING.fullmatch(line):
            raise InputError(
                f"{name}, line {number}: this is not a complete gettext string. Fix it, or fetch it again."
            )
    while text and text[-1][:1] in ("", "#"):  # polib loses the last message if a comment follows it
        text.pop()
    try:
        return polib.pofile("\n".join([*text, ""]))
    except (OSError, ValueError) as error:
        raise InputError(f"{name} is not a valid gettext catalogue ({error}). Check it with msgfmt.") from None


def _singular_form(plural_forms: str) -> int:
    """Return the index of the plural form that the language uses for a count of 1. In Arabic it is not the first."""
    rule = re.search(r"plural\s*=([^;]+)", plural_forms)
    try:
        return gettext.c2py(rule[1].strip())(1) if rule else 0
    except (ValueError, ZeroDivisionError):  # a .pot template has the placeholder EXPRESSION here
        return 0


def po_records(file: OpenFile) -> Iterator[Keyed]:
    """Yield a record for each translated message, or for each of its plural forms."""
    catalogue = _catalogue(file)
    singular = _singular_form(catalogue.metadata.get("Plural-Forms", ""))
    language = catalogue.metadata.get("Language", "")
    original = catalogue.metadata.get("X-Source-Language", "en")
    keys = (f"source ({original})", f"target ({language})") if language else ("source", "target")
    left_out = 0
    for entry in catalogue:
        if entry.obsolete or not entry.msgid:
            continue
        forms = {form: text for form, text in (entry.msgstr_plural or {singular: entry.msgstr}).items() if text}
        if entry.fuzzy or not forms:
            left_out += 1
            continue
        pairs = ((entry.msgid if form == singular else entry.msgid_plural, text) for form, text in forms.items())
        for pair in dict.fromkeys(pairs):  # several plural forms often have the same text
            yield max(entry.linenum, 1), dict(zip(keys, pair, strict=True))
    if left_out:
        file.note(f"ignored the messages that are fuzzy or untranslated, {left_out:,} in all.")
