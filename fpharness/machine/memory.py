"""Running out of memory: foreseeing it, knowing its many errors, and saying what to do."""

import ctypes
import errno
import math
import mmap
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fpharness.errors import RunError

# Few libraries raise MemoryError. These are the words of torch, CUDA, C++, the loader, threads and the system.
_SIGNS = re.compile(
    r"out of memory|can(no|')t allocate memory|not enough memory|bad_alloc|ALLOC_FAILED|Storage size calculation "
    r"overflowed|failed to map segment|can't start new thread",
    re.IGNORECASE,
)
_MOST_HOLES = 2**27  # bytes
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno == errno.ENOMEM
    if isinstance(error, RunError | ValueError):  # ours have been explained, and may quote a user's text
        return False
    return isinstance(error, MemoryError) or bool(_SIGNS.search(str(error)))


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError("\n".join([f"Out of memory. {remedy}", *getattr(error, "__notes__", ())])) from None
        raise


def machine_memory() -> float:
    """The bytes of memory and swap of this machine, or of its container. Infinite except on Linux."""
    try:
        kilobytes = dict(re.findall(r"(\w+):\s+(\d+)", Path("/proc/meminfo").read_text()))
    except OSError:
        return math.inf
    limits = [1024 * int(kilobytes["MemTotal"])]
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(name).read_text()))
    return min(limits) + 1024 * int(kilobytes.get("SwapTotal", 0))


def require_memory(least: int, what: str, remedy: str) -> None:
    """Linux grants more memory than it has, and kills without a word once that is used. So we ask first."""
    if least > (most := machine_memory()):
        raise RunError(
            f"Out of memory. {what} needs at least {least / 2**30:,.1f} GiB, and this machine has "
            f"{most / 2**30:,.1f} GiB. {remedy}"
        )


class _HeapTrimmer:
    """Where large tensors are freed among small lasting ones, or grow at each step, glibc's heap fills with holes.

    A call hands those back to the system, but only near a new peak, since each page that is used again costs a fault.
    ``afresh`` is for the turn to other work, and forgets the earlier peaks.
    """

    def __init__(self) -> None:
        self._most_in_use = 0 if platform.libc_ver()[0] == "glibc" else math.inf

    def __call__(self, afresh: bool = False) -> None:
        if self._most_in_use < math.inf and (afresh or _resident() > self._most_in_use + _MOST_HOLES):
            ctypes.CDLL(None).malloc_trim(0)
            self._most_in_use = _resident() if afresh else max(self._most_in_use, _resident())


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


trim_heap = _HeapTrimmer()
