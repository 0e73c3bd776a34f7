"""The settings that we change for a whole process. docs/performance.md says when each is applied."""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Tune a process that we own. Call it before torch's first matmul. Settings that the user has made are kept."""
    keep_freed_memory(large_blocks=False)
    _limit_kernel_caches()


@cache
def keep_freed_memory(large_blocks: bool) -> None:
    """Ask glibc to keep up to 512 MiB of freed memory.

    By default it returns large blocks to the system, and every batch then takes page faults to get them back. That is
    slowest in half precision, where each matmul makes upcast copies.

    ``large_blocks`` also keeps blocks of 32 to 256 MiB, such as a user's logits and their gradients, at the price of
    more gaps in the heap. Our own models do not need this option, because their loss runs in chunks.
    """
    set_by_user = {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys()
    if platform.libc_ver()[0] == "glibc" and not set_by_user:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        if large_blocks:
            libc.mallopt(_M_MMAP_THRESHOLD, 2**28)  # glibc refuses this before version 2.35, and keeps the value above
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)


def _limit_kernel_caches() -> None:
    """Keep only 64 compiled kernels in each of oneDNN's two caches.

    Nearly every batch has a new shape, so the default of 1,024 kernels is hardly faster. The extra kernels also pin
    gigabytes of freed heap, which then cannot be returned to the system. oneDNN reads these variables once, when the
    process first uses it.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
