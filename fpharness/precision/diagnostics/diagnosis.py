"""Finding where an overflow starts, and why, by running the same batch again in several ways.

If the batch also overflows in FP32, precision is not the cause. If a lower loss scale cures it, the scale was too high.
Otherwise a value is outside the half format's range, and we search for layers to keep in FP32.
"""

import json
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.errors import abridge
from fpharness.kernels.ops.cross_entropy import logit_gradient_overflows
from fpharness.numerics.formats import FLOAT16
from fpharness.numerics.modes import FP32
from fpharness.numerics.nested import floats_in
from fpharness.numerics.plans import Plan, layer_flags, pattern_for
from fpharness.numerics.tensors import device_of
from fpharness.precision.diagnostics.overflow import OverflowWatch
from fpharness.precision.forward import Passes
from fpharness.precision.notices import MODEL
from fpharness.precision.weights import Weights

LOSS = "(loss)"  # the name for code outside the model
_LOWEST_SCALE = 1e-4  # below this scale, gradients stop overflowing only because they underflow
# If the current loss scale needs more FP32 layers than this, it is better to lower the scale.
_MAX_FP32_LAYERS = 3


@dataclass(frozen=True)
class Diagnosis:
    cause: str  # scale_too_high, activation_range, diverges_in_fp32 or none
    module: str | None  # the first module to produce an infinity or a NaN
    direction: str | None  # forward or backward
    loss_scale: float
    explanation: str
    safe_scale: float | None = None  # the largest of loss_scale / 2, / 4, and so on that does not overflow
    layers: dict[str, str] = field(default_factory=dict)  # with these layer modes, the batch ran without overflow

    def __str__(self) -> str:
        return self.explanation


@dataclass
class _Trace:
    """The modules that produced non-finite values in one evaluation, in order."""

    forward: list[str] = field(default_factory=list)
    backward: list[str] = field(default_factory=list)
    overflowed: list[str] = field(default_factory=list)  # in the forward pass, even if a clamp then hid it
    logit_gradient: bool = False  # True if the logits' gradient overflowed inside the fused loss
    peaks: dict[str, float] = field(default_factory=dict)  # the largest magnitude in each module's output
    loss_finite: bool = True
    gradients_finite: bool = True

    @property
    def finite(self) -> bool:
        return self.loss_finite and self.gradients_finite

    @property
    def clean(self) -> bool:
        return self.finite and not self.overflowed

    @property
    def first_backward(self) -> str:
        # If a gradient overflows as it enters the model, blame the layer that receives it.
        return next((name for name in self.backward if name not in (LOSS, MODEL)), (self.backward or [MODEL])[0])


def _finite(value: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in floats_in(value))


class _Tracer:
    """Checks each module's outputs, and the gradients of each autograd node that the module created.

    We hook the nodes because backward hooks on modules forbid in-place operations, and do not see weight gradients.
    """

    def __init__(self) -> None:
        self.trace = _Trace()
        self._running = [LOSS]
        self._claimed: set[Any] = set()

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.claim((args, kwargs))
        if not _finite((args, kwargs)) and not self.trace.forward:
            self.trace.forward.append(self._running[-1] if name != MODEL else MODEL)
        self._running.append(name)

    def leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self.claim(output)
        self._running.pop()
        peaks = [float(tensor.detach().abs().max()) for tensor in floats_in(output) if tensor.numel()]
        self.trace.peaks[name] = max([self.trace.peaks.get(name, 0.0), *peaks])
        if not _finite(output):
            self.trace.forward.append(name)

    def claim(self, value: Any) -> None:
        """Attribute to the running module each autograd node behind ``value`` that no module has claimed yet."""
        waiting: list[Any] = [tensor.grad_fn for tensor in floats_in(value)]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in self._claimed and node.next_functions:
                self._claimed.add(node)
                node.register_hook(partial(_check_gradients, self.trace, self._running[-1]))
                node.register_prehook(partial(_check_logits, self.trace, node))
                waiting.extend(earlier for earlier, _ in node.next_functions)


def _check_logits(trace: _Trace, node: Any, received: Any) -> None:
    trace.logit_gradient |= not trace.backward and logit_gradient_overflows(node, received)


def _check_gradients(trace: _Trace, name: str, produced: Any, received: Any) -> None:
    if not _finite(produced):
        trace.backward.append(name)


def _trace(passes: Passes, closure: Callable[[], Tensor], scale: float) -> _Trace:
    model, tracer = passes.model, _Tracer()
    device = device_of(model)
    params = [param for param in model.parameters() if param.requires_grad]
    with ExitStack() as stack:
        # Restore the random generator and the buffers afterward, so that every evaluation draws the same dropout masks.
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        for buffer in model.buffers():
            stack.callback(buffer.data.copy_, buffer.clone())
        for name, module in model.named_modules():
            enter, leave = partial(tracer.enter, name or MODEL), partial(tracer.leave, name or MODEL)
            stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave))
        stack.enter_context(torch.enable_grad())
        with OverflowWatch(model) as watch:
            loss = closure()
        tracer.trace.overflowed = watch.modules
        tracer.claim(loss)
        with passes.backward():
            gradients = torch.autograd.grad(loss * scale, params, allow_unused=True)
        tracer.trace.loss_finite = _finite(loss)
        tracer.trace.gradients_finite = _finite(gradients)
    return tracer.trace


def _display_name(name: str) -> str:
    return f"module {name}" if name.isdigit() else name  # a Sequential numbers its modules


class _Trials:
    """Evaluates one batch under plans other than the model's own."""

    def __init__(self, weights: Weights, passes: Passes, closure: Callable[[], Tensor]) -> None:
        self._weights, self._passes, self._closure = weights, passes, closure
        self.in_fp32 = self.under(Plan(FP32), 1.0)

    def under(self, plan: Plan, scale: float) -> _Trace:
        with self._weights.in_fp32(), self._passes.following(plan) as passes:
            return _trace(passes, self._closure, scale)

    def out_of_range(self, trace: _Trace) -> list[str]:
        spread = [name for name in trace.forward if name not in self.in_fp32.forward]  # ignore masks of -inf
        return trace.overflowed or ([] if trace.finite else spread)

    def find_fp32_layers(self, module: str, scale: float, most: float = math.inf) -> dict[str, str]:
        """Return layers to keep in FP32 so that nothing overflows at ``scale``, or ``{}`` if over ``most`` are needed.

        Start with ``module``, and add whichever overflows next. One layer is seldom enough, because the next matmul
        casts the same large values.
        """
        plan, kept = self._passes.plan, list[str]()
        while module not in (LOSS, MODEL) and not plan.tf32:
            trial = plan.with_layers((pattern_for(name), FP32) for name in kept)
            if trial.mode_of(module) == FP32:  # then it is the parent module that casts the input or the output
                module = module.rpartition(".")[0] or MODEL
                continue
            kept = [*(name for name in kept if not name.startswith(f"{module}.")), module]
            if len(kept) > most:
                break
            trace = self.under(trial.with_layers([(pattern_for(module), FP32)]), scale)
            if trace.clean:
                return {pattern_for(name): FP32.name for name in kept}
            module = (self.out_of_range(trace) or [trace.first_backward])[0]
        return {}


def _how_to_keep(layers: dict[str, str]) -> str:
    names = abridge([*map(_display_name, layers)])
    return f"{names} in FP32, with layers={json.dumps(layers)} in Python, or {layer_flags(layers)}"


def diagnose(weights: Weights, passes: Passes, closure: Callable[[], Tensor], scale: float) -> Diagnosis:
    if weights.sharded:
        raise ValueError("diagnose needs the whole model in one process: load full_state_dict() into a plain copy")
    plan, actual = passes.plan, _trace(passes, closure, scale)
    if actual.clean:
        text = f"Nothing overflows in {plan.mode.name} at loss scale {scale:,.10g}."
        return Diagnosis("none", None, None, scale, text)

    trials = _Trials(weights, passes, closure)
    if not (in_fp32 := trials.in_fp32).finite:
        in_forward = not in_fp32.loss_finite or bool(in_fp32.forward)
        module = (in_fp32.forward or [LOSS])[0] if in_forward else in_fp32.first_backward
        direction = "forward" if in_forward else "backward"
        text = (
            f"The run diverges in FP32 as well: {_display_name(module)} is the first to go non-finite, in the "
            f"{direction} pass. Precision is not the cause. Lower the learning rate, clip harder, or look at the batch."
        )
        return Diagnosis("diverges_in_fp32", module, direction, scale, text)

    lower = scale / 2
    while actual.loss_finite and not actual.overflowed and lower >= _LOWEST_SCALE:
        if _trace(passes, closure, lower).clean:
            what = "logit gradient" if actual.logit_gradient else "gradient"
            text = (
                f"The loss scale was too high: at {scale:,.10g} the {what} first overflows in "
                f"{_display_name(actual.first_backward)}, and at {lower:,.10g} this batch is clean. "
                "A dynamic scale recovers from this by itself."
            )
            if layers := trials.find_fp32_layers(actual.first_backward, scale, _MAX_FP32_LAYERS):
                text += f" To keep the scale, keep {_how_to_keep(layers)}"
            return Diagnosis("scale_too_high", actual.first_backward, "backward", scale, text, lower, layers)
        lower /= 2

    if (out_of_range := trials.out_of_range(actual)) or not actual.loss_finite:
        # If the model hides its overflows, they do not spread, so the first one is not the cause of the others. In that
        # case, blame the first overflowing layer that has weights, if there is one.
        with_weights = {name.rpartition(".")[0] for name, _ in passes.model.named_parameters(remove_duplicate=False)}
        layers_first = [name for name in out_of_range if actual.finite and name in with_weights]
        module, direction = (layers_first or out_of_range or [LOSS])[0], "forward"
        peak = in_fp32.peaks.get(module, 0.0)
        size = f" (in FP32 its output reaches {peak:.3g})" if peak > FLOAT16.largest else ""
    else:
        module, direction, size = actual.first_backward, "backward", " at every scale"
    mode = plan.mode if module in (LOSS, MODEL) else plan.mode_of(module)
    text = (
        f"A value leaves the range of {mode.compute.name}: {_display_name(module)} "
        f"{'goes' if actual.finite else 'is the first to go'} non-finite, in the {direction} pass{size}. "
        + ("The model hides it, so no batch is skipped. " if actual.finite else "")
        + "No loss scale helps. "
        + ("Use bf16 or amp-bf16, which have FP32's range." if mode.scaled else "Use fp32.")
    )
    if layers := trials.find_fp32_layers(module, min(scale, 1.0)) or trials.find_fp32_layers(module, _LOWEST_SCALE):
        text += f" Or keep {_how_to_keep(layers)}"
    return Diagnosis("activation_range", module, direction, scale, text, layers=layers)
