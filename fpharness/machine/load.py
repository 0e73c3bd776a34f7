"""How much of this process's cores other programs use. Only Linux tells."""

import os
import time
from contextlib import suppress
from pathlib import Path

_IDLE = (3, 4)  # the columns of /proc/stat for idle and for waiting on a disk
_COLUMNS = 8  # those after them count a guest's time again


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _others_seconds() -> float | None:
    """The time that our cores have been busy, less ours and that of our children that have ended."""
    with suppress(OSError, ValueError, AttributeError):
        cores = {f"cpu{index}" for index in os.sched_getaffinity(0)}
        rows = [row[1:] for row in map(str.split, Path("/proc/stat").read_text().splitlines()) if cores & {*row[:1]}]
        ticks = sum(int(value) for row in rows for column, value in enumerate(row[:_COLUMNS]) if column not in _IDLE)
        return ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4]) if ticks else None
    return None


class LoadWatch:
    """Make one before a child starts, and ask it once that child has been waited for."""

    def __init__(self) -> None:
        self._began, self._before = time.monotonic(), _others_seconds()

    def share_of_others(self) -> float | None:
        if self._before is None or (now := _others_seconds()) is None:
            return None
        return min(1.0, max(0.0, (now - self._before) / (time.monotonic() - self._began) / core_count()))
