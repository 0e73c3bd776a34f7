"""The type in which a model keeps its weights: FP32, which makes them the masters, or half where a mode has none."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.errors import abridge
from fpharness.kernels.dispatch.half_copies import copy_types
from fpharness.numerics.modes import Mode
from fpharness.numerics.rounding import dtype_of
from fpharness.numerics.tensors import HALF_TYPES, ROUNDS_TO_NEAREST, is_sharded, non_finite, shard_like, upcast, whole
from fpharness.torch_compat import forward_pre_hooks, without_function_modes


def keeps_statistics(module: nn.Module) -> bool:
    """Running statistics move by too little per batch for half precision, so such a layer stays in FP32."""
    return hasattr(module, "track_running_stats")


def is_sparse(module: nn.Module) -> bool:
    """A sparse gradient cannot pass through a cast, so such an embedding stays in FP32."""
    return getattr(module, "sparse", False) is True


def frozen_half(module: nn.Module) -> list[Tensor]:
    return [param for param in module.parameters() if param.dtype in HALF_TYPES and not param.requires_grad]


def _expect_own_type(weight: Any) -> None:
    """Undo what a ``GradHook`` chose for its gradient while it was half."""
    if weight.grad_dtype != weight.dtype:
        weight.grad_dtype = weight.dtype


def upcast_unfrozen(frozen: Iterable[Tensor]) -> None:
    """A weight that came frozen and in half precision becomes a master when it is to learn."""
    with without_function_modes(), torch.inference_mode(False):
        for param in frozen:
            if param.requires_grad and param.dtype in HALF_TYPES:
                param.data = param.data.float()
                _expect_own_type(param)


def non_finite_weights(model: nn.Module) -> list[str]:
    """A master that its half copy cannot hold counts too."""
    types = copy_types(model)
    return non_finite((name, param.to(types.get(param, param.dtype))) for name, param in model.named_parameters())


def _stay_in_place() -> None:
    """Replaces a sharded RNN's ``flatten_parameters``, which would move its weights out of the gather's reach."""


def _has_spectral_norm(module: nn.Module) -> bool:
    """torch has it as a hook, and as a parametrization."""
    return any("SpectralNorm" in type(part).__name__ for part in (module, *forward_pre_hooks(module)))


class Weights:
    """Casts a model in place. A weight that comes frozen and in half precision is left as it is.

    Buffers keep their precision, except in ``bf16-cast``: we cannot tell a table from a counter or a rotary frequency.
    With ``exposed``, so do frozen FP32 weights, to which the user's code may add steps that half precision would lose.
    """

    def __init__(self, model: nn.Module, modes: Mapping[nn.Module, Mode], exposed: bool) -> None:
        self.model = model
        if any(isinstance(param, nn.UninitializedParameter) for param in model.parameters()):
            raise ValueError("The model has lazy layers: run one forward pass before wrapping it")
        self.sharded = any(map(is_sharded, model.parameters()))
        if self.sharded and (mode := next((mode for mode in modes.values() if mode.masterless), None)):
            raise ValueError(f"{mode.name} does not work on a sharded model; use {mode.with_masters.name}")
        self._users: dict[Tensor, list[Mode]] = {}  # a tied weight has several
        for module, mode in modes.items():
            for param in module.parameters(recurse=False):
                self._users.setdefault(param, []).append(mode)
        self.half_moments = {param for param, users in self._users.items() if all(m.half_moments for m in users)}
        self._mark(modes[model].cast)
        if modes[model].cast:
            self._cast_everything(dtype_of(modes[model].storage))
        elif not self.sharded:
            self._cast_weights(modes, exposed)
            self._cast_buffers(modes)
        self._flatten(in_place=self.sharded)
        self._full_precision = {name: p for name, p in model.named_parameters() if p.dtype not in HALF_TYPES}
        self._with_statistics = [*filter(keeps_statistics, model.modules())]
        self._statistics: dict[Tensor, Tensor] = {}
        self.repair_running_statistics()

    def _mark(self, rounds_to_nearest: bool) -> None:
        for param in self._users:
            vars(param).pop(ROUNDS_TO_NEAREST, None)
            if rounds_to_nearest:
                setattr(param, ROUNDS_TO_NEAREST, True)

    def _cast_everything(self, dtype: torch.dtype) -> None:
        self.model.zero_grad()
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
        for param in self._users:
            _expect_own_type(param)

    def _cast_weights(self, modes: Mapping[nn.Module, Mode], exposed: bool) -> None:
        exempt: set[Tensor] = {param for module in modes if keeps_statistics(module) for param in module.parameters()}
        frozen = set(frozen_half(self.model)) - exempt
        exempt |= {param for module in modes if is_sparse(module) for param in module.parameters()}
        exempt |= {p for p in self._users if exposed and not p.requires_grad and p.dtype == torch.float32}
        for weight, users in self._users.items():
            if not weight.is_floating_point():
                continue
            weight.grad = None
            if weight not in exempt and all(mode.masterless for mode in users):
                weight.data = weight.data.to(dtype_of(users[0].storage))
            elif weight not in frozen or not all(mode.half for mode in users):
                weight.data = weight.data.float() if any(mode.half_weights for mode in users) else upcast(weight.data)
            _expect_own_type(weight)

    def _cast_buffers(self, modes: Mapping[nn.Module, Mode]) -> None:
        for module, mode in modes.items():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_floating_point() and name.endswith(("_u", "_v")) and _has_spectral_norm(module):
                    # It meets the weight outside any pass.
                    buffer.data = buffer.data.to(dtype_of(mode.storage)) if mode.masterless else upcast(buffer.data)
                elif not mode.half or keeps_statistics(module):
                    buffer.data = upcast(buffer.data)

    def _flatten(self, in_place: bool) -> None:
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase) and in_place:
                vars(module)["flatten_parameters"] = _stay_in_place
            elif isinstance(module, nn.RNNBase):
                vars(module).pop("flatten_parameters", None)
                module.flatten_parameters()

    def repair_running_statistics(self) -> None:
        """Put back running statistics that an overflowed forward pass has ruined, and remember the sound ones."""
        for layer in self._with_statistics:
            for buffer in layer.buffers(recurse=False):
                if buffer.is_floating_point():
                    sound = torch.where(buffer.isfinite(), buffer, self._statistics.get(buffer, buffer))
                    self._statistics[buffer] = sound
                    buffer.data.copy_(sound)

    def check_not_replaced(self) -> None:
        if not self.sharded and set(self.model.parameters()) != self._users.keys():
            raise ValueError(
                "The model's parameters were replaced after it was wrapped: unwrap it first, and wrap it again"
            )

    def check_not_cast(self) -> None:
        """The mode would no longer be the one that was asked for, even if the optimizer can update half weights."""
        if cast := [name for name, p in self._full_precision.items() if p.dtype in HALF_TYPES and p.requires_grad]:
            raise ValueError(
                f"{abridge(cast)} was cast to half precision behind the wrapper's back. Leave the cast out, and choose "
                "a half mode: bf16 keeps master weights, and bf16-lean has none."
            )

    def masters(self) -> dict[str, Tensor]:
        types = copy_types(self.model)
        return {n: p.detach().clone() for n, p in self.model.named_parameters() if p in types and p.element_size() > 2}

    @torch.no_grad()
    def load_masters(self, values: Mapping[str, Tensor]) -> None:
        params = dict(self.model.named_parameters())
        if unfit := [name for name, value in values.items() if params.get(name, value[None]).shape != value.shape]:
            raise ValueError(f"These master weights do not fit the model: {abridge(unfit)}")
        for name, value in values.items():
            params[name].copy_(shard_like(value, params[name]))

    def full_state_dict(self) -> dict[str, Any]:
        return {
            name: upcast(whole(value)).clone() if isinstance(value, Tensor) else value
            for name, value in self.model.state_dict().items()
        }

    def load_full_state_dict(self, state: Mapping[str, Any]) -> None:
        entries = self.model.state_dict()
        tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
        problems = [f"{name} is missing" for name in entries if name not in state]
        problems += [f"{name} is not in the model" for name in state if name not in entries]
        problems += [f"{name} has another shape" for name, t in tensors.items() if state.get(name, t).shape != t.shape]
        if problems:
            raise ValueError(f"These weights do not fit the model: {abridge(problems)}")
        self.model.load_state_dict(
            {name: shard_like(value, tensors[name]) if name in tensors else value for name, value in state.items()}
        )

    def _widen(self) -> dict[Tensor, Tensor]:
        """Returns what the model's tensors held before."""
        before = {tensor: tensor.data for tensor in (*self.model.parameters(), *self.model.buffers())}
        for tensor in before:
            tensor.data = upcast(tensor.data)
        return before

    @contextmanager
    def in_fp32(self) -> Iterator[None]:
        before = self._widen()
        try:
            yield
        finally:
            for tensor, data in before.items():
                tensor.data = data

    def unwrap(self) -> None:
        if not self.sharded:
            for tensor, before in self._widen().items():
                if isinstance(tensor, nn.Parameter) and before.dtype in HALF_TYPES:
                    tensor.grad_dtype = None  # a type that has once been set would not follow a later cast
        self._flatten(in_place=False)
        self._mark(False)
        self.half_moments, self._full_precision = set(), {}
