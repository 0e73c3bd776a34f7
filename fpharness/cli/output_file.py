"""The ``--output`` file of ``translate`` and ``score``, which is written in chunks and can be continued after a stop.

Finished lines go to ``NAME.KEY.partial``, which becomes ``NAME`` only when it is complete. The key is a hash of the
model, the settings and the start of the input, so a different command writes to a different partial file.

``NAME.KEY.partial-log`` has a record for each chunk: its number of input lines, its size in the partial file, and one
hash of its input and its output. A later command keeps the chunks that match their records, up to the first that does
not. That one check detects an edited input, and a write that was cut short by a kill, a full disk or a power failure.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from xopen import xopen

from fpharness.errors import InputError, counted
from fpharness.observer import Observer
from fpharness.storage import PARTIAL, atomically, commit, compression_of, draft_of

_LINES_IN_KEY = 100
_RECORD = re.compile(rb"(\d{1,9}) (\d{1,15}) ([0-9a-f]{64})\n")


def _hash(inputs: object, output: bytes = b"") -> str:
    return hashlib.sha256(json.dumps(inputs).encode() + output).hexdigest()


class OutputFile:
    """An output that can be resumed. Inside ``writing``, call ``resume`` once, and then ``add`` for each chunk."""

    def __init__(self, name: Path) -> None:
        self._name, self._path = name, Path(os.path.realpath(name)) if name.is_symlink() else name
        self._lock = self._path.with_name(f".{self._path.name}.lock")
        self.done = 0  # the number of input lines whose output is in the partial file

    def _unfinished(self) -> list[Path]:
        """Return the partial files and logs of every command that began to write this output."""
        pattern = re.compile(rf"{re.escape(self._path.name)}\.[0-9a-f]{{12}}{re.escape(PARTIAL)}(-log)?")
        return sorted(path for path in self._path.parent.iterdir() if pattern.fullmatch(path.name))

    def files_at_risk(self) -> list[Path]:
        """Return every file that writing this output may replace or remove."""
        return [self._path, self._lock, draft_of(self._path), *self._unfinished()]

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Lock the output, and put it in place if the block ends without an error."""
        try:
            lock = FileLock(self._lock, timeout=0).acquire()
        except Timeout:
            raise InputError(f"Another process is writing {self._name}. Wait for it, or name another file.") from None
        except PermissionError as error:
            raise InputError(f"Cannot write {self._name}: {error.strerror}. Choose another --output.") from None
        try:
            with lock:
                yield
                self._finish()
        except BaseException as error:
            if self.done and self._partial.exists():
                error.add_note(
                    f"The output for {counted(self.done, 'line')} is kept in {self._partial}. "
                    "To go on, run the same command again."
                )
            raise
        finally:
            with suppress(OSError):
                self._lock.unlink()

    def resume(self, settings: str, lines: Iterator[Any], observer: Observer) -> Iterator[Any]:
        """Reuse the output of an earlier command with the same ``settings`` and input. Return the remaining lines."""
        head = list(islice(lines, _LINES_IN_KEY))
        self._partial = self._path.with_name(f"{self._path.name}.{_hash([settings, head])[:12]}{PARTIAL}")
        self._log = self._partial.with_name(f"{self._partial.name}-log")
        lines = chain(head, lines)
        for path in (self._partial, self._log):
            # Remove a symlink, which cannot be a file that we wrote. Also remove a log whose partial file is gone.
            if path.is_symlink() or not self._partial.exists():
                path.unlink(missing_ok=True)
        if self._partial.exists():
            lines = self._skip_finished(lines)
            observer.note(f"Going on from line {self.done + 1:,}. The lines before it are in {self._partial}.")
        elif others := [path for path in self._unfinished() if path.suffix == PARTIAL]:
            observer.note(
                f"Starting from line 1, because {others[0]} is from another input, model or settings. You can "
                f"still resume that file with its own command, but it will be deleted once {self._name} is complete."
            )
        return lines

    def _skip_finished(self, lines: Iterator[Any]) -> Iterator[Any]:
        with self._partial.open("r+b") as partial, self._log.open("a+b") as log:
            log.seek(0)
            text_end = log_end = 0
            while record := _RECORD.fullmatch(log.readline()):
                chunk = list(islice(lines, int(record[1])))
                if _hash(chunk, partial.read(int(record[2]))) != record[3].decode():
                    lines = chain(chunk, lines)
                    break
                self.done, text_end, log_end = self.done + len(chunk), partial.tell(), log.tell()
            partial.truncate(text_end)
            log.truncate(log_end)
        return lines

    def add(self, chunk: list[Any], text: str) -> None:
        """Append ``text``, the output for a chunk of input lines."""
        output = text.encode()
        record = f"{len(chunk)} {len(output)} {_hash(chunk, output)}\n".encode()
        for path, content in ((self._partial, output), (self._log, record)):
            with path.open("ab") as file:
                file.write(content)
        self.done += len(chunk)

    def _finish(self) -> None:
        self._partial.touch()  # an empty input has no chunks
        if compression := compression_of(self._name):
            # Compress all chunks as one stream, because some readers silently stop at the end of a file's first stream.
            with atomically(self._path) as draft:
                with self._partial.open("rb") as text, xopen(draft, "wb", threads=0, format=compression) as packed:
                    shutil.copyfileobj(text, packed)
                self._copy_mode(draft)
        else:
            self._copy_mode(self._partial)
            commit(self._partial, self._path)
        for path in self._unfinished():
            path.unlink()

    def _copy_mode(self, draft: Path) -> None:
        """Give the new output the permissions of the one that it replaces."""
        with suppress(OSError):
            draft.chmod(self._path.stat().st_mode | 0o600)
