"""Working memory for the kernels. A matmul needs over half a megabyte, which may not fit on a thread's stack."""

import ctypes
import mmap
import threading


class Scratch(threading.local):
    """One buffer for each thread that launches kernels, divided among its OpenMP threads. It is never cleared."""

    _size = _address = 0

    def reserve(self, size: int) -> int:
        """Return the address of at least ``size`` bytes. It is valid until this thread's next call."""
        if size > self._size:
            self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # private, so that a forked child gets a copy
            self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
            self._size = size
        return self._address
