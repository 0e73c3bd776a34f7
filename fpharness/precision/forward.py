"""Making a model's forward pass follow a plan."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fpharness.kernels.routing import computing_in, recomputing_in
from fpharness.kernels.scope import current_mode
from fpharness.kernels.tf32 import tf32
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import map_floats
from fpharness.numerics.plans import Plan
from fpharness.numerics.rounding import dtype_of
from fpharness.numerics.tensors import HALF_TYPES, device_of, is_sharded, widen
from fpharness.precision.planning import modes_by_module
from fpharness.precision.weights import keeps_statistics


def _widen_unless(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == dtype else widen(tensor)


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype)


class _Forward:
    """Stands in for one module's ``forward``. It is an object, not a closure, so a copied module gets its own."""

    def __init__(self, module: nn.Module, mode: Mode, mixed: bool) -> None:
        self.module, self.mode, self.mixed = module, mode, mixed
        self.inference_mode = mode.for_inference()
        self.replaced = vars(module).get("forward")
        self.storage = dtype_of(mode.storage)
        own = () if keeps_statistics(module) else module.named_parameters(recurse=False)
        # Tied to a wider layer, gathered from FP32 shards, or frozen in the other half type.
        self.stored_otherwise = [
            name
            for name, param in own
            if self.storage.itemsize == 2 and param.is_floating_point() and param.dtype != self.storage
        ]

    def mode_now(self) -> Mode:
        return self.mode if self.module.training or torch.is_grad_enabled() else self.inference_mode

    def install(self) -> None:
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        if vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]
            if self.replaced is not None:
                vars(self.module)["forward"] = self.replaced

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.replaced or type(self.module).forward.__get__(self.module))

    @property
    def __code__(self) -> NoReturn:
        """torch.export asks for this first. If it went on, its graph would lack a narrow mode's rounding."""
        raise AttributeError("A wrapped model's forward has no __code__. For torch.export, first call unwrap().")

    def _original(self, args: Any, kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _run(self, args: Any, kwargs: Any) -> Any:
        if isinstance(self.module, nn.RNNBase) and self.storage.itemsize == 2:  # it checks its input's type itself
            dtype = self.storage if self.stored_otherwise else next(self.module.parameters()).dtype
            args, kwargs = map_floats(partial(_cast, dtype), (args, kwargs))
        if not self.stored_otherwise:
            return self._original(args, kwargs)
        params: Any = self.module._parameters
        stored = {name: params[name] for name in self.stored_otherwise}
        for name, param in stored.items():
            params[name] = param.to(self.storage)
        try:
            return self._original(args, kwargs)
        finally:
            for name, param in stored.items():
                params[name] = param


class _LayerForward(_Forward):
    """Where a model holds several types, each module knows its own, whoever calls it."""

    def __init__(self, module: nn.Module, mode: Mode, mixed: bool, device: torch.device) -> None:
        super().__init__(module, mode, mixed)
        self.device = device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.mode.half:
            args, kwargs = map_floats(widen, (args, kwargs))
        current = current_mode()
        if current is not None and current.name == self.mode.name:
            return self._run(args, kwargs)
        args, kwargs = map_floats(partial(_widen_unless, dtype_of(self.mode.compute)), (args, kwargs))
        with computing_in(self.mode_now(), self.device, self.mixed):
            return self._run(args, kwargs)


class _ModelForward(_Forward):
    def __init__(self, model: nn.Module, mode: Mode, mixed: bool, plan: Plan, fp32_outputs: bool) -> None:
        super().__init__(model, mode, mixed)
        self.plan, self.fp32_outputs = plan, fp32_outputs
        self.sharded = any(map(is_sharded, model.parameters()))
        self.catch_up: Callable[[], None] | None = None
        self.watching: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._hook: RemovableHandle | None = None
        self.input_type = self.storage
        self.had_half_weights = self._has_half_weights()
        if mixed or self.storage == torch.float32:  # an FP32 layer must get its inputs whole
            self.input_type = next((p.dtype for p in model.parameters() if p.dtype == torch.float64), torch.float32)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.sharded:
            self._check_gathered_type()
        elif self.had_half_weights and not self.mixed and not self._has_half_weights():
            return self._original(args, kwargs)  # cast back since, as in copy.deepcopy(model).float()
        args, kwargs = map_floats(partial(_cast, self.input_type), (args, kwargs))
        device = device_of(self.module)
        eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        if eager and (torch.is_grad_enabled() or current_mode() is None):  # else compute() has just caught up
            self._catch_up()
        with (
            self.watching() if eager else nullcontext(),
            tf32(self.plan, device),
            computing_in(self.mode_now(), device, self.mixed),
        ):
            outputs = self._run(args, kwargs)
        return map_floats(widen, outputs) if self.fp32_outputs else outputs

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"catch_up": None, "watching": nullcontext}  # a copy of the model has no wrapper

    def _catch_up(self, *hook_arguments: Any) -> None:
        if self.catch_up is not None:
            self.catch_up()

    def install(self) -> None:
        super().install()
        self._hook = self.module.register_state_dict_pre_hook(partial(self._catch_up))

    def remove(self) -> None:
        super().remove()
        if self._hook is not None:
            self._hook.remove()

    def _has_half_weights(self) -> bool:
        return self.storage in HALF_TYPES and any(param.dtype == self.storage for param in self.module.parameters())

    def _check_gathered_type(self) -> None:
        gathered, dtype = {p.dtype for p in self.module.parameters() if not is_sharded(p)}, self.input_type
        if gathered and dtype not in gathered:
            raise ValueError(
                f"In {'several modes' if self.mixed else self.mode.name}, a sharded model keeps its FP32 shards as the "
                f"masters and must gather them in {dtype}: pass fully_shard "
                f"mp_policy=MixedPrecisionPolicy({dtype}, reduce_dtype=torch.float32)"
            )


class Passes:
    """Takes over the forward pass of ``model``, and gives the contexts for its other methods and its backward pass."""

    def __init__(self, model: nn.Module, plan: Plan, modes: Mapping[nn.Module, Mode], fp32_outputs: bool) -> None:
        self.model, self.plan, self.modes, self._fp32_outputs = model, plan, modes, fp32_outputs
        self.mixed = len({*modes.values()}) > 1
        _restore_forwards(model)
        self._root = _ModelForward(model, modes[model], self.mixed, plan, fp32_outputs)
        self._forwards: list[_Forward] = [self._root]
        if self.mixed or _holds_other_types(model, modes[model]):
            self._forwards += [
                _LayerForward(m, mode, self.mixed, device_of(model)) for m, mode in modes.items() if m is not model
            ]
        self._install()

    def attach(self, catch_up: Callable[[], None], watching: Callable[[], AbstractContextManager[Any]]) -> None:
        """Call ``catch_up`` before the model's weights are used or saved, and run its forward pass in ``watching``."""
        self._root.catch_up, self._root.watching = catch_up, watching

    @property
    def superseded(self) -> bool:
        """Whether the model has since been wrapped with another plan."""
        present = vars(self.model).get("forward")
        return isinstance(present, _ModelForward) and present.plan != self.plan

    def _install(self) -> None:
        for forward in self._forwards:
            forward.install()

    def remove(self) -> None:
        _restore_forwards(self.model)

    @contextmanager
    def following(self, plan: Plan) -> Iterator["Passes"]:
        """Another plan, for a while. The weights must be in FP32, and half layers then round them as they run."""
        other = Passes(self.model, plan, modes_by_module(self.model, plan), self._fp32_outputs)
        try:
            yield other
        finally:
            other.remove()
            self._install()

    @contextmanager
    def forward(self) -> Iterator[None]:
        device = device_of(self.model)
        with tf32(self.plan, device), computing_in(self._root.mode_now(), device, self.mixed):
            yield

    @contextmanager
    def backward(self) -> Iterator[None]:
        with tf32(self.plan, device_of(self.model)), recomputing_in(self.modes[self.model], self.mixed):
            yield


def _holds_other_types(model: nn.Module, mode: Mode) -> bool:
    """Whether a module that is called on its own would meet an FP32 buffer, or a frozen weight of another type."""
    layers = [module for module in model.modules() if not keeps_statistics(module)]
    tensors = [t for layer in layers for t in (*layer.parameters(recurse=False), *layer.buffers(recurse=False))]
    types = {tensor.dtype for tensor in tensors if tensor.is_floating_point() and not is_sharded(tensor)}
    return mode.half and bool(types - {dtype_of(mode.storage), torch.float64})


def _restore_forwards(model: nn.Module) -> None:
    for module in model.modules():
        earlier = vars(module).get("forward")
        if isinstance(earlier, _LayerForward) or (module is model and isinstance(earlier, _Forward)):
            earlier.remove()
