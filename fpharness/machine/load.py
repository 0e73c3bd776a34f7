"""Measures how much other programs use this process's cores. It works only on Linux."""

import os
import time
from contextlib import suppress
from pathlib import Path

_IDLE = (3, 4)  # the idle and iowait columns of /proc/stat
_COLUMNS = 8  # the later columns hold guest time, which the first eight already include


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _others_seconds() -> float | None:
    """Return the CPU seconds that other programs have used on this process's cores.

    That is the cores' total busy time, minus the CPU time of this process and of its finished children.
    """
    with suppress(OSError, ValueError, AttributeError):
        cores = {f"cpu{index}" for index in os.sched_getaffinity(0)}
        rows = [row[1:] for row in map(str.split, Path("/proc/stat").read_text().splitlines()) if cores & {*row[:1]}]
        ticks = sum(int(value) for row in rows for column, value in enumerate(row[:_COLUMNS]) if column not in _IDLE)
        return ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4]) if ticks else None
    return None


class LoadWatch:
    """Create one before starting a child, and call ``share_of_others`` after waiting for that child."""

    def __init__(self) -> None:
        self._began, self._before = time.monotonic(), _others_seconds()

    def share_of_others(self) -> float | None:
        if self._before is None or (now := _others_seconds()) is None:
            return None
        return min(1.0, max(0.0, (now - self._before) / (time.monotonic() - self._began) / core_count()))
