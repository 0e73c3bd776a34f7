"""The values and the control flow that kernels are written in.

A kernel is a Python function that runs once, on stand-ins whose operators write LLVM's assembly. So a plain ``if`` or
``for`` is decided as it compiles, and ``when`` and ``loop`` as it runs. Vectors are explicit, and nothing is reordered
or fused behind the writer's back: results do not depend on what an optimizer happens to find.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from fpharness.kernels.cpu.jit.target import LANES


class Type(NamedTuple):
    element: str  # in LLVM's spelling
    lanes: int = 0  # none, for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def suffix(self) -> str:
        """Its part in the name of an intrinsic."""
        element = {"float": "f32", "half": "f16"}.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element


INDEX, FLOAT, POINTER = Type("i64"), Type("float"), Type("ptr")
FLOATS, WORDS = Type("float", LANES), Type("i32", LANES)
_CACHE_LINE = 64


class Listing:
    """The function that is being written. Memory on the stack is claimed in ``entry``, so never inside a loop."""

    def __init__(self) -> None:
        self.entry: list[str] = []
        self.body: list[str] = []
        self.declarations: dict[str, str] = {}
        self.scratch_size = 0  # in bytes, from %scratch on
        self._names = 0

    def name(self) -> str:
        self._names += 1
        return f"v{self._names}"


listings: list[Listing] = []  # a routine is written in the midst of its caller


def write(line: str) -> None:
    listings[-1].body.append(line)


def emit(kind: Type, instruction: str) -> "Value":
    value = Value(kind, f"%{listings[-1].name()}")
    write(f"{value.name} = {instruction}")
    return value


def on_stack(kind: Type) -> "Value":
    """Room for one scalar or vector."""
    value = Value(POINTER, f"%{listings[-1].name()}")
    listings[-1].entry.append(f"{value.name} = alloca {kind}, align {_CACHE_LINE}")
    return value


def in_scratch(size: int) -> "Value":
    """Room for ``size`` bytes that no other thread uses."""
    start = emit(POINTER, f"getelementptr i8, ptr %scratch, i64 {listings[-1].scratch_size}")
    listings[-1].scratch_size += -(-size // _CACHE_LINE) * _CACHE_LINE
    return start


def intrinsic(name: str, kind: Type, *arguments: "Value") -> "Value":
    types = ", ".join(str(argument.type) for argument in arguments)
    listings[-1].declarations[name] = f"declare {kind} @llvm.{name}({types})"
    call = f"call {kind} @llvm.{name}({', '.join(map(str, arguments))})"
    if kind.element != "void":
        return emit(kind, call)
    write(call)
    return Value(kind, "")


def as_type(value: Any, kind: Type) -> "Value":
    """A Python number, or a scalar, as a ``kind``."""
    if not isinstance(value, Value):
        if kind.element == "float":  # LLVM spells a float by the bits of the double that equals it
            text = "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", value))).hex()
        else:
            text = str(int(value))
        return Value(kind, f"splat ({kind.element} {text})" if kind.lanes else text)
    if value.type.lanes or not kind.lanes:
        return value
    value = value.to(kind.element)
    first = emit(kind, f"insertelement {kind} poison, {value}, i32 0")
    return shuffle(first, first, [0] * kind.lanes)


def alike(*values: Any) -> list["Value"]:
    kind = max((value.type for value in values if isinstance(value, Value)), key=lambda kind: kind.lanes)
    return [as_type(value, kind) for value in values]


def _operator(for_floats: str, for_integers: str, mirrored: bool = False) -> Callable[["Value", Any], "Value"]:
    def operate(own: "Value", other: Any) -> "Value":
        left, right = alike(other, own) if mirrored else alike(own, other)
        name = for_floats if left.type.element == "float" else for_integers
        return emit(Type("i1", left.type.lanes) if "cmp" in name else left.type, f"{name} {left}, {right.name}")

    return operate


class Value:
    """A scalar or a vector. Integers wrap around, and divide as those without a sign do."""

    def __init__(self, kind: Type, name: str) -> None:
        self.type, self.name = kind, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A value is not known until the kernel runs: use when() or where()")

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", mirrored=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", mirrored=True)
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __lt__, __le__ = _operator("fcmp olt", "icmp slt"), _operator("fcmp ole", "icmp sle")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt"), _operator("fcmp oge", "icmp sge")
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")

    def __abs__(self) -> "Value":
        return intrinsic(f"fabs.{self.type.suffix}", self.type, self)

    def to(self, element: str, signed: bool = True) -> "Value":
        """The same number as another element. A float must be in an integer's range."""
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


WHOLE = Value(INDEX, str(LANES))


def shuffle(first: Value, second: Value, order: Sequence[int]) -> Value:
    places = ", ".join(f"i32 {place}" for place in order)
    return emit(
        Type(first.type.element, len(order)), f"shufflevector {first}, {second}, <{len(order)} x i32> <{places}>"
    )


def counting(lanes: int = LANES) -> Value:
    """0, 1, 2 and so on."""
    return Value(Type("i32", lanes), f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>")


def where(condition: Value, if_true: Any, if_false: Any) -> Value:
    if_true, if_false = alike(if_true, if_false)
    return emit(if_true.type, f"select {condition}, {if_true}, {if_false}")


class Variable:
    """A value that changes as a loop goes round."""

    def __init__(self, value: Any, kind: Type = FLOATS) -> None:
        self._type, self._place = kind, on_stack(kind)
        self.value = value

    @property
    def value(self) -> Value:
        return emit(self._type, f"load {self._type}, {self._place}")

    @value.setter
    def value(self, value: Any) -> None:
        write(f"store {as_type(value, self._type)}, {self._place}")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    inside, after = listings[-1].name(), listings[-1].name()
    write(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
    yield
    write(f"br label %{after}\n{after}:")


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    """``range``, as the kernel runs."""
    counter, top, inside, after = Variable(start, INDEX), *(listings[-1].name() for _ in range(3))
    write(f"br label %{top}\n{top}:")
    index = counter.value
    write(f"br {index < stop}, label %{inside}, label %{after}\n{inside}:")
    yield index
    counter.value = index + step
    write(f"br label %{top}\n{after}:")


def vectors(count: Value) -> Iterator[tuple[Value, Value]]:
    """Go through ``count`` values a vector at a time. It gives the index, and how many values are left.

    The body is written twice: with ``WHOLE``, which needs no mask, and then for a last vector that is not whole.
    """
    whole = count & -LANES
    for index in loop(0, whole, LANES):
        yield index, WHOLE
    with when((whole < count) & (count > 0)):
        yield whole, count - whole
