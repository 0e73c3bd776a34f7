"""Pair the sentences of a source file and a target file, and check that they line up."""

from collections.abc import Iterator, Sequence
from itertools import count, repeat, zip_longest

from fpharness.errors import InputError
from fpharness.translation.data.formats.parsers import subtitles
from fpharness.translation.data.formats.reading import Row, Sentence, Span
from fpharness.translation.data.text import clean

Side = Iterator[tuple[int, str, str, str, Span | None]]  # the fields of Sentence; a plain tuple is faster to build


def plain_side(lines: Iterator[str]) -> Side:
    return zip(count(1), lines, repeat(""), repeat(""), repeat(None))


def _check_ids(names: Sequence[str], left: Sentence, right: Sentence, documents: dict[str, str]) -> None:
    """Raise an error unless two sentences are the same segment of the same document.

    The two files may use different names for their documents, so a different name alone is no error. But if the
    target's document has a name that already appeared in the source file, the files are in different orders.
    ``documents`` collects the source file's document names for that check.
    """
    documents[left.document] = right.document
    if left.id != right.id or right.document in documents:
        first, second = (
            f"{name}, line {side.line} "
            + (f"is segment {side.id} of {side.document!r}" if side.document else f"has the id {side.id!r}")
            for name, side in zip(names, (left, right), strict=True)
        )
        raise InputError(f"{first}, but {second}. Give two files with the same segments in the same order.")


def _cue_mismatch(names: Sequence[str], lines: Sequence[int], spans: Sequence[Span]) -> InputError:
    first, second = (
        f"{name}, line {line} is shown from {start / 1000:.1f} to {end / 1000:.1f} seconds"
        for name, line, (start, end) in zip(names, lines, spans, strict=True)
    )
    return InputError(
        f"The cues do not line up: {first}, but {second}. Give two files with the same cues at the same times."
    )


def zip_sides(names: Sequence[str], sources: Side, targets: Side) -> Iterator[Row]:
    """Yield a row for each position, and raise an error if the sides differ in ids, cue times or length."""
    same_length, timed = True, False
    last_source = last_target = 0  # the number of sentences, not counting blank lines at the end
    documents: dict[str, str] = {}
    for number, (left, right) in enumerate(zip_longest(sources, targets), 1):
        source = clean(left[1]) if left else ""
        target = clean(right[1]) if right else ""
        last_source = number if source else last_source
        last_target = number if target else last_target
        if not (left and right):
            same_length = False
        elif left[3] and right[3] and left[2:] != right[2:]:  # both have ids, and the id or the document differs
            _check_ids(names, Sentence(*left), Sentence(*right), documents)
        elif left[4] and right[4]:  # both are subtitle cues
            timed = True
            if not subtitles.coincide(left[4], right[4]):
                raise _cue_mismatch(names, (left[0], right[0]), (left[4], right[4]))
        yield Row(left[0] if left else number, source, target)
    if not same_length and last_source != last_target:
        raise InputError(
            f"{names[0]} has {last_source} {'cues' if timed else 'lines'} and {names[1]} has {last_target}. "
            "Aligned files need the same number, with each translation at the same position as its source."
        )
