"""Where a model's weights live: in the model alone, or in half precision there with FP32 masters beside it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.errors import abridge
from fpharness.numerics.modes import Mode
from fpharness.numerics.rounding import dtype_of
from fpharness.numerics.tensors import is_sharded, non_finite, shard_like, whole, widen


def keeps_statistics(module: nn.Module) -> bool:
    """Running statistics move by too little per batch for half precision, so such a layer stays in FP32."""
    return hasattr(module, "track_running_stats")


def _stay_in_place() -> None:
    """Replaces a sharded RNN's ``flatten_parameters``, which would move its weights out of the gather's reach."""


def _modes_by_tensor(modes: Mapping[nn.Module, Mode]) -> dict[Tensor, list[Mode]]:
    """A tied weight has those of several layers."""
    users: dict[Tensor, list[Mode]] = {}
    for module, mode in modes.items():
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            users.setdefault(tensor, []).append(mode)
    return users


class Weights:
    """Casts a model in place. ``working`` is what it computes with, and ``masters`` what the optimizer updates.

    Where a mode has no masters, the two hold the same objects. Tied weights appear once, in the wider of their
    layers' types.
    """

    def __init__(self, model: nn.Module, modes: Mapping[nn.Module, Mode]) -> None:
        self.model = model
        self.working = dict(model.named_parameters())
        if any(isinstance(param, nn.UninitializedParameter) for param in self.working.values()):
            raise ValueError("The model has lazy layers: run one forward pass before wrapping it")
        self.masters = dict(self.working)
        self.sharded = any(map(is_sharded, self.working.values()))
        if self.sharded and (mode := next((mode for mode in modes.values() if mode.masterless), None)):
            raise ValueError(f"{mode.name} does not work on a sharded model; use fp16")
        self._exact_buffers: dict[str, Tensor] = {}
        users = _modes_by_tensor(modes)
        self.half_moments = {p for p in self.working.values() if all(mode.half_moments for mode in users[p])}
        if not self.sharded:  # shards stay in FP32, and fully_shard casts them as it gathers
            self._cast(users)
        for module in model.modules():
            if self.sharded and isinstance(module, nn.RNNBase):
                vars(module)["flatten_parameters"] = _stay_in_place
                warnings.filterwarnings("ignore", "RNN module weights are not part of")  # cuDNN copies them instead
        self._statistics: dict[Tensor, Tensor] = {}
        self.guard_statistics()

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

    def trainable_masters(self) -> dict[str, nn.Parameter]:
        """The masters, frozen or not as their weights are by now."""
        for weight, master in self._pairs():
            master.requires_grad_(weight.requires_grad)
        return self.masters

    def _cast(self, users: Mapping[Tensor, list[Mode]]) -> None:
        layers = [module for module in self.model.modules() if keeps_statistics(module)]
        exempt = {tensor for layer in layers for tensor in (*layer.parameters(), *layer.buffers())}
        for name, tensor in (*self.working.items(), *self.model.named_buffers()):
            if not tensor.is_floating_point():
                continue
            dtype = reduce(torch.promote_types, (dtype_of(mode.storage) for mode in users[tensor]))
            if tensor in exempt or dtype == torch.float32:
                tensor.data = widen(tensor.data)
            else:
                exact = tensor.data.float()  # taken before rounding
                if name not in self.working:
                    self._exact_buffers[name] = exact
                elif any(mode.masters for mode in users[tensor]):
                    self.masters[name] = nn.Parameter(exact, tensor.requires_grad)
                tensor.data = tensor.data.to(dtype)
            tensor.grad = None
        self._flatten()

    def _flatten(self) -> None:
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()  # cuDNN wants each layer's weights in one block

    def _pairs(self) -> Iterator[tuple[nn.Parameter, nn.Parameter]]:
        return (
            (self.working[name], master) for name, master in self.masters.items() if master is not self.working[name]
        )

    @torch.no_grad()
    def refresh(self) -> None:
        """Round the masters into the working weights."""
        for weight, master in self._pairs():
            weight.copy_(master)

    @torch.no_grad()
    def take_up(self) -> None:
        """Copy working weights into the masters, except where a master already rounds to them and knows more."""
        for weight, master in self._pairs():
            if not torch.equal(master.to(weight.dtype), weight):
                master.copy_(weight)

    def non_finite(self) -> list[str]:
        return non_finite([*self.working.items(), *self.masters.items()])

    def separate_masters(self) -> dict[str, Tensor]:
        return {
            name: master.detach().clone() for name, master in self.masters.items() if master is not self.working[name]
        }

    @torch.no_grad()
    def load_masters(self, values: Mapping[str, Tensor]) -> None:
        if unfit := [n for n, value in values.items() if n not in self.masters or self.masters[n].shape != value.shape]:
            raise ValueError(f"These master weights do not fit the model: {abridge(unfit)}")
        for name, value in values.items():
            self.masters[name].copy_(shard_like(value, self.masters[name]))
        self.refresh()

    def _exact(self) -> dict[Tensor, Tensor]:
        """The full-precision value of each of the model's tensors that has one elsewhere."""
        exact: dict[Tensor, Tensor] = dict(self._pairs())
        for name, buffer in self.model.named_buffers():
            value = self._exact_buffers.get(name, buffer)
            if buffer.shape == value.shape and torch.equal(value.to(buffer), buffer):  # the model has not changed it
                exact[buffer] = value
        return exact

    def _entries(self) -> dict[str, Any]:
        return self.model.state_dict(keep_vars=True)

    def full_state_dict(self) -> dict[str, Any]:
        exact = self._exact()
        return {
            name: widen(whole(exact.get(value, value).detach())).clone() if isinstance(value, Tensor) else value
            for name, value in self._entries().items()
        }

    @torch.no_grad()
    def load_full_state_dict(self, state: Mapping[str, Any]) -> None:
        entries = self._entries()
        tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
        problems = [f"{name} is missing" for name in entries if name not in state]
        problems += [f"{name} is not in the model" for name in state if name not in entries]
        problems += [f"{name} has another shape" for name, t in tensors.items() if state.get(name, t).shape != t.shape]
        if problems:
            raise ValueError(f"These weights do not fit the model: {abridge(problems)}")
        self.model.load_state_dict(
            {name: shard_like(value, tensors[name]) if name in tensors else value for name, value in state.items()}
        )
        for name, master in self.masters.items():
            if master is not self.working[name]:
                master.copy_(state[name])
        for name in self._exact_buffers.keys() & state.keys():
            self._exact_buffers[name] = state[name].to(self._exact_buffers[name], copy=True)

    def _widen(self) -> dict[Tensor, Tensor]:
        """Put full-precision values into the model, and return what its tensors held before."""
        exact = self._exact()
        before = {tensor: tensor.data for tensor in (*self.working.values(), *self.model.buffers())}
        for tensor in before:
            tensor.data = widen(exact.get(tensor, tensor).data)
        return before

    @contextmanager
    def in_fp32(self) -> Iterator[None]:
        before = self._widen()
        try:
            yield
        finally:
            for tensor, data in before.items():
                tensor.grad = None
                tensor.data = data

    def unwrap(self) -> None:
        """Make the masters the model's own parameters, so that an optimizer built on them goes on working."""
        if self.sharded:
            return
        masters = dict(self._pairs())
        self._widen()
        for module in self.model.modules():
            for name, param in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if param in masters:
                    setattr(module, name, masters[param].requires_grad_(param.requires_grad))
        self.working, self._exact_buffers, self.half_moments = dict(self.masters), {}, set()
        self._flatten()
