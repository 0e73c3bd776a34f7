"""Parse SRT and WebVTT subtitles, which hold one side as timed cues."""

import re
from collections.abc import Iterable, Iterator
from itertools import dropwhile, pairwise

from fpharness.errors import InputError
from fpharness.extras import require
from fpharness.translation.data.formats.limits import metered
from fpharness.translation.data.formats.parsers.tagged import unescaped
from fpharness.translation.data.formats.reading import OpenFile, Sentence, Span

_TIMING = re.compile(r"[ \t]*\d+:\d[\d:.,]*[ \t]*-+ ?>[ \t]*\d+:")
_START = re.compile(rf"WEBVTT\b|(\d+\s+)?{_TIMING.pattern}")
_BREAK = re.compile(r"(?i)<br\s*/?>")
# Match only real subtitle tags. A general pattern would also remove the middle of "a < b and c > d".
_STYLING = re.compile(
    r"(?i)<rt>[^<]*|</?(?:[bcisuv]|em|font|lang|rt|ruby|span|strong)(?:[\s.][^<>]*)?>|<\d+:[\d:.]+>|\{\\[^{}]*\}"
)
_SLACK = 250  # milliseconds


def is_subtitles(file: OpenFile) -> bool:
    return bool(_START.match(file.start) or (file.kind in ("srt", "vtt") and _TIMING.search(file.start)))


def coincide(first: Span, second: Span) -> bool:
    """Return True if two cues are shown together: their times nearly match, or each spans the other's midpoint."""
    near = all(abs(one - other) <= _SLACK for one, other in zip(first, second, strict=True))
    return near or all(start <= sum(other) / 2 <= end for (start, end), other in ((first, second), (second, first)))


def _tidied(lines: Iterable[str]) -> Iterator[str]:
    """Yield the lines in a form that the webvtt library reads without losing cues."""
    for before, line in pairwise(["", *dropwhile(lambda line: not line.strip(), lines)]):
        if line.strip() or not (line and _TIMING.match(before)):  # YouTube starts a cue with a line of spaces
            yield line.strip()
        if _TIMING.match(line):
            yield "<i></i>"  # the library would drop an empty cue, and the sides would then be out of line


def cues(file: OpenFile) -> Iterator[Sentence]:
    """Yield each cue's text without styling. Its line number is that of its timestamps."""
    require(f"Reading {file.name}", "webvtt")
    import webvtt

    text = list(metered(file.name, file.lines(), _TIMING.match))
    timed = [number for number, line in enumerate(text, 1) if _TIMING.match(line)]
    kept = list(_tidied(text))
    try:
        captions = webvtt.from_buffer(kept, format="vtt" if kept[0].startswith("WEBVTT") else "srt").captions
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise InputError(
            f"{file.name} is not valid SRT or WebVTT ({error}). Save it again with a subtitle editor."
        ) from None
    if len(captions) != len(timed):  # the library drops cues that it cannot parse
        raise InputError(
            f"{file.name} has {len(timed):,} cues, but {len(captions):,} can be read. "
            "Fix their numbers and times, or save it again with a subtitle editor."
        )
    for number, caption in zip(timed, captions, strict=True):
        plain = unescaped(_STYLING.sub("", _BREAK.sub(" ", caption.raw_text)))
        yield Sentence(number, plain, span=(caption.start_time.in_milliseconds(), caption.end_time.in_milliseconds()))
