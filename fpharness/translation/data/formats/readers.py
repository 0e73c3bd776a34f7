"""Read files as pairs, and find the members of an archive that hold the corpus.

A file is given either as a *table*, which holds both languages, or as a *side*, which holds one. ``pair_readers.py``
reads a table, and ``side_readers.py`` reads a side.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fpharness.errors import InputError, abridge
from fpharness.observer import SILENT
from fpharness.translation.data.columns.choice import SeveralChoicesError
from fpharness.translation.data.columns.labels import find_named, label_of
from fpharness.translation.data.formats.aligned import zip_sides
from fpharness.translation.data.formats.files import (
    MEMBER,
    choose_member,
    members_of,
    split_member,
    suffix_of,
    uncompressed_name,
)
from fpharness.translation.data.formats.pair_readers import holds_pairs, read_table_file
from fpharness.translation.data.formats.reading import Note, Reading, Row, without_blank_end
from fpharness.translation.data.formats.side_readers import read_side_file
from fpharness.translation.data.settings import DataSettings

_NOT_PLAIN_TEXT = ("tmx", "xlf", "xliff", "sdlxliff", "xlsx", "parquet", "arrow")
_NOT_CORPUS = re.compile(r"(?i)(^|/)_?(readme|licen[cs]e|copying|citation|about)(\.txt|\.md)?$|\.(ids|scores)(\.gz)?$")

Sides = dict[str, str]  # maps the language or role in a member's name to that member


def read_table(name: str, reading: Reading) -> Iterator[Row]:
    """Yield the pairs of one file or archive that holds both sides."""
    members = members_of(name)
    if members is None:
        return without_blank_end(read_table_file(name, reading))
    return without_blank_end(_read_archive(split_member(name)[0], members, reading))


def read_sides(source: str, target: str, reading: Reading) -> Iterator[Row]:
    """Yield the pairs of two files that hold one side each."""
    return without_blank_end(_zip_files(source, target, reading))


def read_aligned(
    source: str, target: str, settings: DataSettings, note: Note = SILENT.note, keep_blank_end: bool = False
) -> Iterator[Row]:
    """Like ``read_sides``, for ``evaluate`` and ``score``, which take no file that holds both sides."""
    remedy = "This command takes a file for each side, so save the two sides separately"
    rows = _zip_files(source, target, Reading(settings, note, for_both_sides=remedy))
    return rows if keep_blank_end else without_blank_end(rows)


def _zip_files(source: str, target: str, reading: Reading) -> Iterator[Row]:
    names = [choose_member(source), choose_member(target)]
    return zip_sides(names, read_side_file(names[0], reading, False), read_side_file(names[1], reading, True))


def _read_archive(path: str, members: list[str], reading: Reading) -> Iterator[Row]:
    """Read the archive's only table. If it has none, read the two members that are named as its sides."""
    members = [member for member in members if not _NOT_CORPUS.search(member)] or members
    one_sided = {member for group in _aligned_sets(members) for member in group.values()}

    def is_table(member: str) -> bool:
        suffix = suffix_of(member)
        if len(members) == 1 or (suffix in ("tsv", "csv", "jsonl", *_NOT_PLAIN_TEXT) and member not in one_sided):
            return True  # without a trial read, so that a broken file gets its own error message
        trial, tabs_only = reading.for_trial().changed(columns=None), suffix != "csv" and member in one_sided
        return holds_pairs(read_table_file(path + MEMBER + member, trial, tabs_only))

    tables = [member for member in members if is_table(member)]
    preferred = [member for member in tables if suffix_of(member) not in (*_NOT_PLAIN_TEXT, "po")] or tables
    if len(preferred) > 1:
        raise InputError(f"The archive {path} holds {abridge(tables, 8)}. Name one, as in {path}{MEMBER}{tables[0]}")
    if preferred:
        chosen = preferred[0]
        if others := [member for member in members if member != chosen and (member in tables or member in one_sided)]:
            reading.note(f"Warning: read only {chosen} of {path}. It also holds {abridge(others)}.")
        return read_table_file(path + MEMBER + chosen, reading)
    by_language = _choose_sides(path, members, reading.settings.columns)
    reading.directions.check(path, *by_language)
    source, target = by_language.values()
    reading.note(f"{path}: aligned files; the source is {source} and the target {target}.")
    return read_sides(path + MEMBER + source, path + MEMBER + target, reading)


def _aligned_sets(members: Sequence[str]) -> list[Sides]:
    """Return the groups of members whose names differ only in a language, like Books.de-en.de and Books.de-en.en."""
    groups: dict[str, Sides] = defaultdict(dict)
    for member in members:
        name = re.sub(r"(?i)\.(txt|sgml?|xml|srt|vtt|jsonl?|[ct]sv)$", "", uncompressed_name(member))
        for start in (mark.end() for mark in re.finditer(r"^|[./_-]", name)):
            label = label_of(name[start:]) if not re.search(r"[./]", name[start:]) else None
            if label and (label.language or label.role):
                groups[re.sub(r"[-.](src|ref)\b", "", name[:start])][name[start:]] = member
                break
    return [sides for sides in groups.values() if len(sides) > 1]


def _choose_sides(path: str, members: Sequence[str], columns: Sequence[int | str] | None) -> Sides:
    """Return the source member and the target member, chosen by their names or by ``columns``."""
    sets = _aligned_sets(members) or ([dict(zip(members, members, strict=True))] if len(members) == 2 else [])
    wanted = [str(column) for column in columns or ("source", "target")]
    matches = []
    for sides in sets:
        found = [find_named(list(sides), name) or find_named(list(sides.values()), name) for name in wanted]
        if all(len(places) == 1 for places in found) and found[0] != found[1]:
            matches.append(dict([*sides.items()][places[0]] for places in found))
    if len(matches) == 1:
        return matches[0]
    if not matches and len(sets) == 1:
        (first, second, *_), listing = sets[0], "".join(f"\n  {side}: {member}" for side, member in sets[0].items())
        cause = f"data.columns names {','.join(wanted)}, but the" if columns else "The"
        raise SeveralChoicesError(
            f"{cause} archive {path} holds a file for each language, in no order:{listing}\n"
            f"Name the source and the target, as in --set data.columns={first},{second} or ={second},{first}."
        )
    example = [*(matches or sets)[0].values()] if sets else [*members, *members]
    raise InputError(
        f"The archive {path} holds {abridge(members, 8)}. None holds both sides. Name one for each, as in "
        f"--train-src {path}{MEMBER}{example[0]} --train-tgt {path}{MEMBER}{example[1]}"
    )
