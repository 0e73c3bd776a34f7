"""The values and the control flow that CPU kernels are written in.

A kernel is a Python function that is traced once, much as in Triton. Its arguments are symbolic ``Value`` objects, and
each operation on one appends a line of LLVM IR to the function being built. So Python's own ``if`` and ``range`` run at
compile time, to specialize and unroll the code, while ``when`` and ``loop`` emit branches and loops that run later:

    for index, remaining in vectors(count):
        out.store(index, values.load(index, remaining) * 2, remaining)

Nothing is vectorized, reordered or fused automatically, so results do not depend on what LLVM's optimizer finds.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from fpharness.kernels.cpu.jit.target import LANES


class Type(NamedTuple):
    element: str  # LLVM's name for it, such as "float" or "i32"
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def suffix(self) -> str:
        """Return the type as the names of LLVM's intrinsics spell it, such as ``v16f32``."""
        element = {"float": "f32", "half": "f16"}.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element


INDEX, FLOAT, POINTER = Type("i64"), Type("float"), Type("ptr")
FLOATS, WORDS = Type("float", LANES), Type("i32", LANES)
_CACHE_LINE = 64


class Builder:
    """Collects the IR of one function."""

    def __init__(self) -> None:
        self.entry: list[str] = []  # stack allocations come first, so that no loop repeats them
        self.body: list[str] = []
        self.declarations: dict[str, str] = {}
        self.scratch_size = 0  # in bytes


builders: list[Builder] = []  # a stack, because a Routine is compiled while its caller is still being traced
_serial_numbers = itertools.count()


def new_name() -> str:
    return f"v{next(_serial_numbers)}"


def write(line: str) -> None:
    builders[-1].body.append(line)


def emit(kind: Type, instruction: str) -> "Value":
    value = Value(kind, f"%{new_name()}")
    write(f"{value.name} = {instruction}")
    return value


def allocate_on_stack(kind: Type) -> "Value":
    pointer = Value(POINTER, f"%{new_name()}")
    builders[-1].entry.append(f"{pointer.name} = alloca {kind}, align {_CACHE_LINE}")
    return pointer


def allocate_scratch(size: int) -> "Value":
    """Return a pointer to ``size`` bytes that only the running thread uses."""
    pointer = emit(POINTER, f"getelementptr i8, ptr %scratch, i64 {builders[-1].scratch_size}")
    builders[-1].scratch_size += ceil_div(size, _CACHE_LINE) * _CACHE_LINE
    return pointer


def ceil_div(count: Any, size: Any) -> Any:
    """Divide and round up. It works on Python's integers and on symbolic ones."""
    return (count + size - 1) // size


def intrinsic(name: str, kind: Type, *arguments: "Value") -> "Value":
    types = ", ".join(str(argument.type) for argument in arguments)
    builders[-1].declarations[name] = f"declare {kind} @llvm.{name}({types})"
    call = f"call {kind} @llvm.{name}({', '.join(map(str, arguments))})"
    if kind.element != "void":
        return emit(kind, call)
    write(call)
    return Value(kind, "")


def as_type(value: Any, kind: Type) -> "Value":
    """Turn a Python number into a constant of type ``kind``, or broadcast a scalar if ``kind`` is a vector."""
    if not isinstance(value, Value):
        if kind.element == "float":  # LLVM spells a float constant with the bits of the equal double
            text = "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", value))).hex()
        else:
            text = str(int(value))
        return Value(kind, f"splat ({kind.element} {text})" if kind.lanes else text)
    if value.type.lanes or not kind.lanes:
        return value
    value = value.to(kind.element)
    first = emit(kind, f"insertelement {kind} poison, {value}, i32 0")
    return shuffle(first, first, [0] * kind.lanes)


def broadcast(*values: Any) -> list["Value"]:
    kind = max((value.type for value in values if isinstance(value, Value)), key=lambda kind: kind.lanes)
    return [as_type(value, kind) for value in values]


def _operator(for_floats: str, for_integers: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def operate(self: "Value", other: Any) -> "Value":
        left, right = broadcast(other, self) if reflected else broadcast(self, other)
        name = for_floats if left.type.element == "float" else for_integers
        return emit(Type("i1", left.type.lanes) if "cmp" in name else left.type, f"{name} {left}, {right.name}")

    return operate


class Value:
    """A symbolic scalar or vector. Integers wrap around, compare as signed, and divide and shift as unsigned."""

    def __init__(self, kind: Type, name: str) -> None:
        self.type, self.name = kind, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A value is not known until the kernel runs: use when() or where()")

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", reflected=True)
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __lt__, __le__ = _operator("fcmp olt", "icmp slt"), _operator("fcmp ole", "icmp sle")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt"), _operator("fcmp oge", "icmp sge")
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")

    def __abs__(self) -> "Value":
        return intrinsic(f"fabs.{self.type.suffix}", self.type, self)

    def to(self, element: str, signed: bool = True) -> "Value":
        """Convert to another element type. A float that is converted to an integer must be within its range."""
        old, kind = self.type.element, Type(element, self.type.lanes)
        if old == element:
            return self
        if old[0] == element[0] == "i":
            cast = "trunc" if int(old[1:]) > int(element[1:]) else "sext" if signed else "zext"
        elif "i" in (old[0], element[0]):
            cast = "sitofp" if old[0] == "i" else "fptosi"
        else:
            cast = "fpext" if old == "half" else "fptrunc"
        return emit(kind, f"{cast} {self} to {kind}")

    def bits_as(self, element: str, lanes: int | None = None) -> "Value":
        kind = Type(element, self.type.lanes if lanes is None else lanes)
        return self if kind == self.type else emit(kind, f"bitcast {self} to {kind}")


# Passing this as ``remaining`` tells a load or a store that it needs no mask.
FULL_VECTOR = Value(INDEX, str(LANES))


def shuffle(first: Value, second: Value, order: Sequence[int]) -> Value:
    """Concatenate the two vectors, and pick the lanes listed in ``order``."""
    mask = f"<{len(order)} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
    return emit(Type(first.type.element, len(order)), f"shufflevector {first}, {second}, {mask}")


def lane_indices(lanes: int = LANES) -> Value:
    return Value(Type("i32", lanes), f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>")


def where(condition: Value, if_true: Any, if_false: Any) -> Value:
    if_true, if_false = broadcast(if_true, if_false)
    return emit(if_true.type, f"select {condition}, {if_true}, {if_false}")


class Variable:
    """A mutable value, such as an accumulator.

    A plain Python variable cannot carry a value out of a ``loop`` or a ``when``, because their bodies are only traced.
    """

    def __init__(self, value: Any, kind: Type = FLOATS) -> None:
        self._type, self._pointer = kind, allocate_on_stack(kind)
        self.value = value

    @property
    def value(self) -> Value:
        return emit(self._type, f"load {self._type}, {self._pointer}")

    @value.setter
    def value(self, value: Any) -> None:
        write(f"store {as_type(value, self._type)}, {self._pointer}")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    inside, after = new_name(), new_name()
    write(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
    yield
    write(f"br label %{after}\n{after}:")


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    """Emit a loop like ``range``. It yields once, with a symbolic index, so that the body is traced once."""
    counter = Variable(start, INDEX)
    top, inside, after = (new_name() for _ in range(3))
    write(f"br label %{top}\n{top}:")
    index = counter.value
    write(f"br {index < stop}, label %{inside}, label %{after}\n{inside}:")
    yield index
    counter.value = index + step
    write(f"br label %{top}\n{after}:")


def vectors(count: Value) -> Iterator[tuple[Value, Value]]:
    """Emit a loop over ``count`` values, one vector at a time. Yield the index and the number of values remaining.

    The body is traced twice: once for the full vectors, without masks, and once for a partial vector at the end.
    """
    tail = count & -LANES
    for index in loop(0, tail, LANES):
        yield index, FULL_VECTOR
    with when((tail < count) & (count > 0)):
        yield tail, count - tail
