"""Measuring where gradients lie in FP16's range. Underflow causes no skip, so only a measurement reveals it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.kernels.context import RoundingStatistics, context_with
from fpharness.kernels.dispatch.passive import PassiveMode
from fpharness.numerics.formats import FLOAT16
from fpharness.numerics.histogram import Histogram, LayerGradients
from fpharness.numerics.nested import floats_in
from fpharness.numerics.tensors import stored, upcast
from fpharness.precision.grad_hooks import hooks_on
from fpharness.torch_compat import uncompiled, without_function_modes

_BIAS = 127  # the bias of FP32's exponent field
_SMALLEST_NORMAL_EXPONENT = -14  # in FP16
_SHRINKING = {
    *("_to_copy", "mul", "div", "mm", "bmm", "exp", "sigmoid"),
    *("sigmoid_backward", "tanh_backward", "gelu_backward", "silu_backward", "_softmax_backward_data"),
}


def _in_fp32(value: Any) -> Any:
    return upcast(value) if isinstance(value, Tensor) else torch.float32 if value is torch.float16 else value


class _UnderflowWatch(PassiveMode):
    """Detects when a whole FP16 tensor underflows to zero. In a histogram, that looks like a true zero gradient.

    It repeats in FP32 each operator whose FP16 result is all zero, and sets ``seen`` if the FP32 result has a nonzero
    value.
    """

    seen = False

    @uncompiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, kwargs = func(*args, **(kwargs or {})), kwargs or {}
        if not self.seen and type(result) is Tensor and func.__name__.partition(".")[0] in _SHRINKING:
            with without_function_modes():
                dense = result.layout == torch.strided and not (result.is_nested or result.is_meta or "out" in kwargs)
                if result.dtype == torch.float16 and dense and not result.any():
                    self.seen = bool(func(*map(_in_fp32, args), **{k: _in_fp32(v) for k, v in kwargs.items()}).any())
        return result


class _ExponentCounter:
    def __init__(self) -> None:
        self._counts: list[Tensor] = []
        self._peaks: list[Tensor] = []

    def add(self, gradient: Tensor | None) -> None:
        if gradient is None or not stored(gradient).numel():
            return
        # Count in chunks, because an FP32 copy of a whole embedding's gradient would raise the peak memory.
        for part in stored(gradient.detach()).flatten().split(2**20 if gradient.is_cpu else 2**24):
            values = part.float().abs()
            self._counts.append(torch.bincount(values.view(torch.int32) >> 23 & 0xFF, minlength=256))
            self._peaks.append(values.max())

    def histogram(self) -> Histogram | None:
        if not self._counts:
            return None
        zeros, *counts, overflowed = torch.stack(self._counts).sum(0).tolist()
        exponents = {field - _BIAS: count for field, count in enumerate(counts, 1) if count}
        total, peak = zeros + sum(counts) + overflowed, float(torch.stack(self._peaks).max())
        lowest = min(exponents, default=0)
        return Histogram(
            values=total,
            zero=zeros / total,
            subnormal=sum(count for e, count in exponents.items() if e < _SMALLEST_NORMAL_EXPONENT) / total,
            headroom=math.log2(FLOAT16.largest / peak) if 0 < peak < math.inf else None,
            lowest_exponent=lowest,
            counts=[exponents.get(e, 0) for e in range(lowest, max(exponents, default=-1) + 1)],
        )


def _layers_of(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, module) for name, module in model.named_modules() if list(module.parameters(recurse=False)))


class Probe:
    """Records, for each layer with weights, histograms of its weight and output gradients, and its compute dtype."""

    def __init__(self) -> None:
        self._weights: dict[str, _ExponentCounter] = defaultdict(_ExponentCounter)
        self._activations: dict[str, _ExponentCounter] = defaultdict(_ExponentCounter)
        self._types: dict[str, str] = {}
        self._rounding: dict[str, RoundingStatistics] = defaultdict(RoundingStatistics)
        self._underflow = _UnderflowWatch()
        self._running: list[AbstractContextManager[None]] = []

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Record weight and output gradients. Keep this context open during both the forward and the backward pass."""
        with self.watching_weights(model), self.watching_outputs(model):
            yield

    @contextmanager
    def watching_weights(self, model: nn.Module) -> Iterator[None]:
        """Record the weights' gradients. Keep this context open during the backward pass."""
        with ExitStack() as stack:
            if any(hook.needs_scale for hook in hooks_on(model.parameters())):
                stack.enter_context(self._underflow.installed())
            for name, module in _layers_of(model):
                counter = self._weights[name]
                for hook in hooks_on(module.parameters(recurse=False)):
                    hook.probes.append(counter.add)
                    stack.callback(hook.probes.remove, counter.add)
            yield

    @contextmanager
    def watching_outputs(self, model: nn.Module) -> Iterator[None]:
        """Record the outputs' dtypes and gradients. Open this around the forward pass, or just inside ``forward``."""
        with ExitStack() as stack:
            stack.enter_context(context_with(statistics=self._rounding[""]))
            for name, module in _layers_of(model):
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                stack.enter_context(module.register_forward_hook(partial(self._leave, name), always_call=True))
            yield

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._running.append(context_with(statistics=self._rounding[name]))
        self._running[-1].__enter__()

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._running.pop().__exit__(None, None, None)
        if not (tensors := floats_in(output)):
            return
        # A fused loss comes out in FP32, and only its autograd node knows the mode of its matmuls.
        mode = getattr(tensors[0].grad_fn, "mode", None)
        self._types[name] = mode.compute.name if mode else str(tensors[0].dtype).removeprefix("torch.")
        statistics = self._rounding[name]
        if statistics.mode is not None:
            self._types[name] = (
                f"{statistics.mode.name} and bfloat16" if statistics.ran_in_high_precision else statistics.mode.name
            )
        elif statistics.ran_in_high_precision:
            self._types[name] = "bfloat16"
        if tensors[0].requires_grad and tensors[0].dim():
            tensors[0].register_hook(self._activations[name].add)

    @property
    def flushed(self) -> bool:
        """True if a whole FP16 tensor has underflowed to zero."""
        return self._underflow.seen

    def layers(self) -> dict[str, LayerGradients]:
        """Return each layer's measurements. Quantized matmuls outside all layers are listed under the empty name."""
        outside = {"": _ExponentCounter()} if self._rounding[""].mode else {}
        return {
            name: LayerGradients(
                self._types.get(name),
                weights.histogram(),
                self._activations[name].histogram(),
                self._rounding[name].by_role(),
            )
            for name, weights in (outside | self._weights).items()
        }
