"""Measuring where gradients lie in FP16's range. Underflow causes no skip, so only a measurement reveals it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.kernels.context import RoundingStatistics, context_with
from fpharness.numerics.formats import FLOAT16
from fpharness.numerics.histogram import Histogram, LayerGradients
from fpharness.numerics.nested import floats_in
from fpharness.numerics.tensors import stored
from fpharness.precision.diagnostics.underflow import UnderflowWatch
from fpharness.precision.grad_hooks import hooks_on

_BIAS = 127  # the bias of FP32's exponent field
_SMALLEST_NORMAL_EXPONENT = -14  # in FP16


def _parts(values: Tensor) -> tuple[Tensor, ...]:
    """Split a tensor, because counting makes FP32 copies, and those of a whole embedding would set peak memory."""
    return values.flatten().split(2**20 if values.is_cpu else 2**24)


class _ExponentCounter:
    def __init__(self) -> None:
        self._counts: list[Tensor] = []
        self._peaks: list[Tensor] = []

    def add(self, gradient: Tensor | None) -> None:
        if gradient is None or not stored(gradient).numel():
            return
        for part in _parts(stored(gradient.detach())):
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
        self._underflow = UnderflowWatch()
        self._running: list[AbstractContextManager[None]] = []

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Hold this open during both the forward and the backward pass."""
        with self.watching_weights(model), self.watching_outputs(model):
            yield

    @contextmanager
    def watching_weights(self, model: nn.Module) -> Iterator[None]:
        """Hold this open during the backward pass. A copy of the model that is made meanwhile gets no hooks."""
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
        """Hold this open during the forward pass. It may be entered just inside the model's own ``forward``."""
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
