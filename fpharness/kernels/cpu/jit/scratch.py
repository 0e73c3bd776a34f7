"""The kernels' working memory. A product packs more than half a megabyte, which a thread's stack may not hold."""

import ctypes
import mmap
import threading


class Scratch(threading.local):
    """Each thread that starts kernels has its own, which its team shares out. It only grows, and is never cleared."""

    _size = _address = 0

    def reserve(self, size: int) -> int:
        """The address of at least ``size`` bytes, which last until this thread's next call."""
        if size > self._size:
            self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # or a forked child would write into ours
            self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
            self._size = size
        return self._address
