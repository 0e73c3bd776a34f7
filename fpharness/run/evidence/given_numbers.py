"""The numbers that a script was given in its command and its environment, such as a dropout rate.

We ignore other values, because a name or a path can differ between runs of the same experiment.
"""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from fpharness.run.masking import masked, masked_words

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|true|false", re.I)
_LAUNCHER_SETTING = re.compile(r"rank|port|slurm|job|pid$|device|gpu|thread|worker|world|node|seed|run.?id", re.I)


def in_command() -> dict[str, str]:
    """Return the numbers that are given as ``--name value`` or as ``name=value``, by name."""
    pairs = list(pairwise(words := masked_words(sys.argv)))
    pairs = [pair for pair in pairs if pair[0].startswith("-")] + [word.partition("=")[::2] for word in words]
    return {name: value for name, value in pairs if _NUMBER.fullmatch(value) and not _LAUNCHER_SETTING.search(name)}


def in_environment(sources: Iterable[Path]) -> dict[str, str]:
    """Return the numeric environment variables whose names appear in quotes in these source files."""
    named: set[str] = set()
    for source in sources:
        with suppress(OSError):
            named.update(re.findall(r"""["'](\w+)["']""", source.read_text("utf-8", "replace")))
    found = {name: os.environ[name] for name in sorted(named & os.environ.keys()) if not _LAUNCHER_SETTING.search(name)}
    plain = {name: value for name, value in found.items() if masked(f"{name}={value}") == f"{name}={value}"}
    return {name: value for name, value in plain.items() if _NUMBER.fullmatch(value)}
