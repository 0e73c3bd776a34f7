"""Patches activation checkpointing, so that the recomputation runs in the same mode as the first forward pass.

torch restores autocast and the random generators, but has no hook for other state. So we patch both its reentrant and
its non-reentrant checkpoint. That works whoever calls ``backward``, and whether or not the function is a module.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from torch import Tensor
from torch.utils import checkpoint

from fpharness.kernels.context import context_with, current_context
from fpharness.kernels.dispatch.half_copies import using_half_copies
from fpharness.kernels.dispatch.lineage import as_inputs, marks_of
from fpharness.kernels.dispatch.scope import current_scope, using_scope
from fpharness.kernels.patches import assign, patch
from fpharness.torch_compat import checkpoint_frame, function_modes_enabled, with_function_modes, without_function_modes


def _bind_current_state(function: Callable[..., Any], original_args: Sequence[Any] = ()) -> Callable[..., Any]:
    """Return a version of ``function`` that restores the current scope and context whenever it is called."""
    scope, context = current_scope(), current_context()
    function_modes = with_function_modes if scope is None or function_modes_enabled() else without_function_modes
    marks = {index: marks_of(arg) for index, arg in enumerate(original_args) if isinstance(arg, Tensor)}

    def recompute(*args: Any) -> Any:
        for index, arg_marks in marks.items():  # a reentrant checkpoint passes detached tensors, which have no marks
            vars(args[index]).update(arg_marks)
        with (
            using_scope(scope),
            as_inputs(scope.inputs if scope else ()),
            context_with(**vars(context) | {"copies": None, "recomputing": True}),
            nullcontext() if context.copies is None else using_half_copies(),
            function_modes(),
        ):
            return function(*args)

    return recompute


@patch
def extend_checkpoints(undo: ExitStack) -> None:
    reentrant: Any = checkpoint.CheckpointFunction
    frame: Any = checkpoint_frame()
    original_forward, original_init = reentrant.forward, frame.__init__

    def forward(ctx: Any, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        outputs = original_forward(ctx, function, preserve_rng_state, *args)
        ctx.run_function = _bind_current_state(function, args)
        return outputs

    def init(self: Any, recompute_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original_init(self, _bind_current_state(recompute_fn), *args, **kwargs)

    assign(undo, reentrant, "forward", staticmethod(forward))
    assign(undo, frame, "__init__", init)
