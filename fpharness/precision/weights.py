"""Where a model's weights live: in the model alone, or in half precision there with FP32 masters beside it."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.errors import abridge
from fpharness.kernels.recurrent import flatten_weights
from fpharness.numerics.modes import Mode
from fpharness.numerics.rounding import dtype_of
from fpharness.numerics.tensors import HALF_TYPES, is_sharded, non_finite, shard_like, whole, widen
from fpharness.precision.masters import Master, refresh


def keeps_statistics(module: nn.Module) -> bool:
    """Running statistics move by too little per batch for half precision, so such a layer stays in FP32."""
    return hasattr(module, "track_running_stats")


def _stay_in_place() -> None:
    """Replaces a sharded RNN's ``flatten_parameters``, which would move its weights out of the gather's reach."""


def _modes_by_weight(modes: Mapping[nn.Module, Mode]) -> dict[Tensor, list[Mode]]:
    """A tied weight has those of several layers."""
    users: dict[Tensor, list[Mode]] = {}
    for module, mode in modes.items():
        for param in module.parameters(recurse=False):
            users.setdefault(param, []).append(mode)
    return users


class Weights:
    """Casts a model in place. ``working`` is what it computes with, and ``masters`` holds a master for some of those.

    A tied weight appears once, in the wider of its layers' types. A weight that comes frozen and in half precision is
    left as it is, and gets its master if it is ever unfrozen. Buffers are never narrowed: we cannot tell a table from
    a counter or a rotary frequency.
    """

    def __init__(self, model: nn.Module, modes: Mapping[nn.Module, Mode], watched: bool) -> None:
        self.model, self._watched = model, watched
        if any(isinstance(param, nn.UninitializedParameter) for param in model.parameters()):
            raise ValueError("The model has lazy layers: run one forward pass before wrapping it")
        self.sharded = any(map(is_sharded, model.parameters()))
        if self.sharded and (mode := next((mode for mode in modes.values() if mode.masterless), None)):
            raise ValueError(f"{mode.name} does not work on a sharded model; use fp16")
        self.masters: dict[Tensor, Master] = {}
        self.frozen_half: dict[Tensor, torch.dtype] = {}  # with the type that each will have once it learns
        if not self.sharded:  # shards stay in FP32, and fully_shard casts them as it gathers
            self._cast_weights(modes)
            self._cast_buffers(modes)
            self._flatten()
        self.working, users = dict(model.named_parameters()), _modes_by_weight(modes)
        self.half_moments = {p for p in self.working.values() if all(mode.half_moments for mode in users[p])}
        for module in model.modules():
            if self.sharded and isinstance(module, nn.RNNBase):
                vars(module)["flatten_parameters"] = _stay_in_place
                warnings.filterwarnings("ignore", "RNN module weights are not part of")  # cuDNN copies them instead
        self._statistics: dict[Tensor, Tensor] = {}
        self.guard_statistics()

    def _cast_weights(self, modes: Mapping[nn.Module, Mode]) -> None:
        exempt = {param for module in modes if keeps_statistics(module) for param in module.parameters()}
        released = {}
        for weight, users in _modes_by_weight(modes).items():
            assert isinstance(weight, nn.Parameter)
            if not weight.is_floating_point():
                continue
            storage = reduce(torch.promote_types, (dtype_of(mode.storage) for mode in users))
            storage = torch.float32 if weight in exempt else storage
            masterless = storage in HALF_TYPES and not any(mode.masters for mode in users)
            weight.grad = None
            if master := Master.of(weight):  # the model is being wrapped again
                master.take_up_writes()
                master.share_freezing()
                if storage in HALF_TYPES and not masterless:
                    master.round_to(storage, self._watched)
                    self.masters[weight] = master
                else:
                    master.value.data = master.value.data.to(storage)
                    released[weight] = master
            elif masterless:
                weight.data = weight.data.to(storage)
            elif _is_frozen_half(weight) and weight not in exempt and all(mode.half for mode in users):
                self.frozen_half[weight] = dtype_of(users[0].compute)
            elif storage in HALF_TYPES:
                self.masters[weight] = Master(weight, storage, self._watched)
            else:
                weight.data = widen(weight.data)
        self._put_into_model(released)

    def _cast_buffers(self, modes: Mapping[nn.Module, Mode]) -> None:
        for module, mode in modes.items():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_floating_point() and name.endswith(("_u", "_v")) and _has_spectral_norm(module):
                    buffer.data = buffer.data.to(dtype_of(mode.storage))  # it meets the weight outside any scope
                elif not mode.half or keeps_statistics(module):
                    buffer.data = widen(buffer.data)

    def _put_into_model(self, masters: Mapping[Any, Master]) -> None:
        """Make these masters the model's own parameters, so that an optimizer built on them goes on working."""
        for module in self.model.modules():
            for name, param in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if param in masters:
                    masters[param].forget()
                    setattr(module, name, masters[param].value)

    def _flatten(self) -> None:
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):
                flatten_weights(module)

    def optimized(self, weight: Tensor) -> Any:
        """What an optimizer holds for this weight."""
        return self.masters[weight].value if weight in self.masters else weight

    def named_masters(self) -> dict[str, nn.Parameter]:
        """Under their present names, which pruning changes."""
        self.take_up_writes()
        named = self.working if self.sharded else dict(self.model.named_parameters())
        return {name: self.optimized(weight) for name, weight in named.items()}

    def share_freezing(self) -> None:
        for master in self.masters.values():
            master.share_freezing()

    def pass_on_writes(self) -> None:
        """Before a forward pass: let the model see what was done to the masters."""
        for master in self.masters.values():
            master.share_freezing()
            master.pass_on_writes()

    def take_up_writes(self) -> None:
        """Before the masters are used: let them see what was done to the model."""
        for weight in [weight for weight in self.frozen_half if weight.requires_grad and weight not in self.masters]:
            assert isinstance(weight, nn.Parameter)
            self.masters[weight] = Master.of(weight) or Master(weight, weight.dtype, self._watched)
            self.masters[weight].dtype = self.frozen_half[weight]  # from the next refresh on
        for master in self.masters.values():
            master.share_freezing()
            if self._watched:
                master.take_up_writes()

    def refresh(self, values: Collection[Tensor] | None = None) -> None:
        """Round the masters, or those among ``values``, into the working weights."""
        refresh([master for master in self.masters.values() if values is None or master.value in values])

    def guard_statistics(self) -> None:
        """Put back running statistics that an overflowed forward pass has ruined, and remember the sound ones."""
        for layer in filter(keeps_statistics, self.model.modules()):
            for buffer in layer.buffers(recurse=False):
                if buffer.is_floating_point():
                    sound = torch.where(buffer.isfinite(), buffer, self._statistics.get(buffer, buffer))
                    self._statistics[buffer] = sound
                    buffer.data.copy_(sound)

    def check_not_replaced(self) -> None:
        if not self.sharded and set(self.model.parameters()) != set(self.working.values()):
            raise ValueError(
                "The model's parameters were replaced after it was wrapped: unwrap it first, and wrap it again"
            )

    def non_finite(self) -> list[str]:
        return non_finite((name, t) for name, weight in self.working.items() for t in (weight, self.optimized(weight)))

    def separate_masters(self) -> dict[str, Tensor]:
        values = {master.value for master in self.masters.values()}
        return {name: value.detach().clone() for name, value in self.named_masters().items() if value in values}

    @torch.no_grad()
    def load_masters(self, values: Mapping[str, Tensor]) -> None:
        masters = self.named_masters()
        if unfit := [name for name, value in values.items() if masters.get(name, value[None]).shape != value.shape]:
            raise ValueError(f"These master weights do not fit the model: {abridge(unfit)}")
        for name, value in values.items():
            masters[name].copy_(shard_like(value, masters[name]))
        self.refresh()

    def full_state_dict(self) -> dict[str, Any]:
        self.take_up_writes()
        return {
            name: widen(whole(self.optimized(value).detach())).clone() if isinstance(value, Tensor) else value
            for name, value in self.model.state_dict(keep_vars=True).items()
        }

    @torch.no_grad()
    def load_full_state_dict(self, state: Mapping[str, Any]) -> None:
        entries = self.model.state_dict(keep_vars=True)
        tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
        problems = [f"{name} is missing" for name in entries if name not in state]
        problems += [f"{name} is not in the model" for name in state if name not in entries]
        problems += [f"{name} has another shape" for name, t in tensors.items() if state.get(name, t).shape != t.shape]
        if problems:
            raise ValueError(f"These weights do not fit the model: {abridge(problems)}")
        self.take_up_writes()
        self.model.load_state_dict(
            {name: shard_like(value, tensors[name]) if name in tensors else value for name, value in state.items()}
        )
        for name, weight in tensors.items():
            if weight in self.masters:
                self.masters[weight].value.copy_(state[name])
        self.refresh()

    def _widen(self) -> dict[Tensor, Tensor]:
        """Put full-precision values into the model, and return what its tensors held before."""
        self.take_up_writes()
        before = {tensor: tensor.data for tensor in (*self.model.parameters(), *self.model.buffers())}
        for tensor in before:
            tensor.data = widen(self.optimized(tensor).data)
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
        for module in self.model.modules():
            if vars(module).get("flatten_parameters") is _stay_in_place:
                del vars(module)["flatten_parameters"]
        if not self.sharded:
            self._widen()
            self._put_into_model(self.masters)
            self._flatten()
            self.working = dict(self.model.named_parameters())
        self.masters, self.frozen_half, self.half_moments = {}, {}, set()


def _is_frozen_half(weight: Tensor) -> bool:
    return weight.dtype in HALF_TYPES and not weight.requires_grad


def _has_spectral_norm(module: nn.Module) -> bool:
    """torch has it as a hook, and as a parametrization."""
    return any("SpectralNorm" in type(part).__name__ for part in (module, *module._forward_pre_hooks.values()))
