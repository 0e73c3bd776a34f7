"""Half-precision copies of the FP32 master weights, which the model computes with during a forward pass.

The model's parameters are the master weights. Wrapping replaces each module's ``_parameters`` dict with a
``HalfParameters``, so that during a pass ``module.weight`` returns a half-precision copy. The copy is an ordinary
autograd cast, made at first use, so its gradient arrives in the master's ``grad`` in FP32. The copies are dropped when
the pass ends.

Some models change a weight in ``forward``, for example to clamp it. The scope redirects such an in-place call to the
master. A write that the scope cannot redirect, such as one through a view, is copied to the master afterwards. Elements
that the write did not change keep their full precision.

Only a lookup by name returns a copy: ``parameters()`` and ``state_dict()`` give the masters. Sharded parameters get no
copies here. Compiled code does not keep copies either: it casts a parameter at each use, with ``cast_parameters``.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fpharness.kernels.context import context_with, current_context
from fpharness.kernels.dispatch.kinds import kind_of, name_of, needs_master_weight
from fpharness.kernels.patches import patch
from fpharness.numerics.nested import floats_in
from fpharness.numerics.tensors import HALF_TYPES, is_sharded
from fpharness.torch_compat import (
    foreach_copy_,
    parameter_table,
    traced_only_inline,
    version_of,
    without_function_modes,
)


def _cast_together(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    cast = [torch.empty_like(tensor, dtype=dtype) for tensor, dtype in zip(tensors, dtypes, strict=True)]
    foreach_copy_(cast, list(tensors))
    return cast


class _CastTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtypes: list[torch.dtype], *masters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(_cast_together(masters, dtypes))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        present = [gradient for gradient in gradients if gradient is not None]
        upcast = iter(_cast_together(present, [torch.float32] * len(present)) if present else ())
        return None, *(None if gradient is None else next(upcast) for gradient in gradients)


def _merge_changes(values: Tensor, master: Tensor) -> Tensor:
    """Return the master updated with ``values``. An element that differs only by rounding keeps its FP32 value."""
    return torch.where(values == master.to(values.dtype), master, values)


class _Copy:
    def __init__(self, master: Tensor, value: Tensor) -> None:
        self.value = value
        self.value.__class__ = type(master)
        self.value.__dict__ = master.__dict__  # shared, because models store their own attributes on a parameter
        self.master = master
        self.master_state = version_of(master), master.requires_grad  # the copy is stale once this changes
        self._version = version_of(self.value)

    def write_back(self) -> None:
        """Copy to the master any write that reached this copy through a view, or inside a torch function."""
        if version_of(self.value) != self._version:
            self._version = version_of(self.value)
            self.master.data.copy_(_merge_changes(self.value.data, self.master.data))

    def refresh(self) -> None:
        self.write_back()
        self.value.data.copy_(self.master.data)


class Copies:
    """The half-precision copies of one forward pass."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, torch.dtype], _Copy] = {}  # by the master's id and the copy's dtype
        self._by_id: dict[int, _Copy] = {}  # by the copy's id, including stale copies that the model may still hold
        # The ids of the masters that were handed to the model's code. That code can change them without our noticing,
        # for example through .data.
        self._exposed: set[int] = set()

    def of(self, master: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the copy of ``master`` in ``dtype``, and make it first if it is missing or stale."""
        with without_function_modes():
            copy = self._latest.get((id(master), dtype))
            if copy is not None and id(master) in self._exposed:
                copy.refresh()
            if copy is None or copy.master_state != (version_of(master), master.requires_grad):
                with torch.inference_mode(False), torch.enable_grad():  # so that the copy works in any grad mode
                    copy = self._add(master, master.to(dtype))
            return copy.value

    def make_together(self, dtypes: Mapping[Tensor, torch.dtype]) -> None:
        """Make all the copies at once, in a few GPU launches.

        Their gradients then reach the masters all together, at the end of the backward pass.
        """
        trainable = [master for master in dtypes if master.requires_grad]
        masters = [master for master in trainable if (id(master), dtypes[master]) not in self._latest]
        if masters:
            values = _CastTogether.apply([dtypes[master] for master in masters], *masters)
            for master, value in zip(masters, values, strict=True):
                self._add(master, value)

    def _add(self, master: Tensor, value: Tensor) -> _Copy:
        copy = self._latest[id(master), value.dtype] = self._by_id[id(value)] = _Copy(master, value)
        return copy

    def master_of(self, tensor: Any) -> Any:
        copy = self._by_id.get(id(tensor))
        return tensor if copy is None else copy.master

    def redirect_to_master(self, function: Any, args: Sequence[Any]) -> Sequence[Any]:
        """Return the arguments for ``function``, with the master in place of a copy if the call needs the parameter."""
        for tensor in floats_in(args) if self._exposed else ():
            if (copy := self._by_id.get(id(tensor))) is not None and id(copy.master) in self._exposed:
                copy.refresh()
        if len(args) > 1 and getattr(args[1], "dtype", None) in HALF_TYPES and name_of(function) in ("copy_", "data"):
            args = args[0], self._values_to_write(self.master_of(args[0]), args[1]), *args[2:]
        if not (args and isinstance(args[0], torch.nn.Parameter) and needs_master_weight(function)):
            return args
        self.write_back()
        master = self.master_of(args[0])
        self._exposed.add(id(master))
        return master, *args[1:]

    def _values_to_write(self, target: Tensor, values: Tensor) -> Tensor:
        """Return the values to write to ``target``. In a master weight, unchanged elements keep their full precision.

        Otherwise ``weight.copy_(weight.clamp(-1, 1))`` would round the whole master to half precision.
        """
        masters = (copy.master for copy in self._by_id.values())
        if target.dtype != torch.float32 or not any(target.is_set_to(master) for master in masters):
            return values
        return _merge_changes(values.detach(), target.detach()) if values.shape == target.shape else values.float()

    def write_back(self) -> None:
        with without_function_modes():
            for copy in self._by_id.values():
                copy.write_back()

    def clear(self) -> None:
        """Drop the copies, after a pass or an update. Autograd keeps those that the backward pass needs."""
        self._latest.clear()
        self._by_id.clear()
        self._exposed.clear()


def _needs_copy(param: Tensor | None, dtype: torch.dtype) -> bool:
    with without_function_modes():
        return param is not None and param.dtype != dtype and param.is_floating_point() and not is_sharded(param)


class HalfParameters(dict[str, Any]):
    """A module's ``_parameters``, in which a lookup during a pass returns the parameter's copy in ``dtype``."""

    def __init__(self, params: Mapping[str, Any], dtype: torch.dtype) -> None:
        super().__init__(params)
        self.dtype = dtype

    @traced_only_inline
    def __getitem__(self, name: str) -> Any:
        param, copies = super().__getitem__(name), current_context().copies
        return copies.of(param, self.dtype) if copies is not None and _needs_copy(param, self.dtype) else param

    @traced_only_inline
    def __setitem__(self, name: str, param: Any) -> None:
        copies = current_context().copies
        super().__setitem__(name, param if copies is None else copies.master_of(param))


def copy_types(model: nn.Module) -> dict[Tensor, torch.dtype]:
    """Return the dtype of the half-precision copy of each parameter that gets one."""
    tables = (params for module in model.modules() if isinstance(params := parameter_table(module), HalfParameters))
    return {param: params.dtype for params in tables for param in params.values() if _needs_copy(param, params.dtype)}


def _clear_copies(*_: Any) -> None:
    if (copies := current_context().copies) is not None:
        copies.clear()


@patch
def _clear_copies_after_steps(undo: ExitStack) -> None:
    """Drop the copies if an optimizer steps during a pass, since a fused optimizer bumps no version counter."""
    undo.enter_context(register_optimizer_step_post_hook(_clear_copies))


@contextmanager
def using_half_copies() -> Iterator[Copies]:
    """Make the modules use half-precision copies for a block. A nested block shares the outer block's copies."""
    _clear_copies_after_steps()
    outer = current_context().copies
    copies = outer or Copies()
    try:
        with context_with(copies=copies):
            yield copies
    finally:
        copies.write_back()
        if outer is None:
            copies.clear()


def cast_parameters(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: torch.dtype) -> Sequence[Any]:
    """Cast the parameters among a call's arguments to ``dtype``.

    Compiled code uses this in place of ``Copies``, because it cannot track writes to a shared copy. A call that may
    write to a parameter gets the master weight itself.
    """
    renormalizes = kind_of(function) == "embedding" and kwargs.get("max_norm") is not None
    if renormalizes or needs_master_weight(function) or kind_of(function) == "running statistics":
        return args
    return [arg.to(dtype) if isinstance(arg, nn.Parameter) and arg.is_floating_point() else arg for arg in args]
