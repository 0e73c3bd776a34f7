"""Remove what belongs to a shipped recipe's corpus when the user's own files replace that corpus.

A corpus is recognized by the names of its files, so this also covers a copy of a shipped recipe. This applies only to
new runs. For a stored run, training files on the command line say where its corpus has moved.
"""

from collections.abc import Iterable
from typing import Any

from fpharness.keys import Keys
from fpharness.translation.data.formats.files import split_member
from fpharness.translation.data.settings import FILE_KEYS


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _corpora(keys: Keys, split: str) -> set[str]:
    """Return a name for each of the split's corpora. The same two files in the other direction are another corpus."""
    tables, sources, targets = (_listed(keys.get(f"data.{split}{side}")) for side in ("", "_src", "_tgt"))
    found = {*map(str, tables), *map(str, zip(sources, targets, strict=False))}
    return found or ({"synthetic"} if keys.get("data.synthetic") else set())


def without_replaced_corpus(before: Keys, after: Keys, changes: Keys, shipped: Iterable[Keys]) -> Keys:
    """Return ``after`` without the keys that belong to a replaced corpus.

    ``before`` and ``after`` are the recipe's keys before and after the command line's ``changes``.
    """

    def replaced(recipe: Keys, split: str) -> bool:
        theirs = _corpora(recipe, split)
        return bool(theirs & _corpora(before, split)) and not theirs & _corpora(after, split)

    stale = set()
    for recipe in shipped:
        if replaced(recipe, "train"):
            of_corpus = (key for key in recipe if key.startswith("data.") and key != "data.downloads")
            stale |= {key for key in of_corpus if _listed(recipe[key]) == _listed(after.get(key))}
        if replaced(recipe, "train") or replaced(recipe, "test"):
            stale |= {key for key in after if key.startswith("expect.") and key != "expect.metric"}
    keys = {key: value for key, value in after.items() if key in changes or key not in stale}
    if stale and "data.downloads" in keys:  # the user may still name one of the recipe's files
        named = [split_member(str(name))[0] for key in FILE_KEYS for name in _listed(keys.get(f"data.{key}"))]
        downloads = _listed(keys["data.downloads"])
        keys["data.downloads"] = [each for each in downloads if not isinstance(each, dict) or each.get("name") in named]
    return keys
