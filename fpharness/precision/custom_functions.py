"""Watching a user's ``autograd.Function``, in case its backward method uses a parameter's ``grad``.

Hardly any does, so ``grad`` can stay scaled during the backward pass, which is faster. If a function does access
``grad``, we unscale all gradients first, and the later ones as they arrive. A write to ``grad`` is refused, since we
cannot tell whether the written values include the loss scale. We do not see an access from C++, or through a reference
to ``grad`` that the function took earlier.
"""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from fpharness.numerics.tensors import stored
from fpharness.precision.grad_hooks import GradHook, unscale
from fpharness.torch_compat import COMPILED_FUNCTIONS, function_of, without_function_modes

# The autograd functions of these packages leave grad alone.
_TRUSTED_PACKAGES = ("fpharness.", "torch.utils.checkpoint", COMPILED_FUNCTIONS)


def custom_nodes(graph: Iterable[Any]) -> list[Any]:
    nodes = (node for node in graph if isinstance(node, BackwardCFunction))
    return [node for node in nodes if not function_of(node).__module__.startswith(_TRUSTED_PACKAGES)]


def _copy_of_grad(hook: GradHook) -> Tensor:
    return torch.empty(0) if hook.param.grad is None else stored(hook.param.grad).detach().nan_to_num()


class GradWatch(TorchFunctionMode):
    """Intercepts accesses to ``grad`` while one custom function's backward method runs."""

    def __init__(self, node: Any, hooks: Collection[GradHook]) -> None:
        self._name, self._hooks = function_of(node).__name__, hooks
        self._accessed: dict[GradHook, tuple[Any, Tensor]] = {}  # last_seen and the values, at the first access
        self._handles = node.register_prehook(self._before), node.register_hook(self._after)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.grad:  # the attribute's getter or setter
            with without_function_modes():
                if (hook := GradHook.find(args[0])) and hook not in self._accessed:
                    self._prepare_access(hook)
        return func(*args, **(kwargs or {}))

    def _prepare_access(self, hook: GradHook) -> None:
        if (running := hook.running_pass()) and running.stays_scaled:
            running.stays_scaled = False
            unscale(self._hooks)
        self._accessed[hook] = hook.last_seen, _copy_of_grad(hook)

    def _before(self, *_: Any) -> None:
        self.__enter__()

    def _after(self, *_: Any) -> None:
        self.__exit__(None, None, None)
        for handle in self._handles:
            handle.remove()
        for hook, (last_seen, values) in self._accessed.items():
            # A nested backward pass, as in activation checkpointing, also changes grad. But it updates last_seen.
            if hook.last_seen == last_seen and not torch.equal(values.cpu(), _copy_of_grad(hook).cpu()):
                raise ValueError(
                    f"{self._name}.backward changes a parameter's grad itself, so the wrapper cannot remove the loss "
                    "scale from it. Return that gradient from backward instead, or use a mode such as bf16."
                )
