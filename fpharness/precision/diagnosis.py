"""Finding where an overflow starts, and why, by repeating it in half precision and in FP32."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.numerics.modes import MODES
from fpharness.numerics.nested import floats_in
from fpharness.precision.forward import PrecisionForward, device_of, kernels_for
from fpharness.precision.weights import Weights

LOSS = "(loss)"  # computed outside the model
MODEL = "(model)"  # computed in the model's own forward, outside every sub-module
_LOWEST_SCALE = 1e-4  # lower still, a gradient that is clean has only underflowed


@dataclass(frozen=True)
class Diagnosis:
    cause: str  # scale_too_high, activation_range, diverges_in_fp32 or none
    module: str | None  # the first to go non-finite
    direction: str | None  # forward or backward
    loss_scale: float
    explanation: str
    safe_scale: float | None = None  # the largest halving of the scale that does not overflow

    def __str__(self) -> str:
        return self.explanation


@dataclass
class _Trace:
    """The modules that gave non-finite values in one evaluation, in the order in which they did."""

    forward: list[str] = field(default_factory=list)
    backward: list[str] = field(default_factory=list)
    peaks: dict[str, float] = field(default_factory=dict)
    loss_finite: bool = True
    gradients_finite: bool = True

    @property
    def finite(self) -> bool:
        return self.loss_finite and self.gradients_finite

    @property
    def first_backward(self) -> str:
        # A gradient that overflows as it enters the model is put down to the layer that receives it.
        return next((name for name in self.backward if name not in (LOSS, MODEL)), (self.backward or [MODEL])[0])


def _finite(value: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in floats_in(value))


class _Tracer:
    """Watches module outputs, and gives each autograd node to the module that made it.

    Hooks on nodes, unlike backward hooks on modules, allow in-place operations and see weight gradients too.
    """

    def __init__(self) -> None:
        self.trace = _Trace()
        self._open = [LOSS]
        self._claimed: set[Any] = set()

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.claim((args, kwargs))
        if not _finite((args, kwargs)) and not self.trace.forward:
            self.trace.forward.append(self._open[-1] if name != MODEL else MODEL)
        self._open.append(name)

    def leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self.claim(output)
        self._open.pop()
        peaks = [float(tensor.detach().abs().max()) for tensor in floats_in(output) if tensor.numel()]
        self.trace.peaks[name] = max([self.trace.peaks.get(name, 0.0), *peaks])
        if not _finite(output):
            self.trace.forward.append(name)

    def claim(self, value: Any) -> None:
        waiting: list[Any] = [tensor.grad_fn for tensor in floats_in(value)]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in self._claimed and node.next_functions:
                self._claimed.add(node)
                node.register_hook(partial(_check_gradients, self.trace, self._open[-1]))
                waiting.extend(earlier for earlier, _ in node.next_functions)


def _check_gradients(trace: _Trace, name: str, made: Any, received: Any) -> None:
    if not _finite(made):
        trace.backward.append(name)


def _trace(forward: PrecisionForward, closure: Callable[[], Tensor], scale: float) -> _Trace:
    model, tracer = forward.model, _Tracer()
    device = device_of(model)
    params = [param for param in model.parameters() if param.requires_grad]
    with ExitStack() as stack:
        # Every evaluation draws the same dropout masks, and leaves the generator and the statistics as they were.
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        for buffer in model.buffers():
            stack.callback(buffer.data.copy_, buffer.clone())
        for name, module in model.named_modules():
            stack.enter_context(
                module.register_forward_pre_hook(partial(tracer.enter, name or MODEL), with_kwargs=True)
            )
            stack.enter_context(module.register_forward_hook(partial(tracer.leave, name or MODEL)))
        stack.callback(model.zero_grad)
        stack.enter_context(torch.enable_grad())
        loss = closure()
        tracer.claim(loss)
        with kernels_for(forward.mode, device):
            torch.autograd.backward(loss * scale, inputs=params)
        tracer.trace.loss_finite = _finite(loss)
        tracer.trace.gradients_finite = _finite([param.grad for param in params])
    return tracer.trace


def _in_words(name: str) -> str:
    return f"module {name}" if name.isdigit() else name  # a Sequential numbers its modules


def diagnose(weights: Weights, forward: PrecisionForward, closure: Callable[[], Tensor], scale: float) -> Diagnosis:
    if weights.sharded:
        raise ValueError("diagnose needs the whole model in one process: load full_state_dict() into a plain copy")
    mode = forward.mode
    own = _trace(forward, closure, scale)
    if own.finite:
        return Diagnosis("none", None, None, scale, f"Nothing overflows in {mode.name} at loss scale {scale:,.10g}.")

    try:
        forward.mode = MODES["fp32"]
        with weights.in_fp32():
            full = _trace(forward, closure, 1.0)
    finally:
        forward.mode = mode
    if not full.finite:
        in_forward = not full.loss_finite or bool(full.forward)
        module, direction = (
            ((full.forward or [LOSS])[0], "forward") if in_forward else (full.first_backward, "backward")
        )
        text = (
            f"The run diverges in FP32 as well: {_in_words(module)} is the first to go non-finite, in the {direction} "
            "pass. Precision is not the cause. Lower the learning rate, clip harder, or look at the batch."
        )
        return Diagnosis("diverges_in_fp32", module, direction, scale, text)

    # A mask of -inf is non-finite in FP32 too, and is not at fault.
    out_of_range = [name for name in own.forward if name not in full.forward]
    lower = scale / 2
    while own.loss_finite and lower >= _LOWEST_SCALE:
        if _trace(forward, closure, lower).finite:
            text = (
                f"The loss scale was too high: at {scale:,.10g} the gradient first overflows in "
                f"{_in_words(own.first_backward)}, and at {lower:,.10g} this batch is clean. "
                "A dynamic scale recovers from this by itself."
            )
            return Diagnosis("scale_too_high", own.first_backward, "backward", scale, text, lower)
        lower /= 2

    if out_of_range or not own.loss_finite:
        module, direction = (out_of_range or [LOSS])[0], "forward"
        peak = full.peaks.get(module, 0.0)
        size = f" (in FP32 its output reaches {peak:.3g})" if peak > torch.finfo(torch.float16).max else ""
    else:
        module, direction, size = own.first_backward, "backward", " at every scale"
    remedy = "Use bf16 or amp-bf16, which have FP32's range." if mode.scaled else "Use fp32."
    text = (
        f"A value leaves the range of {mode.compute}: {_in_words(module)} is the first to go non-finite, in the "
        f"{direction} pass{size}. No loss scale helps. {remedy}"
    )
    return Diagnosis("activation_range", module, direction, scale, text)
