"""Context managers that run a block in a precision mode. They choose the scope's handlers and set up autocast."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from fpharness.kernels.context import context_with
from fpharness.kernels.counting.counter import active_counter
from fpharness.kernels.dispatch.dtype_handlers import (
    DTYPE_HANDLERS,
    FP16_MASK_HANDLERS,
    FP32_LAYER_HANDLERS,
    MIXED_MODEL_HANDLERS,
)
from fpharness.kernels.dispatch.lineage import as_inputs
from fpharness.kernels.dispatch.matmul_handlers import MATMUL_HANDLERS
from fpharness.kernels.dispatch.scope import Handler, Scope, using_scope
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import floats_in

_BASE_HANDLERS = MATMUL_HANDLERS | DTYPE_HANDLERS


def _handlers_for(mode: Mode, mixed: bool) -> dict[str, Handler]:
    if mode.cast:  # this mode imitates model.to(dtype), so every function runs unchanged
        return {}
    handlers = _BASE_HANDLERS
    if mode.scaled:
        handlers = handlers | FP16_MASK_HANDLERS
    if mixed:
        handlers = handlers | MIXED_MODEL_HANDLERS
    return handlers if mode.half else handlers | FP32_LAYER_HANDLERS


@contextmanager
def computing_in(mode: Mode, device: torch.device, mixed: bool = False, inputs: Any = ()) -> Iterator[None]:
    """Run a forward pass in ``mode``. ``mixed`` says that some of the model's layers have another mode.

    A model that is all FP32 needs no scope. The autocast modes turn torch's autocast on as well, so that the model can
    turn it off for a block, and so that it covers the functions that have no half-precision kernel.
    """
    tracked = [t for t in floats_in(inputs) if mode.operands or (mode.half_weights and t.dtype == torch.float32)]
    scope = Scope(mode, _handlers_for(mode, mixed), tracked) if mode.needs_scope or mixed else None
    dtype = getattr(torch, mode.compute.dtype) if mode.autocast else None
    # Autocast's cache of weights would go stale if an optimizer stepped inside the block.
    autocast = torch.autocast(device.type, dtype, mode.autocast, cache_enabled=False)
    counting = context_with(planned=mode) if active_counter() else nullcontext()
    with as_inputs(tracked), using_scope(scope), autocast, counting:
        yield


@contextmanager
def recomputing_in(mode: Mode, mixed: bool) -> Iterator[None]:
    """Run a backward pass under a scope, because the model's own code may recompute a part of any layer in it.

    This leaves autocast alone, since code that recomputes restores autocast itself.
    """
    scope = Scope(None, _BASE_HANDLERS | MIXED_MODEL_HANDLERS) if mixed else Scope(mode, _handlers_for(mode, mixed))
    with using_scope(scope if mode.needs_scope or mixed else None):
        yield
