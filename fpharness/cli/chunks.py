"""Splits the input of ``translate`` and ``score`` into chunks of lines, so that a large input streams through."""

import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeVar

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
