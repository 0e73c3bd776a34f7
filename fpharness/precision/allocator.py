"""Keeping freed memory for the next batch, when training on a CPU."""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def keep_freed_memory() -> None:
    """Ask glibc to keep up to 512 MiB of freed blocks, unless the user has set its thresholds.

    By default it hands large blocks back to the system, and every batch faults their pages in again. That costs
    most in half precision, where each product makes widened copies.
    """
    tuned = {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys()
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)
