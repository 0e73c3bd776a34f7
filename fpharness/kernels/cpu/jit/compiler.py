"""Compiling a kernel for the types that it is called with, and running it on torch's threads.

A tensor, an ``int`` and a ``float`` are passed as the kernel runs, also inside tuples. Anything else, such as a
``bool``, a type or ``None``, is fixed as it compiles.
"""

import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit.arithmetic import at_most
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked, buffer
from fpharness.kernels.cpu.jit.language import (
    FLOAT,
    INDEX,
    POINTER,
    Listing,
    Type,
    Value,
    as_type,
    emit,
    in_scratch,
    listings,
    loop,
    write,
)
from fpharness.kernels.cpu.jit.scratch import Scratch
from fpharness.kernels.cpu.jit.target import CPU_FEATURES, LANES, openmp
from fpharness.torch_compat import without_function_modes

TASK_COST = 2**15  # in values that are read: less work than this does not repay waking a thread
_LOCK = threading.RLock()
_NUMBERS = count()
_SCRATCH = Scratch()


class _Code(NamedTuple):
    address: int
    scratch_size: int  # in bytes, for each thread


@cache
def _engine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    units = {"+avx512bf16": "avx512_bf16", "+avx512vnni": "avx512_vnni"} if LANES == 16 else {}
    features = ["-prefer-256-bit", *(flag for flag, name in units.items() if CPU_FEATURES.get(name))]
    machine = llvm.Target.from_default_triple().create_target_machine(
        "x86-64-v4" if LANES == 16 else "x86-64-v3", ",".join(features), opt=2, jit=True
    )
    return llvm, machine, llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def _compiled(name: str, parameters: Sequence[Value], body: Callable[[], None]) -> _Code:
    """A function whose code ``body`` writes. It finds its scratch at ``%scratch``."""
    with _LOCK:
        listings.append(listing := Listing())
        try:
            body()
        finally:
            listings.pop()
        name, (llvm, machine, engine) = f"{name}{next(_NUMBERS)}", _engine()
        head = f'define void @{name}({", ".join(map(str, parameters))}) nounwind "min-legal-vector-width"="512" {{'
        lines = [*listing.declarations.values(), head, *listing.entry, *listing.body, "ret void", "}"]
        module = llvm.parse_assembly("\n".join(lines))
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_jump_threading_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        engine.add_module(module)
        engine.finalize_object()
        return _Code(engine.get_function_address(name), listing.scratch_size)


def _fields_of(arguments: Sequence[Any]) -> list[Any]:
    return [field for each in arguments for field in (each if hasattr(each, "_fields") else [each])]


def _grouped_like(arguments: Sequence[Any], fields: Iterator[Any]) -> list[Any]:
    return [each._make(islice(fields, len(each))) if hasattr(each, "_fields") else next(fields) for each in arguments]


class Routine:
    """Decorates a part that kernels share, so that it is compiled once. A named tuple is passed field by field."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function, self._versions = function, dict[tuple[Any, ...], _Code]()

    def __call__(self, *arguments: Any) -> None:
        given: list[Any] = [as_type(each, INDEX) if type(each) is int else each for each in _fields_of(arguments)]
        key = tuple((Array, a.dtype) if isinstance(a, Array) else a.type if isinstance(a, Value) else a for a in given)
        passed = {
            i: a.start if isinstance(a, Array) else a for i, a in enumerate(given) if isinstance(a, Array | Value)
        }
        if key not in self._versions:
            parameters = {i: Value(value.type, f"%a{i}") for i, value in passed.items()}
            for i, parameter in parameters.items():
                given[i] = Array(parameter, given[i].dtype) if isinstance(given[i], Array) else parameter
            head = [Value(POINTER, "%scratch"), *parameters.values()]
            own = _grouped_like(arguments, iter(given))
            self._versions[key] = _compiled(self._function.__name__, head, lambda: self._function(*own))
        code = self._versions[key]
        values = [in_scratch(code.scratch_size), *passed.values()]
        write(f"call void inttoptr (i64 {code.address} to ptr)({', '.join(map(str, values))})")


class Team:
    """The threads that run a program."""

    def __init__(self, scratch: Value, scratch_size: Value) -> None:
        """At the address ``scratch``, there are ``scratch_size`` bytes for each of them."""
        self._own, self._size = (
            emit(Type("i32"), f"call i32 inttoptr (i64 {openmp().addresses[name]} to ptr)()").to("i64")
            for name in ("omp_get_thread_num", "omp_get_num_threads")
        )
        write(f"%scratch = inttoptr {scratch + self._own * scratch_size} to ptr")

    def share(self, items: Value, wait: bool = True) -> Iterator[Value]:
        """Go through this thread's items, and wait for the others. Items must not depend on one another.

        As in torch, each thread gets one run of them, so that rows stay in one core's cache from kernel to kernel.
        """
        each = (items + self._size - 1) // self._size
        yield from loop(self._own * each, at_most((self._own + 1) * each, items))
        if wait:
            write(f"call void inttoptr (i64 {openmp().addresses['GOMP_barrier']} to ptr)()")


def _gather(arguments: Sequence[Any], key: list[Any], numbers: list[Any], buffers: list[Tensor]) -> None:
    """Add what the code depends on to ``key``, and what it is passed to ``numbers``, which point into ``buffers``."""
    for argument in arguments:
        kind = type(argument)
        if kind is int or kind is float:
            key.append(kind)
            numbers.append(argument)
        elif argument is None or kind is bool:
            key.append(argument)
        elif kind is Checked or isinstance(argument, Tensor):
            buffers.append(tensor := argument.tensor if kind is Checked else buffer(argument))
            key.append((Tensor, tensor.dtype))
            numbers.append(tensor.data_ptr())
        elif isinstance(argument, tuple):
            _gather(argument, key, numbers, buffers)
        else:
            key.append(argument)


class _Version(NamedTuple):
    """A program, compiled for one combination of types."""

    code: _Code
    pack: Callable[..., bytes]

    def run(self, in_parallel: bool, numbers: Sequence[Any]) -> None:
        # A team of another size than torch's would make OpenMP end threads, and start them again.
        threads = torch.get_num_threads() if in_parallel else 1
        address, size = self.code
        openmp().run(address, self.pack(size and _SCRATCH.reserve(threads * size), size, *numbers), threads, 0)


class Program:
    """Decorates ``function(team, *arguments)``, which ``program(cost, *arguments)`` runs on every thread.

    ``cost`` is about how many values are read between two waits. No result may depend on the number of threads.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function, self._versions = function, dict[tuple[Any, ...], _Version]()

    def __call__(self, cost: int, *arguments: Any) -> None:
        version, numbers, _buffers = self._prepared(arguments)
        version.run(cost >= 2 * TASK_COST, numbers)

    def bound(self, varying: Sequence[Any], fixed: Sequence[Any]) -> Callable[..., None]:
        """``run(in_parallel, *numbers)``, with numbers and the addresses of buffers for arguments like ``varying``.

        The tensors in ``fixed`` are checked only now, so they must be buffers that nobody else can free.
        """
        version = self._prepared((*varying, *fixed))[0]
        _gather(fixed, [], rest := list[Any](), [])
        return lambda in_parallel, *numbers: version.run(in_parallel, (*numbers, *rest))

    def _prepared(self, arguments: Sequence[Any]) -> tuple[_Version, list[Any], list[Tensor]]:
        types: list[Any] = []
        numbers: list[Any] = []
        buffers: list[Tensor] = []
        with without_function_modes():  # a function mode would be called for each check
            _gather(arguments, types, numbers, buffers)
        key = tuple(types)
        return self._versions.get(key) or self._versions.setdefault(key, self._compile(arguments)), numbers, buffers

    def _write(self, team: Team, *arguments: Any) -> None:
        self.function(team, *arguments)

    def _compile(self, arguments: Sequence[Any]) -> _Version:
        block, codes = Value(POINTER, "%block"), list[str]()

        def stand_in(example: Any) -> Any:
            if isinstance(example, tuple):
                return getattr(example, "_make", tuple)([*map(stand_in, example)])
            example = example.tensor if isinstance(example, Checked) else example
            kind = POINTER if isinstance(example, Tensor) else {int: INDEX, float: FLOAT}.get(type(example))
            if kind is None:
                return example
            value = emit(kind, f"load {kind}, {(Array(block, torch.int64) + len(codes)).start}")
            codes.append("f4x" if kind == FLOAT else "q")
            return Array(value, example.dtype) if isinstance(example, Tensor) else value

        def body() -> None:
            team = Team(scratch=stand_in(0), scratch_size=stand_in(0))
            self._write(team, *map(stand_in, arguments))

        return _Version(_compiled(self.function.__name__, [block], body), struct.Struct("".join(codes)).pack)


class Kernel(Program):
    """Decorates ``function(item, *arguments)``, which ``kernel(items, cost, *arguments)`` runs for each item."""

    def __call__(self, items: int, cost: int, *arguments: Any) -> None:  # type: ignore[override]
        super().__call__(items * cost if items > 1 else 0, items, *arguments)

    def _write(self, team: Team, *arguments: Any) -> None:
        for item in team.share(arguments[0], wait=False):
            self.function(item, *arguments[1:])
