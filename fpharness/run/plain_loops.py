"""Recording a *plain loop*: a script that calls ``loss.backward()`` and ``optimizer.step()`` itself.

While a run is open, we replace the function that starts autograd's engine, and so see each loss. The run's optimizer
hooks show us each step. In a mode with loss scaling, we also scale the loss, and skip a step that overflowed. If the
script would see scaled gradients, as in an activation's hook, the step raises an error that asks for ``wrapper.step``.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from fpharness.kernels.patches import assign
from fpharness.optim.rules import params_of
from fpharness.precision.grad_hooks import hooks_on
from fpharness.precision.gradients import graph_nodes
from fpharness.precision.plain_steps import WRAPPER_IS_STEPPING
from fpharness.precision.skips import StepResult
from fpharness.run.journal import Journal
from fpharness.run.tracker import Tracker, learning_rate
from fpharness.torch_compat import (
    AUTOGRAD_ENGINE,
    current_backward_id,
    has_backward_hooks,
    uncompiled,
    without_function_modes,
)

_WATCHED = "fpharness.watched"  # marks the autograd node of an activation whose gradient the script reads
_NO_BACKWARD = "its gradients did not come from a call of backward() on one loss, whose graph leads to the parameters"


class _PlainLoop:
    """Follows the backward passes and the steps of one wrapped model."""

    def __init__(self, tracker: Tracker, undo: ExitStack) -> None:
        self.tracker, self.wrapper = tracker, tracker.wrapper
        self.params, self._modules = set(self.wrapper.parameters()), list(self.wrapper.model.modules())
        self._losses: list[Tensor] = []  # the losses since the last step
        self._optimized: set[Tensor] = set()
        self._script_scale = 1.0  # the scale of the script's own GradScaler
        self._stepped: set[int] = set()  # the ids of the last update's optimizers
        self._in_step = False
        self._obstacle: str | None = _NO_BACKWARD  # why the last backward pass could not be scaled
        self._result: StepResult | None = None  # the result of the overflow check for the step in progress
        for hook in hooks_on(self.params):
            assign(undo, hook, "before_plain_step", self._check_for_overflow)

    def is_reached_by(self, loss: Tensor) -> bool:
        return any(getattr(node, "variable", None) in self.params for node in graph_nodes(loss))

    def _have_gradients(self, optimizer: Optimizer) -> bool:
        return any(param.grad is not None for param in self.params.intersection(params_of(optimizer)))

    def record_loss(self, loss: Tensor, script_scale: float | None, shared: bool) -> Tensor:
        """Record ``loss``, and return the tensor to backpropagate in its place."""
        if self._losses and not any(p.grad is not None and p.grad.any() for p in self._optimized or self.params):
            self._losses = []  # the script has cleared the gradients of the earlier losses
        self._script_scale = script_scale or 1.0
        if not self.tracker.passes_gradients_on:
            self._losses.append(loss.detach() / self._script_scale)
        if not self.wrapper.plan.scaled:
            return loss
        hooked = has_backward_hooks(self._modules) or any(_WATCHED in node.metadata for node in graph_nodes(loss))
        obstacles = {
            "a GradScaler of its own is enabled": script_scale is not None,
            "its loss reaches several wrapped models": shared,
            "a hook or retain_grad would see the scale in an activation's gradient": hooked,
            "the mode has no master weights": self.wrapper.plan.masterless,
            "its optimizer calls a closure": self._in_step,
        }
        self._obstacle = next((cause for cause, holds in obstacles.items() if holds), None)
        return loss if self._obstacle else self.wrapper.scale_plain_loss(loss)

    def _check_for_overflow(self, optimizer: Optimizer) -> None:
        if self.wrapper.stepped_by_caller or not (self.wrapper.plan.scaled and self._have_gradients(optimizer)):
            return
        if obstacle := "it steps inside the backward pass" if current_backward_id() >= 0 else self._obstacle:
            raise ValueError(
                f"This mode needs a loss scale, and the Run cannot apply one for this loop, because {obstacle}. "
                "Change that, or call wrapper.step(loss, optimizer) in place of backward() and optimizer.step()."
            )
        if self._losses and self._result is None:  # one optimizer may step another, as Lookahead does
            self.tracker.optimizers, self.tracker.divergence = [optimizer], None
            self._result = self.wrapper.prepare_plain_step(optimizer)

    def before_step(self, optimizer: Optimizer) -> None:
        if held := self.params.intersection(params_of(optimizer)):
            self._optimized |= held
            self.wrapper.weights.check_not_cast()
            self.tracker.prepare(optimizer)
            self._in_step = True

    def after_step(self, optimizer: Optimizer) -> None:
        """Log the update. Several optimizers that step with no backward pass between them count as one update."""
        tracker, result = self.tracker, self._result
        self._result, self._in_step = None, False
        if result is None:
            if not self._have_gradients(optimizer):
                return
            if not self._losses and self._stepped and id(optimizer) not in self._stepped:
                self._stepped.add(id(optimizer))
                return
            result = StepResult(1.0, 1.0, applied=True, loss=sum(map(float, self._losses)) if self._losses else None)
        self._stepped, self._losses = {id(optimizer)}, []
        grad_norm = tracker.norm.take() / self._script_scale
        tracker.optimizers, tracker.divergence = [optimizer], None
        tracker.log(replace(result, grad_norm=grad_norm), learning_rate([optimizer]))
        if result.applied and not math.isfinite(grad_norm) and (error := tracker.check_for_divergence()):
            raise error


def _marking(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap ``register_hook`` or ``retain_grad``, to mark each activation whose gradient the script asks to see."""

    @wraps(method)
    def marking(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        hook_package = getattr(next(iter((*args, *kwargs.values())), None), "__module__", None) or ""
        if tensor.grad_fn is not None and not hook_package.startswith(("fpharness.", "torch.")):
            tensor.grad_fn.metadata[_WATCHED] = True  # type: ignore[index]
        return method(tensor, *args, **kwargs)

    return marking


class PlainLoops:
    """Intercepts every backward pass until ``undo`` is closed, and reports its loss to each model in its graph."""

    def __init__(self, journal: Journal, undo: ExitStack) -> None:
        self._journal = journal
        self._loops: list[_PlainLoop] = []
        self._script_scaler: GradScaler | None = None
        original_scale = GradScaler.scale

        @wraps(original_scale)
        def scale(scaler: GradScaler, outputs: Any) -> Any:
            self._script_scaler = scaler if scaler.is_enabled() else None
            return original_scale(scaler, outputs)

        assign(undo, GradScaler, "scale", scale)
        if (engine := getattr(*AUTOGRAD_ENGINE, None)) is not None:
            assign(undo, *AUTOGRAD_ENGINE, partial(self._run_backward, engine))

    def add(self, tracker: Tracker, undo: ExitStack) -> None:
        """Follow a newly wrapped model, in place of any earlier wrapper of it."""
        if tracker.wrapper.whole_plan.scaled:
            for name in ("register_hook", "retain_grad"):
                assign(undo, Tensor, name, _marking(getattr(Tensor, name)))
        others = [loop for loop in self._loops if loop.wrapper.model is not tracker.wrapper.model]
        self._loops = [*others, _PlainLoop(tracker, undo)]

    def before_step(self, optimizer: Optimizer) -> None:
        if not WRAPPER_IS_STEPPING.get():
            for loop in self._loops:
                loop.before_step(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        if not WRAPPER_IS_STEPPING.get():
            for loop in self._loops:
                loop.after_step(optimizer)

    def _run_backward(self, engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._journal.paused or self._journal.closed or all(loop.wrapper.stepped_by_caller for loop in self._loops):
            return engine(*args, **kwargs)
        return self._run_plain_backward(engine, *args, **kwargs)

    @uncompiled
    def _run_plain_backward(self, engine: Callable[..., Any], roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        outermost = kwargs.get("accumulate_grad") and current_backward_id() < 0
        if outermost and len(roots) == 1 and isinstance(roots[0], Tensor) and roots[0].numel() == 1:
            (upstream,), retain_graph, create_graph, inputs = args
            with without_function_modes(), torch.enable_grad():
                roots = (self._route_loss(roots[0] * upstream, inputs),)
                args = (torch.ones_like(roots[0]),), retain_graph, create_graph, inputs
        return engine(roots, *args, **kwargs)

    def _route_loss(self, loss: Tensor, inputs: Sequence[Any]) -> Tensor:
        """Pass the loss to each model whose parameters are in its graph.

        After ``backward(inputs=...)``, consider only the models that own one of those inputs.
        """
        loops = [loop for loop in self._loops if not (inputs and loop.params.isdisjoint(inputs))]
        reached = [loop for loop in loops if loop.is_reached_by(loss)]
        reached = reached or [loop for loop in loops if loop.tracker.passes_gradients_on]
        scale = None if self._script_scaler is None else self._script_scaler.get_scale()
        for loop in reached:
            if not loop.wrapper.stepped_by_caller:
                loss = loop.record_loss(loss, scale, shared=len(reached) > 1)
        return loss
