"""The half copies that stand in for master weights during one pass. A write to a copy reaches its master."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fpharness.kernels.context import context_with, current_context
from fpharness.kernels.dispatch.compiling import traced_only_inline
from fpharness.kernels.dispatch.kinds import concerns_the_parameter, kind_of, name_of
from fpharness.kernels.patches import patch
from fpharness.numerics.nested import floats_in
from fpharness.numerics.tensors import HALF_TYPES, is_sharded
from fpharness.torch_compat import foreach_copy_, parameter_table, version_of, without_function_modes


def _state(master: Tensor) -> tuple[int, bool]:
    return version_of(master), master.requires_grad


def _cast_together(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    cast = [torch.empty_like(tensor, dtype=dtype) for tensor, dtype in zip(tensors, dtypes, strict=True)]
    foreach_copy_(cast, list(tensors))
    return cast


class _RoundTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtypes: list[torch.dtype], *masters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(_cast_together(masters, dtypes))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        present = [gradient for gradient in gradients if gradient is not None]
        widened = iter(_cast_together(present, [torch.float32] * len(present)) if present else ())
        return None, *(None if gradient is None else next(widened) for gradient in gradients)


def _changed_to(values: Tensor, master: Tensor) -> Tensor:
    return torch.where(values == master.to(values.dtype), master, values)


class _Copy:
    def __init__(self, master: Tensor, value: Tensor) -> None:
        self.value = value
        self.value.__class__ = type(master)
        self.value.__dict__ = master.__dict__  # models keep flags and tensors of their own on a parameter
        self.master = master
        self.made_from = _state(master)
        self._version = version_of(self.value)

    def take_up_writes(self) -> None:
        """Those through a view, or inside one of torch's functions. The master's other elements stay exact."""
        if version_of(self.value) != self._version:
            self._version = version_of(self.value)
            self.master.data.copy_(_changed_to(self.value.data, self.master.data))

    def refresh(self) -> None:
        self.take_up_writes()
        self.value.data.copy_(self.master.data)


class Copies:
    """A copy is made when its weight is first used, and autograd carries its gradient to the master."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, torch.dtype], _Copy] = {}  # by the master's id
        self._by_id: dict[int, _Copy] = {}
        self._lent: set[int] = set()  # masters that the model has got hold of, and can change without a trace

    def of(self, master: Tensor, dtype: torch.dtype) -> Tensor:
        with without_function_modes():
            copy = self._latest.get((id(master), dtype))
            if copy is not None and id(master) in self._lent:
                copy.refresh()
            if copy is None or copy.made_from != _state(master):
                with torch.inference_mode(False), torch.enable_grad():  # so that one copy serves in every grad mode
                    copy = self._add(master, master.to(dtype))
            return copy.value

    def make_together(self, types: Mapping[Tensor, torch.dtype]) -> None:
        """In a few launches, however many they are. Their gradients then reach the masters together, at the end."""
        if masters := [
            master
            for master, dtype in types.items()
            if master.requires_grad and (id(master), dtype) not in self._latest
        ]:
            values = _RoundTogether.apply([types[master] for master in masters], *masters)
            for master, value in zip(masters, values, strict=True):
                self._add(master, value)

    def _add(self, master: Tensor, value: Tensor) -> _Copy:
        copy = self._latest[id(master), value.dtype] = self._by_id[id(value)] = _Copy(master, value)
        return copy

    def master_of(self, tensor: Any) -> Any:
        copy = self._by_id.get(id(tensor))
        return tensor if copy is None else copy.master

    def redirected(self, function: Any, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments for a torch function: a write, or a question about the parameter itself, gets the master."""
        for tensor in floats_in(args) if self._lent else ():
            if (copy := self._by_id.get(id(tensor))) is not None and id(copy.master) in self._lent:
                copy.refresh()
        if len(args) > 1 and getattr(args[1], "dtype", None) in HALF_TYPES and name_of(function) in ("copy_", "data"):
            args = args[0], self._merged(self.master_of(args[0]), args[1]), *args[2:]
        if not (args and isinstance(args[0], torch.nn.Parameter) and concerns_the_parameter(function)):
            return args
        self.take_up_writes()
        master = self.master_of(args[0])
        self._lent.add(id(master))
        return master, *args[1:]

    def _merged(self, target: Tensor, values: Tensor) -> Tensor:
        """Half values for a master, as in ``weight.copy_(weight.clamp(-1, 1))``, leave the unchanged ones exact."""
        masters = (copy.master for copy in self._by_id.values())
        if target.dtype != torch.float32 or not any(target.is_set_to(master) for master in masters):
            return values
        return _changed_to(values.detach(), target.detach()) if values.shape == target.shape else values.float()

    def take_up_writes(self) -> None:
        with without_function_modes():
            for copy in self._by_id.values():
                copy.take_up_writes()

    def forget(self) -> None:
        """After a pass or an update. What the backward pass needs of the copies, autograd keeps."""
        self._latest.clear()
        self._by_id.clear()
        self._lent.clear()


def _needs_copy(param: Tensor | None, dtype: torch.dtype) -> bool:
    with without_function_modes():
        return param is not None and param.dtype != dtype and param.is_floating_point() and not is_sharded(param)


class HalfParameters(dict[str, Any]):
    """A module's ``_parameters``. During a pass, ``module.weight`` is the copy in ``dtype``.

    Whatever lists the parameters, as ``parameters()`` and ``state_dict()`` do, always gets the masters.
    """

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
    """Each parameter that has a stand-in, with the type of that."""
    held = (params for module in model.modules() if isinstance(params := parameter_table(module), HalfParameters))
    return {param: params.dtype for params in held for param in params.values() if _needs_copy(param, params.dtype)}


def _forget_copies(*_: Any) -> None:
    if (copies := current_context().copies) is not None:
        copies.forget()


@patch
def _follow_optimizers(undo: ExitStack) -> None:
    """For a step in the middle of a pass. A fused optimizer changes the masters without a trace."""
    undo.enter_context(register_optimizer_step_post_hook(_forget_copies))


@contextmanager
def using_half_copies() -> Iterator[Copies]:
    """A pass. One inside another shares its copies."""
    _follow_optimizers()
    outer = current_context().copies
    copies = outer or Copies()
    try:
        with context_with(copies=copies):
            yield copies
    finally:
        copies.take_up_writes()
        if outer is None:
            copies.forget()


def cast_parameters(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: torch.dtype) -> Sequence[Any]:
    """Compiled code keeps no copies, and could not follow a write to one. There each function gets its own."""
    renormalises = kind_of(function) == "embedding" and kwargs.get("max_norm") is not None
    if renormalises or concerns_the_parameter(function) or kind_of(function) == "running statistics":
        return args
    return [arg.to(dtype) if isinstance(arg, nn.Parameter) and arg.is_floating_point() else arg for arg in args]
