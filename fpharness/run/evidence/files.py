"""Hashing the user's own files that a run has read."""

import hashlib
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

from fpharness import opened_files
from fpharness.opened_files import Stamp, stamp_of
from fpharness.run.files.evidence import InputFile

_BLOCK, _MOST_BLOCKS = 2**16, 256  # a file of over 16 MiB is hashed from its size and 256 evenly spaced blocks


def _hash(path: Path, stamp: Stamp | None) -> str | None:
    """Return the file's hash, or None if its size or modification time no longer matches ``stamp``."""
    if stamp is None or stamp_of(path) != stamp:
        return None
    digest, size = hashlib.sha256(b"%d" % stamp[0]), stamp[0]
    try:
        with path.open("rb") as file:
            for offset in range(0, size, max(_BLOCK, size // _MOST_BLOCKS)):
                file.seek(offset)
                digest.update(file.read(_BLOCK))
    except OSError:
        return None
    return digest.hexdigest()


def _is_from_torch(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return re.match(rb"PK.*/data\.pkl", file.read(300), re.S) is not None
    return False


class InputFiles:
    """The files that one run has read. A file written after the run opened is its own output, and is left out."""

    def __init__(self, pattern: str = "*") -> None:
        self._pattern, self._opened, self._directory = pattern, time.time(), Path.cwd()
        self._read: dict[Path, tuple[Stamp, str | None, bool]] = {}
        self._named = {Path(os.path.normpath(self._directory / word.rpartition("=")[2])) for word in sys.argv}
        opened_files.note_modules()
        self.collect(before_training=True)

    def collect(self, before_training: bool) -> None:
        """Hash the files that were read since the last call."""
        for path, stamp in opened_files.opened().items():
            if path not in self._read and path.match(self._pattern) and not self._opened <= stamp[1] <= time.time():
                self._read[path] = stamp, _hash(path, stamp), before_training

    def sources(self) -> list[Path]:
        return [path for path in self._read if path.suffix == ".py"]

    def described(self) -> dict[str, InputFile]:
        files = {}
        for path, (stamp, sha256, before_training) in self._read.items():
            rewritten = (now := stamp_of(path)) != stamp and (sha256 is None or _hash(path, now) != sha256)
            name = path.relative_to(self._directory) if path.is_relative_to(self._directory) else path
            files[os.fspath(name)] = InputFile(
                sha256=sha256,
                modified=stamp[1],
                before_training=before_training,
                changed=rewritten or opened_files.since <= stamp[1] <= self._opened,
                from_torch=_is_from_torch(path),
                in_command=path in self._named,
            )
        return files
