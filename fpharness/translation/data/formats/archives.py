"""Find the source file and the target file among an archive's members, by their names."""

import re
from collections import defaultdict
from collections.abc import Sequence

from fpharness.errors import InputError, abridge
from fpharness.translation.data.columns.choice import SeveralChoicesError
from fpharness.translation.data.columns.labels import find_named, label_of
from fpharness.translation.data.formats.files import MEMBER, uncompressed_name

NOT_CORPUS = re.compile(r"(?i)(^|/)_?(readme|licen[cs]e|copying|citation|about)(\.txt|\.md)?$|\.(ids|scores)(\.gz)?$")

Sides = dict[str, str]  # maps the language or role in a member's name to that member


def aligned_sets(members: Sequence[str]) -> list[Sides]:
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


def choose_sides(path: str, members: Sequence[str], columns: Sequence[int | str] | None) -> Sides:
    """Return the source member and the target member. An archive has no order, so names or ``columns`` must decide."""
    sets = aligned_sets(members) or ([dict(zip(members, members, strict=True))] if len(members) == 2 else [])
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
