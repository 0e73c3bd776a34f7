"""Every setting of ours that holds for a whole process. docs/performance.md says when each is applied."""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """For a process that is ours, before torch first multiplies. Each setting yields to the user's own."""
    keep_freed_memory()
    _limit_kernel_caches()


@cache
def keep_freed_memory() -> None:
    """Ask glibc to keep up to 512 MiB of freed blocks.

    By default it hands large blocks back to the system, and every batch faults their pages in again. That costs
    most in half precision, where each product makes widened copies.
    """
    tuned = {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys()
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)


def _limit_kernel_caches() -> None:
    """Keep 64 compiled kernels in each of oneDNN's two caches.

    Nearly every batch has a new shape. The default of 1,024 is hardly faster, and its entries pin gigabytes of
    freed heap between them. The sizes are read once, at the process's first use of oneDNN.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
