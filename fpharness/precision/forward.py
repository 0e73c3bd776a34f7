"""Making a model's forward pass run in the planned precision, whichever of its modules is called.

Every module's ``forward`` is replaced by a ``_Forward``. The outermost call starts a *pass*. During a pass,
``module.weight`` is a half-precision copy of the master weight, if the mode asks for that. The outermost call also
opens a *scope*: a ``TorchFunctionMode`` from ``kernels/dispatch`` that runs torch's functions in the module's mode. A
submodule opens another scope only if its mode differs. Code outside the model, such as a loss function, is left alone.
"""

import copy
import gc
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn
from uuid import UUID, uuid4
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.utils.parametrize import ParametrizationList

from fpharness.kernels.backends.cuda_switches import cuda_switches
from fpharness.kernels.backends.hardware import is_accelerator
from fpharness.kernels.context import context_with, current_context
from fpharness.kernels.dispatch.branching import branch_eagerly
from fpharness.kernels.dispatch.checkpointing import extend_checkpoints
from fpharness.kernels.dispatch.compiling import note_compiled
from fpharness.kernels.dispatch.computing import computing_in, recomputing_in
from fpharness.kernels.dispatch.half_copies import HalfParameters, copy_types, using_half_copies
from fpharness.kernels.dispatch.lineage import markable
from fpharness.kernels.dispatch.scope import current_mode, scope_is_alone
from fpharness.kernels.patches import undo_patches
from fpharness.numerics.delayed_scaling import AmaxHistory
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import floats_in, map_floats
from fpharness.numerics.plans import Plan
from fpharness.numerics.rounding import dtype_of
from fpharness.numerics.tensors import device_of, upcast
from fpharness.precision.notices import warn
from fpharness.precision.planning import modes_by_module
from fpharness.precision.weights import frozen_half, is_sparse, keeps_statistics, upcast_unfrozen
from fpharness.torch_compat import parameter_table, set_parameter_table, without_function_modes

_OURS = "_fpharness_forward"  # we also store our forward here, since other libraries may wrap module.forward
_INSTALLED: WeakSet["_Forward"] = WeakSet()  # the forwards of all wrapped models and their copies


def is_wrapped(module: nn.Module) -> bool:
    return _OURS in vars(module)


def _cast_input(mode: Mode, tensor: Tensor) -> Tensor:
    """Keep an input in FP32, unless it is in the compute dtype already. The first matmul casts it."""
    if mode.cast:
        return tensor.to(dtype_of(mode.storage))
    tensor = tensor if tensor.dtype == dtype_of(mode.compute) else upcast(tensor)
    return markable(tensor) if mode.half_weights or mode.operands else tensor


@dataclass
class _Setting:
    """The settings that all the modules of one model share."""

    plan: Plan
    mixed: bool  # the modules do not all have the same mode
    fp32_outputs: bool
    intercepts_torch: bool  # False for a model that calls our kernels itself
    cast_weights_together: bool = False  # faster on a GPU, but no gradient arrives until the backward pass ends
    watching: Callable[[Any], AbstractContextManager[Any]] = nullcontext  # given a pass's inputs, returns a context
    history: AmaxHistory | None = None
    identity: UUID = field(default_factory=uuid4)  # deepcopy keeps this, so it identifies the model's copies

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"watching": nullcontext}  # a copy of the model has no wrapper


class _Forward:
    """Replaces one module's ``forward``. It is an object, not a closure, so that a copied module gets its own."""

    def __init__(self, module: nn.Module, name: str, mode: Mode, setting: _Setting, makes_weight: bool) -> None:
        self.module, self.name, self.mode, self.setting = module, name, mode, setting
        self.is_root, self.delayed = not name, mode.delayed
        # True for a parametrization. When it is called outside a pass, it computes with the master weights.
        self.makes_weight = makes_weight
        self.inference_mode = mode.for_inference()
        self.scope_name = mode.name if mode.needs_scope or setting.mixed else None
        # The half-precision weights that were frozen when the model was wrapped.
        self.frozen = [] if mode.masterless else frozen_half(module)
        self.is_builtin = type(module).__module__.startswith("torch.nn")
        self.replaced: Any = None  # a forward that another library had put on this instance
        self.installed = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.installed:
            self._register()

    def _register(self) -> None:
        _INSTALLED.add(self)
        extend_checkpoints()
        branch_eagerly()

    def install(self) -> None:
        module, attributes = self.module, vars(self.module)
        self._register()
        if "_original_forward" in attributes:
            attributes["forward"] = attributes.pop("_original_forward")
            warn("Accelerate's own mixed precision is turned off for this model, since it would override the mode.")
        if _OURS in attributes:
            attributes[_OURS].remove()
        self.replaced, self.installed = attributes.get("forward"), True
        attributes["forward"] = attributes[_OURS] = self
        stays_fp32 = keeps_statistics(module) or is_sparse(module) or isinstance(module, ScriptModule)
        if self.mode.half_weights and not self.mode.cast and not stays_fp32:
            set_parameter_table(module, HalfParameters(parameter_table(module), dtype_of(self.mode.storage)))

    def remove(self) -> None:
        attributes, self.installed = vars(self.module), False
        _INSTALLED.discard(self)
        del attributes[_OURS]
        if isinstance(table := parameter_table(self.module), HalfParameters):
            set_parameter_table(self.module, dict(table))
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self.replaced is not None:
                attributes["forward"] = self.replaced

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.replaced or type(self.module).forward.__get__(self.module))

    @property
    def __code__(self) -> NoReturn:
        """Make ``torch.export`` fail, because the exported graph would leave out the quantization.

        ``torch.export`` reads this attribute before it traces anything.
        """
        raise AttributeError("A wrapped model's forward has no __code__. For torch.export, first call unwrap().")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        current, compiling = current_mode(), torch.compiler.is_compiling()
        in_pass = compiling or current_context().copies is not None
        if compiling:
            note_compiled()
        if not self.installed or (self.makes_weight and current is None):
            return self._original(args, kwargs)
        if in_pass and not self.is_root and self.scope_name == (None if current is None else current.name):
            return self._run(args, kwargs)
        args, kwargs = map_floats(partial(_cast_input, self.mode), (args, kwargs))
        inputs = args, kwargs
        with self.starting_pass(inputs) if self.is_root or not in_pass else nullcontext(), self.computing(inputs):
            bypass = not self.setting.intercepts_torch and not compiling and scope_is_alone()
            with without_function_modes() if bypass else nullcontext():
                outputs = self._run(args, kwargs)
        returns_to_user = self.is_root or current is None
        return map_floats(upcast, outputs) if returns_to_user and self.setting.fp32_outputs else outputs

    @contextmanager
    def starting_pass(self, inputs: Any = None) -> Iterator[None]:
        """Set up the state that lasts for a whole pass, such as the half-precision copies. Compiled code skips this."""
        if torch.compiler.is_compiling():
            yield
            return
        plan = self.setting.plan
        if torch.jit.is_tracing() and any(mode.operands for mode in plan.modes):
            raise ValueError("A trace would leave out the quantization. For torch.jit.trace, first call unwrap().")
        upcast_unfrozen(self.frozen)
        device = device_of(self.module)
        with self.setting.watching(inputs), using_half_copies() as copies, cuda_switches(plan, device):
            if self.setting.cast_weights_together and is_accelerator(device) and torch.is_grad_enabled():
                copies.make_together(copy_types(self.module))
            yield

    def computing(self, inputs: Any = ()) -> AbstractContextManager[None]:
        mode = self.mode if self.module.training or torch.is_grad_enabled() else self.inference_mode
        device = device_of(self.module, *floats_in(inputs))
        return computing_in(mode, device, self.setting.mixed, inputs)

    def _run(self, args: Any, kwargs: Any) -> Any:
        if isinstance(self.module, nn.RNNBase) and self.mode.half_weights:  # an RNN checks its input's dtype itself
            args, kwargs = map_floats(lambda x: x.to(dtype_of(self.mode.storage)), (args, kwargs))
        elif args and getattr(args[0], "dtype", None) == torch.float64 and self._rejects_float64():
            args, kwargs = map_floats(lambda x: x.float(), (args, kwargs))
        elif self.setting.mixed and not self.mode.half:
            args, kwargs = map_floats(upcast, (args, kwargs))
        if self.delayed and torch.compiler.is_compiling():
            return torch.compiler.disable(self._with_history)(args, kwargs)
        return (self._with_history if self.delayed else self._original)(args, kwargs)

    def _rejects_float64(self) -> bool:
        own = [param.dtype for param in self.module.parameters(recurse=False)]
        return self.is_builtin and len(own) > 0 and torch.float64 not in own

    def _with_history(self, args: Any, kwargs: Any) -> Any:
        """Run the module with its delayed-scaling history, which compiled code cannot read."""
        with context_with(delayed_layer=self.setting.history and (self.setting.history, self.name)):
            return self._original(args, kwargs)

    def _original(self, args: Any, kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)


class Passes:
    """Replaces the forward of each of the model's modules, and provides the context for its backward pass."""

    def __init__(self, model: nn.Module, plan: Plan, modes: Mapping[nn.Module, Mode], fp32_outputs: bool) -> None:
        self.model, self.plan = model, plan
        mixed = len({*modes.values()}) > 1
        self.setting = _Setting(plan, mixed, fp32_outputs, mixed or not vars(type(model)).get("calls_kernels"))
        lists = (module for module in modes if isinstance(module, ParametrizationList))
        parametrizations = {part for each in lists for part in each.modules()}
        self._forwards = {
            module: _Forward(module, name, modes[module], self.setting, module in parametrizations)
            for name, module in model.named_modules()
        }
        self.root = self._forwards[model]
        self._install()

    def _install(self) -> None:
        for forward in self._forwards.values():
            forward.install()

    def take_over_copies(self, earlier: "Passes") -> None:
        """Apply this phase's modes to every copy of the model that still follows ``earlier``, such as an EMA model."""
        modes, setting = {each.name: each.mode for each in self._forwards.values()}, copy.copy(self.setting)
        for old in [each for each in _INSTALLED if each.setting.identity == earlier.setting.identity]:
            _Forward(old.module, old.name, modes[old.name], setting, old.makes_weight).install()

    def remove(self) -> None:
        for module in self._forwards:
            if _OURS in vars(module):
                vars(module)[_OURS].remove()
        if _INSTALLED:
            gc.collect()  # a deleted model stays alive until a collection, since it is in a cycle with its forwards
        if not _INSTALLED:
            undo_patches()

    @property
    def superseded(self) -> bool:
        """True if the model has since been wrapped with another plan."""
        return _OURS in vars(self.model) and vars(self.model)[_OURS].setting.plan != self.plan

    @contextmanager
    def following(self, plan: Plan) -> Iterator["Passes"]:
        """Run the model under another plan inside this context. The weights must be in FP32."""
        other = Passes(self.model, plan, modes_by_module(self.model, plan), self.setting.fp32_outputs)
        try:
            yield other
        finally:
            self._install()

    @contextmanager
    def backward(self) -> Iterator[None]:
        rules = recomputing_in(self.root.mode, self.setting.mixed) if self.setting.intercepts_torch else nullcontext()
        with cuda_switches(self.plan, device_of(self.model)), rules:
            yield
