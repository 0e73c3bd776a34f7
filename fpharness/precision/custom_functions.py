"""Finding out whether a user's ``autograd.Function`` uses a parameter's ``grad`` in its backward method.

Very few functions do. If none does, ``grad`` can stay scaled during the backward pass, which is faster. The first time
that a function appears in a backward pass, we watch it, and unscale the gradients as they arrive in case it reads them.
If it does read ``grad``, we unscale in this way in every later pass that includes it. If it writes to ``grad``, we
raise an error, since we cannot tell whether the values that it wrote are scaled.
"""

from collections.abc import Collection, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from fpharness.precision.grad_hooks import GradHook
from fpharness.torch_compat import COMPILED_FUNCTIONS, function_of, without_function_modes

_TRUSTED_PACKAGES = ("fpharness.", "torch.utils.checkpoint", COMPILED_FUNCTIONS)
_USES_GRAD: WeakKeyDictionary[type, bool] = WeakKeyDictionary()  # for each function that has been watched


def may_use_grad(graph: Iterable[Any]) -> list[Any]:
    """Return the nodes of the custom functions that have used ``grad``, or have not been watched yet."""
    nodes = (node for node in graph if isinstance(node, BackwardCFunction) and _USES_GRAD.get(function_of(node), True))
    return [node for node in nodes if not function_of(node).__module__.startswith(_TRUSTED_PACKAGES)]


class GradWatch(TorchFunctionMode):
    """Watches one node of the running backward pass."""

    def __init__(self, node: Any, hooks: Collection[GradHook]) -> None:
        self._function, self._hooks, self._used = function_of(node), hooks, False
        self._handles = node.register_prehook(self._before), node.register_hook(self._after)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._used |= getattr(func, "__self__", None) is Tensor.grad and GradHook.find(args[0]) is not None
        return func(*args, **(kwargs or {}))

    def _states(self) -> tuple[list[Any], list[Any]]:
        with without_function_modes():
            return [hook.last_seen for hook in self._hooks], [hook.grad_state for hook in self._hooks]

    def _before(self, *_: Any) -> None:
        self._at_start = self._states()
        self.__enter__()

    def _after(self, *_: Any) -> None:
        self.__exit__(None, None, None)
        for handle in self._handles:
            handle.remove()
        accumulated, changed = (old != new for old, new in zip(self._at_start, self._states(), strict=True))
        # A nested backward pass, as in activation checkpointing, changes grad too, but it goes through our hooks.
        # DDP's threads may change grad at any moment.
        wrote = changed and not accumulated and (self._used or not dist.is_initialized())
        _USES_GRAD[self._function] = _USES_GRAD.get(self._function, False) or self._used or wrote
        if wrote:
            raise ValueError(
                f"{self._function.__name__}.backward changes a parameter's grad itself, so the wrapper cannot remove "
                "the loss scale from it. Return that gradient from backward instead, or use a mode such as bf16."
            )
