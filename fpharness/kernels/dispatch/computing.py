"""Making anyone's torch code compute in a mode: which rules hold in it, and the block that applies them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from fpharness.kernels.context import context_with
from fpharness.kernels.counting.counter import active_counter
from fpharness.kernels.dispatch.dtype_handlers import BESIDE_OTHER_MODES, IN_AN_FP32_LAYER, MASK_RULES, TYPE_RULES
from fpharness.kernels.dispatch.lineage import as_inputs
from fpharness.kernels.dispatch.matmul_handlers import MATMUL_RULES
from fpharness.kernels.dispatch.scope import Handler, Scope, only
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import floats_in

_RULES = MATMUL_RULES | TYPE_RULES


def _rules_for(mode: Mode, mixed: bool) -> dict[str, Handler]:
    if mode.cast:  # every operator runs as torch has it
        return {}
    rules = _RULES | MASK_RULES if mode.scaled else _RULES
    rules = rules | BESIDE_OTHER_MODES if mixed else rules
    return rules if mode.half else rules | IN_AN_FP32_LAYER


@contextmanager
def computing_in(mode: Mode, device: torch.device, mixed: bool = False, inputs: Any = ()) -> Iterator[None]:
    """``mixed`` says that the model has other modes too. A model that is all FP32 needs no rules.

    Autocast is on in its modes, so that a model can turn it off, and for the functions that have no half kernel.
    """
    followed = [t for t in floats_in(inputs) if mode.operands or (mode.half_weights and t.dtype == torch.float32)]
    scope = Scope(mode, _rules_for(mode, mixed), followed) if mode.half or mixed else None
    dtype = getattr(torch, mode.compute.dtype) if mode.autocast else None
    # Cached casts would outlive an update made inside the block.
    autocast = torch.autocast(device.type, dtype, mode.autocast, cache_enabled=False)
    with as_inputs(followed), only(scope), autocast, context_with(planned=mode) if active_counter() else nullcontext():
        yield


@contextmanager
def recomputing_in(mode: Mode, mixed: bool) -> Iterator[None]:
    """For a backward pass, in which the model's own code may repeat a part of any layer, and restores autocast."""
    scope = Scope(None, _RULES | BESIDE_OTHER_MODES) if mixed else Scope(mode, _rules_for(mode, mixed))
    with only(scope if mode.half or mixed else None):
        yield
