"""The state that kernels need during a pass besides the mode: random bits, caches of weights, and diagnostics."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fpharness.numerics.delayed_scaling import AmaxHistory
from fpharness.numerics.histogram import Rounding
from fpharness.numerics.modes import Mode
from fpharness.numerics.operands import Operand
from fpharness.numerics.rounding import RoundingGenerator
from fpharness.torch_compat import traced_only_inline


class RoundingStatistics:
    """Accumulates one layer's quantization error, and the fractions of values that were clipped or rounded to zero."""

    def __init__(self) -> None:
        self.mode: Mode | None = None
        self.ran_in_high_precision = False  # whether a matmul with one of its weights could not be quantized
        # For each role, a list with one tensor of sums for each operand that was quantized.
        self._sums: dict[str, list[Tensor]] = {}

    def add(self, mode: Mode, role: str, values: Tensor, rounded: Tensor, saturated: Tensor) -> None:
        values = values.detach().float()
        counts = (values.new_tensor(values.numel()), saturated, values.count_nonzero() - rounded.count_nonzero())
        squares = ((rounded - values).square_().sum(), values.square().sum())
        self.mode = mode
        self._sums.setdefault(role, []).append(torch.stack([part.float() for part in (*counts, *squares)]))

    def by_role(self) -> dict[str, Rounding] | None:
        roles = {}
        for role, sums in self._sums.items():
            count, saturated, flushed, error, size = torch.stack(sums).cpu().double().sum(0).tolist()
            roles[role] = Rounding(saturated / count, flushed / count, math.sqrt(error / size) if size else None)
        return roles or None


@dataclass(frozen=True)
class Context:
    # Random bits for stochastic rounding. It is None in compiled code, which uses torch's own generator.
    generator: RoundingGenerator | None = field(default_factory=RoundingGenerator)
    # The current pass's half_copies.Copies. It is typed as Any because that module imports this one.
    copies: Any = None
    rounded_weights: dict[Any, tuple[Tensor, Operand]] | None = None  # a cache, set while no weight changes
    prepacked_layers: dict[Any, Any] | None = None  # a cache for ops/linear.py, set while our own search decodes
    delayed_layer: tuple[AmaxHistory, str] | None = None  # with delayed scaling: the history and the layer's name
    recompute_logits: bool = False  # whether the fused loss saves memory by recomputing logits in the backward pass
    statistics: RoundingStatistics | None = None  # where to record what quantization does to the running layer
    ran_in_high_precision: Callable[[], None] | None = None  # called when a weight's matmul cannot be quantized
    planned: Mode | None = None  # the running layer's mode, set only while FLOPs are being counted
    recomputing: bool = False  # whether activation checkpointing is repeating a part of the forward pass


_DEFAULT = Context()
_CURRENT = ContextVar("context", default=_DEFAULT)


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
