"""What a pass needs beyond its mode: random bits, somewhere to keep weights, and who is listening."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fpharness.kernels.dispatch.compiling import traced_only_inline
from fpharness.numerics.delayed_scaling import AmaxHistory
from fpharness.numerics.histogram import Rounding
from fpharness.numerics.modes import Mode
from fpharness.numerics.operands import Operand
from fpharness.numerics.rounding import RoundingGenerator


class RoundingStatistics:
    """What a narrow mode did to one layer's operands."""

    def __init__(self) -> None:
        self.mode: Mode | None = None
        self.ran_in_high_precision = False  # a product with one of its weights could not be narrowed
        self._sums: dict[str, Tensor] = {}

    def add(self, mode: Mode, role: str, values: Tensor, rounded: Tensor, saturated: Tensor) -> None:
        values = values.detach().float()
        counts = (values.new_tensor(values.numel()), saturated, values.count_nonzero() - rounded.count_nonzero())
        squares = ((rounded - values).square_().sum(), values.square().sum())
        self.mode = mode
        self._sums[role] = self._sums.get(role, 0) + torch.stack([part.double() for part in (*counts, *squares)])

    def by_role(self) -> dict[str, Rounding] | None:
        roles = {}
        for role, sums in self._sums.items():
            count, saturated, flushed, error, size = sums.tolist()
            roles[role] = Rounding(saturated / count, flushed / count, math.sqrt(error / size) if size else None)
        return roles or None


@dataclass(frozen=True)
class Context:
    # None in compiled code, which draws from torch's own generator
    generator: RoundingGenerator | None = field(default_factory=RoundingGenerator)
    copies: Any = None  # of the master weights, during a pass
    rounded_weights: dict[Any, tuple[Tensor, Operand]] | None = None  # for as long as no weight changes
    prepacked_layers: dict[Any, Any] | None = None  # in a search of ours, during which no weight changes
    delayed_layer: tuple[AmaxHistory, str] | None = None  # the running one, by name, if its scales are delayed
    recompute_logits: bool = False  # in the backward pass, where they fill more than a chunk
    statistics: RoundingStatistics | None = None
    ran_in_high_precision: Callable[[], None] | None = None  # called when a weight's product cannot be narrowed
    planned: Mode | None = None  # the running layer's mode. It is set only while FLOPs are counted
    recomputing: bool = False  # a checkpoint is repeating a part of the forward pass


_OUTERMOST = Context()
_CURRENT = ContextVar("context", default=_OUTERMOST)


@traced_only_inline
def current_context() -> Context:
    return Context(None) if torch.compiler.is_compiling() else _CURRENT.get()


@contextmanager
def context_with(**changes: Any) -> Iterator[None]:
    token = _CURRENT.set(replace(_CURRENT.get(), **changes))
    try:
        yield
    finally:
        _CURRENT.reset(token)


def note_high_precision_matmul() -> None:
    context = current_context()
    if context.statistics is not None:
        context.statistics.ran_in_high_precision = True
    if context.ran_in_high_precision is not None:
        context.ran_in_high_precision()
