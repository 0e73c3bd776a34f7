"""Compiles kernels with llvmlite, and runs them on torch's OpenMP threads.

There are three decorators. A ``Kernel`` runs once for each item, such as a row, in parallel. A ``Program`` runs once on
every thread, and divides its own work, so it can have several parallel phases. A ``Routine`` is called from the others.

Tensors, ints and floats are run-time arguments, even inside tuples. The function sees a tensor as an ``Array``, and a
number as a ``Value``. Anything else, such as a ``bool``, a dtype or ``None``, is a compile-time constant. Each
combination of constants and tensor dtypes is compiled once, and cached in memory. Sizes are integers, so a new shape
compiles nothing.
"""

import ctypes
import mmap
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.cpu.jit import language as ir
from fpharness.kernels.cpu.jit.arithmetic import at_most
from fpharness.kernels.cpu.jit.arrays import Array
from fpharness.kernels.cpu.jit.buffers import Checked, buffer
from fpharness.kernels.cpu.jit.language import FLOAT, INDEX, POINTER, Type, Value, as_type, ceil_div, emit, loop, write
from fpharness.kernels.cpu.jit.target import CPU_FEATURES, LANES, openmp
from fpharness.torch_compat import without_function_modes

# The least work that is worth waking another thread for, counted in values read.
TASK_COST = 2**15
_LOCK = threading.RLock()
_Launcher = Callable[[bool, Sequence[Any]], None]  # starts a compiled program on its run-time arguments


class _Scratch(threading.local):
    """The kernels' working memory. A matmul needs over half a megabyte, which may not fit on a thread's stack.

    Each thread that launches kernels has one buffer, which is divided among its OpenMP threads and never cleared.
    """

    _size = _address = 0

    def reserve(self, size: int) -> int:
        """Return the address of at least ``size`` bytes. It is valid until this thread's next call."""
        if size > self._size:
            self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # private, so that a forked child gets a copy
            self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
            self._size = size
        return self._address


_SCRATCH = _Scratch()


class _Code(NamedTuple):
    address: int
    scratch_size: int  # in bytes, for each thread


@cache
def _engine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    extensions = {"+avx512bf16": "avx512_bf16", "+avx512vnni": "avx512_vnni"} if LANES == 16 else {}
    features = ["-prefer-256-bit", *(flag for flag, name in extensions.items() if CPU_FEATURES.get(name))]
    machine = llvm.Target.from_default_triple().create_target_machine(
        "x86-64-v4" if LANES == 16 else "x86-64-v3", ",".join(features), opt=2, jit=True
    )
    return llvm, machine, llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def _compile_function(name: str, parameters: Sequence[Value], body: Callable[[], None]) -> _Code:
    """Trace ``body`` and compile the IR that it emits. ``%scratch`` must be a parameter, or be defined by ``body``."""
    with _LOCK:
        ir.builders.append(builder := ir.Builder())
        try:
            body()
        finally:
            ir.builders.pop()
        name = f"{name}.{ir.new_name()}"
        llvm, machine, engine = _engine()
        head = f'define void @{name}({", ".join(map(str, parameters))}) nounwind "min-legal-vector-width"="512" {{'
        lines = [*builder.declarations.values(), head, *builder.entry, *builder.body, "ret void", "}"]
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
        return _Code(engine.get_function_address(name), builder.scratch_size)


def _flatten(arguments: Sequence[Any]) -> list[Any]:
    return [field for each in arguments for field in (each if hasattr(each, "_fields") else [each])]


def _unflatten(arguments: Sequence[Any], fields: Iterator[Any]) -> list[Any]:
    return [each._make(islice(fields, len(each))) if hasattr(each, "_fields") else next(fields) for each in arguments]


class Routine:
    """Decorates a subroutine that is compiled once and then called. A plain Python helper would be inlined instead."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function, self._versions = function, dict[tuple[Any, ...], _Code]()

    def __call__(self, *arguments: Any) -> None:
        flat: list[Any] = [as_type(each, INDEX) if type(each) is int else each for each in _flatten(arguments)]
        key = tuple((Array, a.dtype) if isinstance(a, Array) else a.type if isinstance(a, Value) else a for a in flat)
        passed = {i: a.start if isinstance(a, Array) else a for i, a in enumerate(flat) if isinstance(a, Array | Value)}
        if key not in self._versions:
            parameters = {i: Value(value.type, f"%a{i}") for i, value in passed.items()}
            for i, parameter in parameters.items():
                flat[i] = Array(parameter, flat[i].dtype) if isinstance(flat[i], Array) else parameter
            head = [Value(POINTER, "%scratch"), *parameters.values()]
            symbolic = _unflatten(arguments, iter(flat))
            self._versions[key] = _compile_function(self._function.__name__, head, lambda: self._function(*symbolic))
        code = self._versions[key]
        values = [ir.allocate_scratch(code.scratch_size), *passed.values()]
        write(f"call void inttoptr (i64 {code.address} to ptr)({', '.join(map(str, values))})")


class Team:
    """The OpenMP threads that run a ``Program``. Each gets ``scratch_size`` bytes of the memory at ``scratch``."""

    def __init__(self, scratch: Value, scratch_size: Value) -> None:
        self._thread, self._size = (
            emit(Type("i32"), f"call i32 inttoptr (i64 {openmp().addresses[name]} to ptr)()").to("i64")
            for name in ("omp_get_thread_num", "omp_get_num_threads")
        )
        write(f"%scratch = inttoptr {scratch + self._thread * scratch_size} to ptr")

    def parallel_for(self, items: Value, barrier: bool = True) -> Iterator[Value]:
        """Loop over this thread's share of ``items`` independent items. With ``barrier``, then wait for all threads.

        As in torch, each thread gets one contiguous range, so rows stay in the same core's cache between kernels.
        """
        share = ceil_div(items, self._size)
        yield from loop(self._thread * share, at_most((self._thread + 1) * share, items))
        if barrier:
            write(f"call void inttoptr (i64 {openmp().addresses['GOMP_barrier']} to ptr)()")


def _gather(arguments: Sequence[Any], key: list[Any], numbers: list[Any], buffers: list[Tensor]) -> None:
    """Collect the arguments' part of the cache ``key``, and their run-time values in ``numbers``.

    A tensor's run-time value is its address. The tensor itself goes into ``buffers``, which keeps it alive.
    """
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


class Program:
    """Decorates ``function(team, *arguments)``. Calling ``program(cost, *arguments)`` runs it on every thread.

    ``cost`` is roughly the number of values read between two barriers. If it is small, a single thread does the work.
    Results must not depend on the number of threads.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function, self._versions = function, dict[tuple[Any, ...], _Launcher]()

    def __call__(self, cost: int, *arguments: Any) -> None:
        launch, numbers, _buffers = self._prepare(arguments)
        launch(cost >= 2 * TASK_COST, numbers)

    def bound(self, varying: Sequence[Any], fixed: Sequence[Any]) -> Callable[..., None]:
        """Bind the trailing arguments ``fixed``, and return ``run(in_parallel, *numbers)``, which checks nothing.

        ``varying`` holds an example of each leading argument. ``run`` takes the leading arguments as a flat list of
        numbers, with an address in place of each tensor. The tensors in ``fixed`` are checked only once, here. They
        must be contiguous, and their memory must stay allocated for as long as ``run`` is used.
        """
        launch = self._prepare((*varying, *fixed))[0]
        fixed_numbers: list[Any] = []
        _gather(fixed, [], fixed_numbers, [])
        return lambda in_parallel, *numbers: launch(in_parallel, (*numbers, *fixed_numbers))

    def _prepare(self, arguments: Sequence[Any]) -> tuple[_Launcher, list[Any], list[Tensor]]:
        types: list[Any] = []
        numbers: list[Any] = []
        buffers: list[Tensor] = []
        with without_function_modes():  # a function mode would be called for each check
            _gather(arguments, types, numbers, buffers)
        key = tuple(types)
        return self._versions.get(key) or self._versions.setdefault(key, self._compile(arguments)), numbers, buffers

    def _trace(self, team: Team, *arguments: Any) -> None:
        self.function(team, *arguments)

    def _compile(self, arguments: Sequence[Any]) -> _Launcher:
        # OpenMP passes a single pointer, so the run-time arguments are packed into one block, with 8 bytes for each.
        block, struct_codes = Value(POINTER, "%block"), list[str]()

        def load_argument(example: Any) -> Any:
            if isinstance(example, tuple):
                return getattr(example, "_make", tuple)([*map(load_argument, example)])
            example = example.tensor if isinstance(example, Checked) else example
            kind = POINTER if isinstance(example, Tensor) else {int: INDEX, float: FLOAT}.get(type(example))
            if kind is None:
                return example
            value = emit(kind, f"load {kind}, {(Array(block, torch.int64) + len(struct_codes)).start}")
            struct_codes.append("f4x" if kind == FLOAT else "q")
            return Array(value, example.dtype) if isinstance(example, Tensor) else value

        def body() -> None:
            team = Team(scratch=load_argument(0), scratch_size=load_argument(0))
            self._trace(team, *map(load_argument, arguments))

        address, size = _compile_function(self.function.__name__, [block], body)
        pack = struct.Struct("".join(struct_codes)).pack

        def launch(in_parallel: bool, numbers: Sequence[Any]) -> None:
            # Use all of torch's threads or just one. With any other number, OpenMP would stop threads and restart them.
            threads = torch.get_num_threads() if in_parallel else 1
            openmp().run(address, pack(size and _SCRATCH.reserve(threads * size), size, *numbers), threads, 0)

        return launch


class Kernel(Program):
    """Decorates ``function(item, *arguments)``. Launch it as ``kernel(items, cost_per_item, *arguments)``."""

    def __call__(self, items: int, cost: int, *arguments: Any) -> None:  # type: ignore[override]
        super().__call__(items * cost if items > 1 else 0, items, *arguments)

    def _trace(self, team: Team, *arguments: Any) -> None:
        for item in team.parallel_for(arguments[0], barrier=False):
            self.function(item, *arguments[1:])
