"""Cutting the input of ``translate`` into windows: the lines that are translated and written together."""

import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeVar

Line = TypeVar("Line")
_LINES_AT_ONCE = 10_000


def full_windows(lines: Iterator[Line]) -> Iterator[list[Line]]:
    """For a file, whose next line never keeps us waiting."""
    return iter(lambda: list(islice(lines, _LINES_AT_ONCE)), [])


def ready_windows(lines: Iterator[str]) -> Iterator[list[str]]:
    """For a pipe or a terminal: whatever has arrived. A lone line comes at once, and a fast writer fills each window.

    A thread reads ahead from now on, because no call that asks whether a read would wait works on every system.
    """
    arrived: queue.Queue[str | Exception | None] = queue.Queue(_LINES_AT_ONCE)

    def read() -> None:
        try:
            for line in lines:
                arrived.put(line)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    def windows() -> Iterator[list[str]]:
        while True:
            items = [arrived.get()]
            with suppress(queue.Empty):
                while len(items) < _LINES_AT_ONCE:
                    items.append(arrived.get_nowait())
            if isinstance(items[-1], Exception):
                raise items[-1]
            if window := [item for item in items if isinstance(item, str)]:
                yield window
            if items[-1] is None:
                return

    threading.Thread(target=read, name="input", daemon=True).start()
    return windows()
