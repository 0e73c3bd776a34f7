"""``Array``, a kernel's view of a tensor's memory. Indices are not checked here: see ``buffers.py``."""

from typing import Any

import torch

from fpharness.kernels.cpu.jit import language as ir
from fpharness.kernels.cpu.jit.arithmetic import at_most
from fpharness.kernels.cpu.jit.language import FULL_VECTOR, Type, Value, Variable, as_type, loop, vectors, when, where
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


def lane_mask(remaining: Value, lanes: int = LANES) -> Value:
    """Return a mask that is true in the first ``remaining`` lanes."""
    if remaining is FULL_VECTOR:
        return as_type(1, Type("i1", lanes))
    return ir.lane_indices(lanes) < at_most(remaining, lanes)


def _upcast(stored: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:
        return (stored.to("i32", signed=False) << 16).bits_as("float")
    if dtype == torch.float16:
        return stored.bits_as("half").to("float")
    return stored.to("float") if dtype == torch.int8 else stored


def _downcast(value: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:  # round to nearest even by hand, since the CPU's instruction flushes subnormals
        bits = value.bits_as("i32")
        return where(value.equals(value), (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16, 0x7FC0).to("i16")
    return value.to("half").bits_as("i16") if dtype == torch.float16 else value.to(_ELEMENTS[dtype])


class Array:
    """A typed pointer. ``array[i]`` accesses one value, ``load`` and ``store`` a vector, and ``array + n`` offsets it.

    FP16, BF16 and INT8 are upcast to FP32 when loaded, and cast back when stored. The ``_bits`` methods do not convert.
    If ``remaining`` is given, only that many lanes touch memory, and a load fills the others with zeros.
    Kernels write ``array and array + n`` to offset an array that may be None.
    """

    def __init__(self, start: Value, dtype: torch.dtype) -> None:
        if dtype not in _ELEMENTS:
            raise TypeError(f"A CPU kernel cannot take a tensor of {dtype}")
        self.start, self.dtype, self._element = start, dtype, _ELEMENTS[dtype]

    @staticmethod
    def scratch(count: int, dtype: torch.dtype = torch.float32) -> "Array":
        """Return an uninitialized array that only the running thread uses."""
        return Array(ir.allocate_scratch(count * dtype.itemsize), dtype)

    def __add__(self, offset: Any) -> "Array":
        target = ir.emit(ir.POINTER, f"getelementptr {self._element}, {self.start}, {as_type(offset, ir.INDEX)}")
        return Array(target, self.dtype)

    def __getitem__(self, index: Any) -> Value:
        return self.load(index, lanes=0)

    def __setitem__(self, index: Any, value: Value) -> None:
        self.store(index, value)

    def load(self, index: Any, remaining: Value | None = None, lanes: int = LANES) -> Value:
        return _upcast(self.load_bits(index, remaining, lanes), self.dtype)

    def store(self, index: Any, value: Value, remaining: Value | None = None) -> None:
        self.store_bits(index, _downcast(value, self.dtype), remaining)

    def prefetch(self, index: Any, level: int = 2) -> None:
        """Start loading this address into the given cache level. An index out of bounds is harmless."""
        hints = (as_type(hint, Type("i32")) for hint in (0, 4 - level, 1))
        ir.intrinsic("prefetch.p0", Type("void"), (self + index).start, *hints)

    def load_bits(self, index: Any, remaining: Value | None = None, lanes: int = LANES) -> Value:
        kind, target = Type(self._element, lanes), self + index
        if remaining is None or remaining is FULL_VECTOR:
            return ir.emit(kind, f"load {kind}, {target.start}, align 1")
        result = Variable(0, kind)
        with when(remaining >= lanes):  # a branch costs less than a mask
            result.value = target.load_bits(0, None, lanes)
        with when(remaining < lanes):
            result.value = target._load_part(kind, remaining)
        return result.value

    def store_bits(self, index: Any, bits: Value, remaining: Value | None = None) -> None:
        lanes, target = bits.type.lanes, self + index
        if remaining is None or remaining is FULL_VECTOR:
            ir.write(f"store {bits}, {target.start}, align 1")
            return
        with when(remaining >= lanes):
            target.store_bits(0, bits)
        with when(remaining < lanes):
            target._store_part(bits, remaining)

    def _load_part(self, kind: Type, remaining: Value) -> Value:
        if LANES == 16:
            mask = lane_mask(remaining, kind.lanes)
            return ir.intrinsic(f"masked.load.{kind.suffix}.p0", kind, self.start, _ALIGNMENT, mask, as_type(0, kind))
        staging = Array(ir.allocate_on_stack(kind), self.dtype)  # AVX2 cannot mask 8-bit or 16-bit lanes
        staging.store_bits(0, as_type(0, kind))
        for lane in loop(0, remaining):
            staging.store_bits(lane, self.load_bits(lane, None, 0))
        return staging.load_bits(0, None, kind.lanes)

    def _store_part(self, bits: Value, remaining: Value) -> None:
        if LANES == 16:
            mask = lane_mask(remaining, bits.type.lanes)
            ir.intrinsic(f"masked.store.{bits.type.suffix}.p0", Type("void"), bits, self.start, _ALIGNMENT, mask)
            return
        staging = Array(ir.allocate_on_stack(bits.type), self.dtype)
        staging.store_bits(0, bits)
        for lane in loop(0, remaining):
            self.store_bits(lane, staging.load_bits(lane, None, 0))


def copy(out: Array, source: Array, count: Value) -> None:
    for index, remaining in vectors(count):
        out.store(index, source.load(index, remaining), remaining)
