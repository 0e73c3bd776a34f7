"""Making a model's forward pass run in a mode's precision."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from fpharness.errors import InputError
from fpharness.kernels.routing import HalfKernels
from fpharness.numerics.modes import Mode
from fpharness.numerics.nested import map_floats
from fpharness.numerics.tensors import is_sharded, widen


def device_of(model: nn.Module) -> torch.device:
    return next((param.device for param in model.parameters()), torch.device("cpu"))


def check_device(mode: Mode, device: torch.device) -> None:
    ampere = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if mode.tf32 and not ampere:
        raise InputError(f"tf32 needs a CUDA GPU of the Ampere generation or later, not {device}. Use fp32 here.")
    if mode.compute == "bfloat16" and device.type == "cuda" and not ampere:
        raise InputError(f"{mode.name} needs a GPU of the Ampere generation or later. Use fp16 or amp on this one.")


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    """torch has an older and a newer set of switches, and reading the older raises unless the two agree."""
    backends: Any = torch.backends
    newer = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    with ExitStack() as stack:
        for backend in newer:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        for backend in (backends.cuda.matmul, backends.cudnn):
            with suppress(RuntimeError):  # the user's own settings already disagree
                if backend.allow_tf32 != allowed:
                    stack.callback(setattr, backend, "allow_tf32", not allowed)
                    backend.allow_tf32 = allowed
        for backend in newer:
            backend.fp32_precision = "tf32" if allowed else "ieee"
        yield


@contextmanager
def kernels_for(mode: Mode, device: torch.device) -> Iterator[None]:
    """The kernels of a mode. The backward pass needs them too, if it recomputes part of the forward pass."""
    with ExitStack() as stack:
        if device.type == "cuda":  # cuDNN uses TF32 unless it is told not to
            stack.enter_context(_tf32(mode.tf32))
        if mode.compute != "float32":
            stack.enter_context(HalfKernels())
        yield


@contextmanager
def computing_in(mode: Mode, device: torch.device) -> Iterator[None]:
    dtype = getattr(torch, mode.autocast) if mode.autocast else None
    # Cached casts would outlive an update made inside the block.
    with kernels_for(mode, device), torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False):
        yield


class PrecisionForward:
    """Stands in for one model's ``forward``. It is an object, not a closure, so a copied model gets its own."""

    def __init__(self, model: nn.Module, mode: Mode, fp32_outputs: bool) -> None:
        if isinstance(earlier := vars(model).get("forward"), PrecisionForward):
            earlier.remove()
        self.model, self.mode, self.fp32_outputs = model, mode, fp32_outputs
        self.replaced = vars(model).get("forward")
        self.input_type = next((p.dtype for p in model.parameters() if p.dtype == torch.float64), torch.float32)
        self.sharded = any(map(is_sharded, model.parameters()))
        vars(model)["forward"] = self

    def remove(self) -> None:
        if vars(self.model).get("forward") is self:
            del vars(self.model)["forward"]
            if self.replaced is not None:
                vars(self.model)["forward"] = self.replaced

    @property
    def _original(self) -> Any:
        return self.replaced or type(self.model).forward.__get__(self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        dtype = self.input_type if self.mode.weights == "float32" else getattr(torch, self.mode.weights)
        if self.sharded:
            self._check_gathered_type(dtype)
        elif dtype.itemsize == 2 and all(param.dtype != dtype for param in self.model.parameters()):
            return self._original(*args, **kwargs)  # cast back since, as in copy.deepcopy(model).float()
        args, kwargs = map_floats(lambda tensor: tensor.to(dtype), (args, kwargs))
        with computing_in(self.mode, device_of(self.model)):
            outputs = self._original(*args, **kwargs)
        return map_floats(widen, outputs) if self.fp32_outputs else outputs

    def _check_gathered_type(self, dtype: torch.dtype) -> None:
        gathered = {param.dtype for param in self.model.parameters() if not is_sharded(param)}
        if gathered and dtype not in gathered:
            raise ValueError(
                f"In {self.mode.name}, a sharded model keeps its FP32 shards as the masters and must gather them in "
                f"{dtype}: pass fully_shard mp_policy=MixedPrecisionPolicy({dtype}, reduce_dtype=torch.float32)"
            )
