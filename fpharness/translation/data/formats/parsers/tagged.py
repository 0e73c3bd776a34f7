"""Parse one side of a corpus in tagged text: the SGML test sets of WMT and IWSLT, and IWSLT's training text.

Neither is valid XML. A bare ``&`` or ``<`` is common in both, and an XML parser in recovery mode drops text there.
"""

import html
import re
from collections.abc import Iterable, Iterator

from fpharness.errors import InputError
from fpharness.translation.data.formats.reading import Sentence
from fpharness.translation.data.text import MAX_LINE_CHARS

SGML_ROOTS = ("srcset", "refset", "tstset", "mteval")
TALK_ROOTS = ("doc", "url", "talkid", "keywords")
SEGMENT = re.compile(r"(?i)<seg[\s>]")
_STRUCTURE = re.compile(r"(?i)<(doc|seg)(\s[^>]*?)?(/?)>|</seg\s*>")
_ID = re.compile(r"""(?i)\b(?:doc)?id\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+))""")
_ESCAPE = re.compile(r"<!\[CDATA\[(.*?)\]\]>|&#?\w+;")
_ABOUT_TALK = re.compile(r"</?(doc|url|keywords|speaker|talkid|title|description|reviewer|translator)[\s>/]")


def _id_of(attributes: str | None) -> str:
    return "".join(match.groups("")) if (match := _ID.search(attributes or "")) else ""


def unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: html.unescape(match[0]) if match[1] is None else match[1], text)


def segments(name: str, lines: Iterable[str]) -> Iterator[Sentence]:
    """Yield the text of each ``<seg>``, which may span lines, with its id and its document's id."""
    document, opened, text = "", None, ""
    for number, line in enumerate(lines, 1):
        position = 0
        for tag in _STRUCTURE.finditer(line):
            if opened and tag[1]:
                raise _unclosed(name, opened)
            if opened:
                yield opened._replace(text=unescaped(text + line[position : tag.start()]))
                opened = None
            elif (tag[1] or "").lower() == "doc":
                document = _id_of(tag[2])
            elif tag[3]:
                yield Sentence(number, "", document, _id_of(tag[2]))
            elif tag[1]:
                opened, text = Sentence(number, "", document, _id_of(tag[2])), ""
            position = tag.end()
        if opened and len(text := f"{text}{line[position:]} ") > MAX_LINE_CHARS:
            break
    if opened:
        raise _unclosed(name, opened)


def _unclosed(name: str, segment: Sentence) -> InputError:
    return InputError(f"{name}, line {segment.line}: this <seg> has no </seg>. Add it, or fetch the file again.")


def talk_lines(lines: Iterable[str]) -> Iterator[Sentence]:
    """Yield the spoken lines, without the metadata of each talk."""
    for number, line in enumerate(lines, 1):
        text = re.sub(r"</?transcript>", "", line)
        if not _ABOUT_TALK.match(line.lstrip()) and (text == line or text.strip()):
            yield Sentence(number, text)
