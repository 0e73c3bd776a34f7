"""A tensor's memory, as a kernel sees it. Whatever its type, numbers are read as FP32 and rounded as they are written.

Nothing checks an index: ``buffers.py`` has checked the tensors before the kernel starts.
"""

from typing import Any

import torch

from fpharness.kernels.cpu.jit.arithmetic import at_most
from fpharness.kernels.cpu.jit.language import (
    INDEX,
    POINTER,
    WHOLE,
    Type,
    Value,
    Variable,
    as_type,
    counting,
    emit,
    in_scratch,
    intrinsic,
    loop,
    on_stack,
    vectors,
    when,
    where,
    write,
)
from fpharness.kernels.cpu.jit.target import LANES

_ELEMENTS = {
    torch.float32: "float",
    torch.float16: "i16",
    torch.bfloat16: "i16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.bool: "i8",
}
_ALIGNMENT = Value(Type("i32"), "1")


def within(left: Value, lanes: int = LANES) -> Value:
    """Which lanes of a vector hold one of the ``left`` values."""
    if left is WHOLE:
        return as_type(1, Type("i1", lanes))
    return counting(lanes) < at_most(left, lanes)


def _decoded(stored: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:
        return (stored.to("i32", signed=False) << 16).bits_as("float")
    if dtype == torch.float16:
        return stored.bits_as("half").to("float")
    return stored.to("float") if dtype == torch.int8 else stored


def _encoded(value: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:  # the CPU's own instruction would flush subnormals
        bits = value.bits_as("i32")
        return where(value.equals(value), (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16, 0x7FC0).to("i16")
    return value.to("half").bits_as("i16") if dtype == torch.float16 else value.to(_ELEMENTS[dtype])


class Array:
    """With ``left``, a vector ends after that many values: the rest is read as zeros, and is not written."""

    def __init__(self, start: Value, dtype: torch.dtype) -> None:
        if dtype not in _ELEMENTS:
            raise TypeError(f"A CPU kernel cannot take a tensor of {dtype}")
        self.start, self.dtype, self._element = start, dtype, _ELEMENTS[dtype]

    @staticmethod
    def scratch(count: int, dtype: torch.dtype = torch.float32) -> "Array":
        """The thread's own, and not cleared."""
        return Array(in_scratch(count * dtype.itemsize), dtype)

    def __add__(self, offset: Any) -> "Array":
        place = emit(POINTER, f"getelementptr {self._element}, {self.start}, {as_type(offset, INDEX)}")
        return Array(place, self.dtype)

    def __getitem__(self, index: Any) -> Value:
        return self.load(index, lanes=0)

    def __setitem__(self, index: Any, value: Value) -> None:
        self.store(index, value)

    def load(self, index: Any, left: Value | None = None, lanes: int = LANES) -> Value:
        return _decoded(self.load_bits(index, left, lanes), self.dtype)

    def store(self, index: Any, value: Value, left: Value | None = None) -> None:
        self.store_bits(index, _encoded(value, self.dtype), left)

    def prefetch(self, index: Any, level: int = 2) -> None:
        """Start to fetch it into that level of the cache. No index does harm."""
        hints = (as_type(hint, Type("i32")) for hint in (0, 4 - level, 1))
        intrinsic("prefetch.p0", Type("void"), (self + index).start, *hints)

    def load_bits(self, index: Any, left: Value | None = None, lanes: int = LANES) -> Value:
        kind, place = Type(self._element, lanes), self + index
        if left is None or left is WHOLE:
            return emit(kind, f"load {kind}, {place.start}, align 1")
        result = Variable(0, kind)
        with when(left >= lanes):  # a branch costs less than a mask
            result.value = place.load_bits(0, None, lanes)
        with when(left < lanes):
            result.value = place._load_part(kind, left)
        return result.value

    def store_bits(self, index: Any, bits: Value, left: Value | None = None) -> None:
        lanes, place = bits.type.lanes, self + index
        if left is None or left is WHOLE:
            write(f"store {bits}, {place.start}, align 1")
            return
        with when(left >= lanes):
            place.store_bits(0, bits)
        with when(left < lanes):
            place._store_part(bits, left)

    def _load_part(self, kind: Type, left: Value) -> Value:
        if LANES == 16:
            mask = within(left, kind.lanes)
            return intrinsic(f"masked.load.{kind.suffix}.p0", kind, self.start, _ALIGNMENT, mask, as_type(0, kind))
        (spare := Array(on_stack(kind), self.dtype)).store_bits(0, as_type(0, kind))  # AVX2 masks no narrow element
        for lane in loop(0, left):
            spare.store_bits(lane, self.load_bits(lane, None, 0))
        return spare.load_bits(0, None, kind.lanes)

    def _store_part(self, bits: Value, left: Value) -> None:
        if LANES == 16:
            mask = within(left, bits.type.lanes)
            intrinsic(f"masked.store.{bits.type.suffix}.p0", Type("void"), bits, self.start, _ALIGNMENT, mask)
            return
        (spare := Array(on_stack(bits.type), self.dtype)).store_bits(0, bits)
        for lane in loop(0, left):
            self.store_bits(lane, spare.load_bits(lane, None, 0))


def copy(out: Array, source: Array, count: Value) -> None:
    for index, left in vectors(count):
        out.store(index, source.load(index, left), left)
