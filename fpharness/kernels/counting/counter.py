"""Counts matmul FLOPs by the format that the operands were rounded to, whether or not that format is emulated.

The counter is a dispatch mode, so it sees every matmul that torch runs: in both passes, and outside any model. Our own
kernels bypass the dispatcher or give it upcast operands, so they report their FLOPs and their format themselves.

The counter recognizes a weight through its casts, views and elementwise edits. It matches a backward matmul to the
forward one by the sequence number of their autograd node. It cannot see inside a custom CUDA kernel.
"""

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fpharness.kernels.context import current_context
from fpharness.kernels.counting.formulas import FORMULAS, FUSED_BACKWARD, MASKED_BACKWARD
from fpharness.kernels.dispatch.passive import PassiveMode
from fpharness.numerics.modes import Mode
from fpharness.torch_compat import (
    current_node_number,
    dispatch_mode_at,
    dispatch_mode_count,
    latest_node_number,
    uncompiled,
    without_function_modes,
)


class Site(NamedTuple):
    """Identifies a matmul of the forward pass. Its backward matmuls are counted under the same site."""

    weight: int | None = None  # the id of the parameter among its operands
    planned: Mode | None = None  # the mode that the plan gives this pass, or None outside the wrapped models
    learns: bool = False  # whether that parameter gets a gradient from this matmul


class _Forward(NamedTuple):
    site: Site
    flops: int
    emulated: str | None


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class FlopCounter(PassiveMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops: Counter[tuple[str, Site]] = Counter()  # by format and site
        self.paused = False
        self._emulated: str | None = None
        # For each tensor derived from a weight, by its id: a weak reference to the tensor, and the weight.
        self._derived: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}
        self._forwards: dict[int, _Forward] = {}  # by the autograd node's sequence number

    @uncompiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (self.paused or self.idle):
            name = func.__name__.partition(".")[0]
            with without_function_modes():
                if name in FORMULAS:
                    self._count(*FORMULAS[name](result, *args))
                elif name in FUSED_BACKWARD and (forward := self._matching_forward()):
                    gradients = sum(args[-1][:2]) if name in MASKED_BACKWARD else 2
                    self._count(gradients * forward.flops, args[:1])
                elif args:
                    self._follow_weights(name, args, result)
        return result

    def _follow_weights(self, name: str, args: Sequence[Any], result: Any) -> None:
        """Remember the results that count as a weight: a view, an elementwise edit, or a concatenation of weights."""
        operands = args[0] if name in ("cat", "stack") else args
        weights = [operand for operand in operands if self.parameter_behind(operand) is not None]
        if weights and name not in ("embedding", "index", "index_select") and not name.startswith("new_"):
            selects = name in ("select", "slice", "split", "split_with_sizes", "unbind", "expand")
            sizes = (weights[0].numel(), sum(weight.numel() for weight in weights))
            for tensor in result if isinstance(result, list | tuple) else [result]:
                if isinstance(tensor, Tensor) and (selects or tensor.numel() in sizes):
                    self._derived[id(tensor)] = weakref.ref(tensor), self.parameter_behind(weights[0])

    def parameter_behind(self, value: Any) -> Any:
        """Return the weight matrix that ``value`` is or was derived from, or None."""
        if (known := self._derived.get(id(value))) and known[0]() is value:
            return known[1]
        return value if nn.Parameter in type(value).__mro__ and value.dim() > 1 else None

    def _matching_forward(self) -> _Forward | None:
        """Return the forward matmul whose gradient is being computed, if there is one."""
        return None if current_context().recomputing else self._forwards.get(current_node_number())

    def _count(self, flops: int, operands: Sequence[Tensor]) -> None:
        emulated = self._emulated or ((forward := self._matching_forward()) and forward.emulated)
        self.add(emulated or dtype_name(operands[0]), flops, operands, emulated)

    def add(self, format: str, flops: int, operands: Sequence[Any] = (), emulated: str | None = None) -> None:
        if self.paused:
            return
        if forward := self._matching_forward():
            site = forward.site
        elif weights := [param for param in map(self.parameter_behind, operands) if param is not None]:
            learns = weights[-1].requires_grad and torch.is_grad_enabled()
            site = Site(id(weights[-1]), current_context().planned, learns)
        else:
            site = Site()
        self._forwards.setdefault(latest_node_number(), _Forward(site, flops, emulated))
        planned = site.planned and (site.planned.backward if forward else site.planned.forward)
        self.flops[format, site._replace(planned=planned)] += flops

    @contextmanager
    def pause(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    @contextmanager
    def emulating(self, format: str) -> Iterator[None]:
        """Count torch's matmuls in this block, and their gradients, as ``format`` instead of by their dtype."""
        self._emulated = format
        try:
            yield
        finally:
            self._emulated = None


def active_counter() -> FlopCounter | None:
    if torch.compiler.is_compiling():
        return None
    for index in range(dispatch_mode_count()):
        if isinstance(mode := dispatch_mode_at(index), FlopCounter) and not mode.idle:
            return mode
    return None
