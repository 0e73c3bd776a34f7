"""Measuring the gradient norm before a script clips it, so that the log is the same as if the wrapper had clipped."""

import math
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from fpharness.kernels.ops.gradient_norm import norms
from fpharness.numerics.tensors import is_sharded, norm, stored
from fpharness.precision.grad_hooks import hooks_on
from fpharness.precision.update import Wrapper
from fpharness.torch_compat import at_end_of_backward, current_backward_id, without_function_modes


def _total(parts: list[Tensor]) -> float:
    return math.hypot(*torch.stack([part.to(parts[0].device).float() for part in parts]).tolist()) if parts else 0.0


class UnclippedNorm:
    """Measures the gradient norm after each backward pass, unless the wrapper steps before the script could clip."""

    def __init__(self, wrapper: Wrapper, undo: ExitStack) -> None:
        self._wrapper, self._backward_id = wrapper, -1
        self._measured: list[Tensor] | None = None  # each gradient's norm
        for hook in hooks_on(wrapper.parameters()):
            hook.after_accumulating.append(self._after_accumulating)
            undo.callback(hook.after_accumulating.remove, self._after_accumulating)

    def _after_accumulating(self) -> None:
        if self._wrapper.updates_at_once:
            self._measured = None
        elif (backward_id := current_backward_id()) != self._backward_id and backward_id >= 0:
            self._backward_id = backward_id
            # Nest the callback, so that it runs third: after DDP's all-reduce and the wrapper's unscaling.
            at_end_of_backward(partial(at_end_of_backward, partial(at_end_of_backward, self._measure)))

    def _norms(self) -> list[Tensor]:
        gradients = (param.grad.detach() for param in self._wrapper.parameters() if param.grad is not None)
        values = [stored(each) if each.is_sparse else each for each in gradients]
        return [*map(norm, filter(is_sharded, values)), *norms([each for each in values if not is_sharded(each)], 2)]

    def _measure(self) -> None:
        with without_function_modes():
            self._measured = self._norms()

    def take(self) -> float:
        """Return the unclipped 2-norm. This is for a loop that calls ``optimizer.step()`` itself."""
        measured, self._measured = self._measured, None
        return _total(measured or self._norms())

    def take_clipping_factor(self) -> float:
        """Return the norm after the backward pass divided by the norm now, which the script may have clipped."""
        measured, self._measured = self._measured, None
        before, now = (_total(measured), _total(self._norms())) if measured else (1.0, 1.0)
        return before / now if 0 < now < math.inf else 1.0
