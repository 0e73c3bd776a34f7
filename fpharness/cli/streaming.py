"""Reads and writes the text of ``translate`` and ``score`` in chunks of lines, so that memory use stays bounded."""

import io
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from fpharness.cli.options import check_output
from fpharness.cli.output import escape_controls
from fpharness.errors import InputError
from fpharness.storage import atomically

Line = TypeVar("Line")
_LINES_AT_ONCE = 10_000


def file_chunks(lines: Iterator[Line]) -> Iterator[list[Line]]:
    """Yield full chunks. This suits a file, where reading the next line never blocks."""
    return iter(lambda: list(islice(lines, _LINES_AT_ONCE)), [])


def stream_chunks(lines: Iterator[str]) -> Iterator[list[str]]:
    """Yield whatever lines have arrived, so that a line typed at a terminal or sent down a pipe is answered at once.

    A background thread does the reading, because there is no portable way to ask whether a read would block.
    """
    arrived: queue.Queue[str | Exception | None] = queue.Queue(_LINES_AT_ONCE)  # None marks the end

    def read() -> None:
        try:
            for line in lines:
                arrived.put(line)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    def chunks() -> Iterator[list[str]]:
        while True:
            items = [arrived.get()]
            with suppress(queue.Empty):
                while len(items) < _LINES_AT_ONCE:
                    items.append(arrived.get_nowait())
            if isinstance(items[-1], Exception):
                raise items[-1]
            if chunk := [item for item in items if isinstance(item, str)]:
                yield chunk
            if items[-1] is None:
                return

    threading.Thread(target=read, name="input", daemon=True).start()
    return chunks()


def started(items: Iterator[Line]) -> Iterator[Line]:
    """Read the first item now, so that a missing file is reported before the model loads."""
    return chain(list(islice(items, 1)), items)


def input_chunks(source: str | None, encoding: str | None) -> Iterator[list[str]]:
    """Return the lines of the file ``source``, or of standard input, in chunks."""
    from fpharness.translation.data.formats.files import choose_member, lines_of
    from fpharness.translation.data.text import read_lines

    if source in (None, "-"):
        if sys.stdin is None:
            raise InputError("Standard input is closed. Name a file with --input.")
        stream: Any = sys.stdin.buffer
        if stream.seekable():
            return file_chunks(read_lines(stream, "Standard input", encoding))
        # Open a separate reader, because Python aborts at exit if a thread is blocked on sys.stdin.
        stream = io.BufferedReader(io.FileIO(stream.fileno(), closefd=False))
        return stream_chunks(read_lines(stream, "Standard input", encoding))
    lines, path = lines_of(choose_member(str(source)), encoding), Path(str(source))
    if path.is_fifo() or path.is_char_device():
        return stream_chunks(lines)
    return file_chunks(started(lines))


def _is_same_file(file: Path, name: str | None) -> bool:
    """Return True if the input ``name``, which may be standard input or a member of an archive, is in ``file``."""
    from fpharness.translation.data.formats.files import split_member

    with suppress(OSError):
        source = os.fstat(sys.stdin.fileno()) if name in (None, "-") else Path(split_member(str(name))[0]).stat()
        return os.path.samestat(file.stat(), source)
    return False


@contextmanager
def line_writer(output: Path | None, *inputs: str | None) -> Iterator[Callable[[Iterable[str]], None]]:
    """Yield a function that writes lines to ``output``. A regular file only appears once it is complete."""

    def write(stream: Any, lines: Iterable[str]) -> None:
        text = "".join(line + "\n" for line in lines)
        stream.write(escape_controls(text) if stream.isatty() else text)
        stream.flush()

    if output is None or str(output) == "-":
        yield lambda lines: write(sys.stdout, lines)
        return
    check_output(output)
    for name in inputs:
        if output.is_file() and _is_same_file(output, name):
            raise InputError(f"--output would overwrite the input, {name or output}. Name another file.")
    in_place = output.is_symlink() or (output.exists() and not output.is_file())  # such as /dev/stdout
    with (
        nullcontext(output) if in_place else atomically(output) as draft,
        draft.open("w", encoding="utf-8", newline="\n") as file,
    ):
        yield lambda lines: write(file, lines)
