"""Predicts and recognizes out-of-memory errors, tells the user what to do, and returns freed memory to the system."""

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

# Few libraries raise MemoryError, so we match the messages of torch, CUDA, C++, the dynamic loader, threads and the OS.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can(no|')t allocate memory|not enough memory|bad_alloc|ALLOC_FAILED|Storage size calculation "
    r"overflowed|failed to map segment|can't start new thread",
    re.IGNORECASE,
)
_TRIM_AFTER_GROWTH = 2**27  # trim the heap when the process has grown by this many bytes beyond its peak use
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno == errno.ENOMEM
    if isinstance(error, RunError | ValueError):  # our own errors are already clear, and may quote a user's text
        return False
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    """Turn any out-of-memory error in the block into a ``RunError`` that suggests ``remedy``."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError("\n".join([f"Out of memory. {remedy}", *getattr(error, "__notes__", ())])) from None
        raise


def machine_memory() -> float:
    """Return the bytes of RAM and swap of this machine or its container. Outside Linux, return infinity."""
    try:
        kilobytes = dict(re.findall(r"(\w+):\s+(\d+)", Path("/proc/meminfo").read_text()))
    except OSError:
        return math.inf
    limits = [1024 * int(kilobytes["MemTotal"])]
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(name).read_text()))
    return min(limits) + 1024 * int(kilobytes.get("SwapTotal", 0))


def require_memory(needed: int, what: str, remedy: str) -> None:
    """Raise an error if ``needed`` bytes cannot fit. Linux would allow the allocation, and later kill the process."""
    if needed > (available := machine_memory()):
        raise RunError(
            f"Out of memory. {what} needs at least {needed / 2**30:,.1f} GiB, and this machine has "
            f"{available / 2**30:,.1f} GiB. {remedy}"
        )


class _HeapTrimmer:
    """Returns the free gaps in glibc's heap to the system.

    Gaps build up when large tensors are freed between small long-lived ones, or when tensors grow at each step. A call
    trims only after the process has grown well past its peak, because reusing a trimmed page costs a page fault. Pass
    ``afresh`` when switching to other work, to trim at once and forget the earlier peak.
    """

    def __init__(self) -> None:
        self._peak_in_use = 0 if platform.libc_ver()[0] == "glibc" else math.inf

    def __call__(self, afresh: bool = False) -> None:
        if self._peak_in_use < math.inf and (afresh or _resident_bytes() > self._peak_in_use + _TRIM_AFTER_GROWTH):
            ctypes.CDLL(None).malloc_trim(0)
            self._peak_in_use = _resident_bytes() if afresh else max(self._peak_in_use, _resident_bytes())


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


trim_heap = _HeapTrimmer()
