"""Casting and checking a wrapped model's weights.

In most modes the model's own parameters are the FP32 master weights. A mode without master weights casts them to half
precision, in place.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.errors import abridge
from fpharness.kernels.dispatch.half_copies import copy_types
from fpharness.numerics.modes import Mode
from fpharness.numerics.rounding import dtype_of
from fpharness.numerics.tensors import HALF_TYPES, ROUNDS_TO_NEAREST, is_sharded, non_finite, upcast
from fpharness.torch_compat import forward_pre_hooks, without_function_modes


def keeps_statistics(module: nn.Module) -> bool:
    """Return True for a layer like BatchNorm. It stays in FP32, or its running statistics would stop moving."""
    return hasattr(module, "track_running_stats")


def is_sparse(module: nn.Module) -> bool:
    """Return True for a sparse embedding. It stays in FP32, since a sparse gradient cannot pass through a cast."""
    return getattr(module, "sparse", False) is True


def frozen_half(module: nn.Module) -> list[Tensor]:
    return [param for param in module.parameters() if param.dtype in HALF_TYPES and not param.requires_grad]


def _reset_grad_dtype(weight: Any) -> None:
    """Undo the ``grad_dtype`` that a ``GradHook`` set while the weight was in half precision."""
    if weight.grad_dtype != weight.dtype:
        weight.grad_dtype = weight.dtype


def upcast_unfrozen(frozen: Iterable[Tensor]) -> None:
    """Turn each frozen half weight that the user has since unfrozen into an FP32 master weight."""
    with without_function_modes(), torch.inference_mode(False):
        for param in frozen:
            if param.requires_grad and param.dtype in HALF_TYPES:
                param.data = param.data.float()
                _reset_grad_dtype(param)


def non_finite_weights(model: nn.Module) -> list[str]:
    """Return the names of the weights that are not finite, or that overflow in their half-precision copy."""
    types = copy_types(model)
    return non_finite((name, param.to(types.get(param, param.dtype))) for name, param in model.named_parameters())


def _do_not_flatten() -> None:
    """Replaces a sharded RNN's ``flatten_parameters``, which would move the weights out of the all-gather's buffer."""


def _has_spectral_norm(module: nn.Module) -> bool:
    # torch implements it both as a parametrization, which is a module, and as a hook.
    return any("SpectralNorm" in type(part).__name__ for part in (module, *forward_pre_hooks(module)))


class Weights:
    """Casts a model's weights in place. A weight that is already frozen and in half precision is left as it is.

    Only ``bf16-cast`` casts buffers to half precision, since a buffer may be a counter or a rotary frequency. In a
    user's loop (``exposed``), frozen FP32 weights also stay in FP32, because the user's code may change them by amounts
    too small for half precision.
    """

    def __init__(self, model: nn.Module, modes: Mapping[nn.Module, Mode], exposed: bool) -> None:
        self.model = model
        if any(isinstance(param, nn.UninitializedParameter) for param in model.parameters()):
            raise ValueError("The model has lazy layers: run one forward pass before wrapping it")
        self.sharded = any(map(is_sharded, model.parameters()))
        if self.sharded and (mode := next((mode for mode in modes.values() if mode.masterless), None)):
            raise ValueError(f"{mode.name} does not work on a sharded model; use {mode.with_masters.name}")
        self._modes_of: dict[Tensor, list[Mode]] = {}  # a tied weight can have several
        for module, mode in modes.items():
            for param in module.parameters(recurse=False):
                self._modes_of.setdefault(param, []).append(mode)
        self.half_moments = {p for p, own in self._modes_of.items() if all(mode.half_moments for mode in own)}
        self._mark_rounding(modes[model].cast)
        if modes[model].cast:
            self._cast_everything(dtype_of(modes[model].storage))
        elif not self.sharded:
            self._cast_weights(modes, exposed)
            self._cast_buffers(modes)
        self._flatten_rnns(sharded=self.sharded)
        self._full_precision = {name: p for name, p in model.named_parameters() if p.dtype not in HALF_TYPES}
        self._with_statistics = [*filter(keeps_statistics, model.modules())]
        self._statistics: dict[Tensor, Tensor] = {}  # the last finite values of those layers' buffers
        self.repair_running_statistics()

    def _mark_rounding(self, rounds_to_nearest: bool) -> None:
        for param in self._modes_of:
            vars(param).pop(ROUNDS_TO_NEAREST, None)
            if rounds_to_nearest:
                setattr(param, ROUNDS_TO_NEAREST, True)

    def _cast_everything(self, dtype: torch.dtype) -> None:
        self.model.zero_grad()
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
        for param in self._modes_of:
            _reset_grad_dtype(param)

    def _cast_weights(self, modes: Mapping[nn.Module, Mode], exposed: bool) -> None:
        exempt: set[Tensor] = {param for module in modes if keeps_statistics(module) for param in module.parameters()}
        frozen = set(frozen_half(self.model)) - exempt
        exempt |= {param for module in modes if is_sparse(module) for param in module.parameters()}
        exempt |= {p for p in self._modes_of if exposed and not p.requires_grad and p.dtype == torch.float32}
        for weight, own_modes in self._modes_of.items():
            if not weight.is_floating_point():
                continue
            weight.grad = None
            if weight not in exempt and all(mode.masterless for mode in own_modes):
                weight.data = weight.data.to(dtype_of(own_modes[0].storage))
            elif weight not in frozen or not all(mode.half for mode in own_modes):
                is_master = any(mode.half_weights for mode in own_modes)
                weight.data = weight.data.float() if is_master else upcast(weight.data)
            _reset_grad_dtype(weight)

    def _cast_buffers(self, modes: Mapping[nn.Module, Mode]) -> None:
        for module, mode in modes.items():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_floating_point() and name.endswith(("_u", "_v")) and _has_spectral_norm(module):
                    # Spectral norm multiplies u and v by the weight outside the forward pass, so the dtypes must match.
                    buffer.data = buffer.data.to(dtype_of(mode.storage)) if mode.masterless else upcast(buffer.data)
                elif not mode.half or keeps_statistics(module):
                    buffer.data = upcast(buffer.data)

    def _flatten_rnns(self, sharded: bool) -> None:
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase) and sharded:
                vars(module)["flatten_parameters"] = _do_not_flatten
            elif isinstance(module, nn.RNNBase):
                vars(module).pop("flatten_parameters", None)
                module.flatten_parameters()

    def repair_running_statistics(self) -> None:
        """Restore the running statistics that an overflow in the forward pass has made infinite or NaN."""
        for layer in self._with_statistics:
            for buffer in layer.buffers(recurse=False):
                if buffer.is_floating_point():
                    finite = torch.where(buffer.isfinite(), buffer, self._statistics.get(buffer, buffer))
                    self._statistics[buffer] = finite
                    buffer.data.copy_(finite)

    def check_not_replaced(self) -> None:
        if not self.sharded and set(self.model.parameters()) != self._modes_of.keys():
            raise ValueError(
                "The model's parameters were replaced after it was wrapped: unwrap it first, and wrap it again"
            )

    def check_not_cast(self) -> None:
        """Raise if the user has cast master weights to half precision, which would silently change the mode."""
        if cast := [name for name, p in self._full_precision.items() if p.dtype in HALF_TYPES and p.requires_grad]:
            raise ValueError(
                f"{abridge(cast)} was cast to half precision after the model was wrapped. Remove the cast, and choose "
                "a half mode: bf16 keeps master weights, and bf16-lean has none."
            )

    def _upcast_all(self) -> dict[Tensor, Tensor]:
        """Upcast the parameters and buffers in place, and return the data that each held before."""
        before = {tensor: tensor.data for tensor in (*self.model.parameters(), *self.model.buffers())}
        for tensor in before:
            tensor.data = upcast(tensor.data)
        return before

    @contextmanager
    def in_fp32(self) -> Iterator[None]:
        before = self._upcast_all()
        try:
            yield
        finally:
            for tensor, data in before.items():
                tensor.data = data

    def unwrap(self) -> None:
        if not self.sharded:
            for tensor, before in self._upcast_all().items():
                if isinstance(tensor, nn.Parameter) and before.dtype in HALF_TYPES:
                    tensor.grad_dtype = None  # a fixed grad_dtype would not follow a later cast of the model
        self._flatten_rnns(sharded=False)
        self._mark_rounding(False)
        self.half_moments, self._full_precision = set(), {}
