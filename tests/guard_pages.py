"""Running the CPU kernels between pages that may not be touched, so that any overrun is a segfault."""

import ctypes
import mmap
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from fpharness.kernels.cpu.jit import compiler
from fpharness.kernels.cpu.jit.buffers import Checked, buffer

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_NO_ACCESS = 0


def _bytes(tensor):
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def fenced(tensor, at_end):
    """A copy of a contiguous tensor, whose last byte or first byte lies against a guard page."""
    page, size = mmap.PAGESIZE, tensor.nbytes
    room = -(-size // page) * page
    memory = mmap.mmap(-1, room + 2 * page, mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    assert _mprotect(start, page, _NO_ACCESS) == _mprotect(start + page + room, page, _NO_ACCESS) == 0
    offset = page + room - size if at_end else page
    ctypes.memmove(start + offset, tensor.data_ptr(), size)
    return torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset).view(tensor.shape)


def _fence_all(argument, at_end, copies):
    """``copies`` gets each tensor and its copy. A tensor that is passed twice has one."""
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)([_fence_all(each, at_end, copies) for each in argument])
    if isinstance(argument, Checked):  # it may be strided, so take its memory from the first value to the last
        shape, strides = argument.tensor.shape, argument.tensor.stride()
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        argument = argument.tensor.as_strided((last + 1,), (1,))
    if not isinstance(argument, torch.Tensor):
        return argument
    tensor = buffer(argument)
    if (place := (tensor.data_ptr(), tensor.nbytes)) not in copies:
        copies[place] = tensor, fenced(tensor, at_end)
    return copies[place][1]


@contextmanager
def _fenced_scratch(at_end):
    held = []

    def reserve(size):
        held.append(fenced(torch.full((size,), -1 if at_end else 0, dtype=torch.int8), at_end))  # NaNs, or zeros
        return held[-1].data_ptr()

    with patch.object(compiler, "_SCRATCH", SimpleNamespace(reserve=reserve)):
        yield


@contextmanager
def guarded():
    """Each kernel runs twice, with a guard before its buffers and after them. It gives the names of those that ran."""
    call, ran = compiler.Program.__call__, set()

    def guarded_call(program, cost, *arguments):
        ran.add(f"{program.function.__module__.rpartition('.')[2]}.{program.function.__name__}")
        first, second = {}, {}
        for at_end, copies in ((False, first), (True, second)):
            with _fenced_scratch(at_end):
                call(program, cost, *_fence_all(arguments, at_end, copies))
        for (tensor, one), (_, other) in zip(first.values(), second.values(), strict=True):
            assert _bytes(one) == _bytes(other), "the result depends on what the scratch held"
            if _bytes(one) != _bytes(tensor):
                ctypes.memmove(tensor.data_ptr(), one.data_ptr(), tensor.nbytes)

    with patch.object(compiler.Program, "__call__", guarded_call):
        yield ran


@contextmanager
def guarded_when_bound(at_end):
    """For a kernel that is bound to its weights, and is then passed the addresses of tensors that its caller makes."""
    bound, new_empty, empty_like, copies = compiler.Program.bound, torch.Tensor.new_empty, torch.empty_like, {}
    with (
        _fenced_scratch(at_end),
        patch.object(compiler.Program, "bound", lambda own, a, b: bound(own, a, _fence_all(b, at_end, copies))),
        patch.object(torch.Tensor, "new_empty", lambda *args, **kwargs: fenced(new_empty(*args, **kwargs), at_end)),
        patch.object(torch, "empty_like", lambda *args, **kwargs: fenced(empty_like(*args, **kwargs), at_end)),
    ):
        yield
