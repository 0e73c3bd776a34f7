"""Activation checkpointing: what torch repeats in the backward pass runs as it ran the first time.

torch restores autocast and the generators, and has no hook for anything else. So we extend both of its kinds of
checkpoint, which works whoever calls ``backward``, and whether or not the repeated function is a module.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from torch import Tensor
from torch.utils import checkpoint

from fpharness.kernels.context import context_with, current_context
from fpharness.kernels.dispatch.half_copies import using_half_copies
from fpharness.kernels.dispatch.lineage import as_inputs, marks_of
from fpharness.kernels.dispatch.scope import current_scope, only
from fpharness.kernels.patches import assign, patch
from fpharness.torch_compat import checkpoint_frame, function_modes_enabled, with_function_modes, without_function_modes


def _as_now(function: Callable[..., Any], first_args: Sequence[Any] = ()) -> Callable[..., Any]:
    scope, context = current_scope(), current_context()
    hearing = with_function_modes if scope is None or function_modes_enabled() else without_function_modes
    marks = {place: marks_of(arg) for place, arg in enumerate(first_args) if isinstance(arg, Tensor)}

    def again(*args: Any) -> Any:
        for place, own in marks.items():  # the arguments are detached copies now
            vars(args[place]).update(own)
        with (
            only(scope),
            as_inputs(scope.inputs if scope else ()),
            context_with(**vars(context) | {"copies": None, "recomputing": True}),
            nullcontext() if context.copies is None else using_half_copies(),
            hearing(),
        ):
            return function(*args)

    return again


@patch
def extend_checkpoints(undo: ExitStack) -> None:
    reentrant: Any = checkpoint.CheckpointFunction
    frame: Any = checkpoint_frame()
    torchs_forward, torchs_init = reentrant.forward, frame.__init__

    def forward(ctx: Any, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        outputs = torchs_forward(ctx, function, preserve_rng_state, *args)
        ctx.run_function = _as_now(function, args)
        return outputs

    def init(self: Any, recompute_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        torchs_init(self, _as_now(recompute_fn), *args, **kwargs)

    assign(undo, reentrant, "forward", staticmethod(forward))
    assign(undo, frame, "__init__", init)
