"""Following a script that calls ``loss.backward()`` and ``optimizer.step()`` itself.

We log its losses and its steps. In a mode with a loss scale, we also scale the loss and skip a step that overflowed.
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
from fpharness.precision.gradients import nodes_behind
from fpharness.precision.leaves import Leaf
from fpharness.precision.skips import StepResult
from fpharness.torch_compat import AUTOGRAD_ENGINE, current_backward_id, without_function_modes
from fpharness.tracking.journal import Journal
from fpharness.tracking.tracker import Tracker, learning_rate


def _held_by(optimizer: Optimizer) -> set[Tensor]:
    return {param for group in optimizer.param_groups for param in group["params"]}


class _PlainLoop:
    """That of one model."""

    def __init__(self, tracker: Tracker, undo: ExitStack) -> None:
        self._tracker, self.wrapper = tracker, tracker.wrapper
        self._params = set(self.wrapper.parameters())
        self._losses: list[Tensor] = []
        self._stepped: set[int] = set()  # the optimizers of the last update
        self._in_step = False
        self._vetted: StepResult | None = None
        for leaf in filter(None, map(Leaf.on, self._params)):
            assign(undo, leaf, "vet", self._vet)

    def is_reached_by(self, loss: Tensor) -> bool:
        return any(getattr(node, "variable", None) in self._params for node in nodes_behind(loss))

    def note_loss(self, loss: Tensor) -> None:
        """The earlier losses count only while their gradients are there."""
        if self._losses and not any(param.grad is not None and param.grad.any() for param in self._params):
            self._losses = []
        self._losses.append(loss)

    @property
    def can_be_scaled(self) -> bool:
        """A step that has begun can no longer be skipped, and only the wrapper can step weights without masters."""
        plan = self.wrapper.plan
        return plan.scaled and not (plan.masterless or self._in_step or self.wrapper.stepped_by_caller)

    def _vet(self, optimizer: Optimizer) -> None:
        if not self.wrapper.stepped_by_caller:
            with self._tracker.attempting([optimizer]):
                self._vetted = self.wrapper.vet(optimizer)

    def before_step(self, optimizer: Optimizer) -> None:
        if not self._params.isdisjoint(_held_by(optimizer)):
            self.wrapper.check_not_cast()
            self._tracker.prepare(optimizer)
            self._in_step = True

    def after_step(self, optimizer: Optimizer) -> None:
        """Several optimizers that take turns make one update."""
        tracker, result, self._vetted, self._in_step = self._tracker, self._vetted, None, False
        if result is None:
            if all(param.grad is None for param in self._params & _held_by(optimizer)):
                return
            if self._stepped and id(optimizer) not in self._stepped:
                self._stepped.add(id(optimizer))
                return
            loss = sum(map(float, self._losses)) if self._losses else None
            result = StepResult(1.0, 1.0, applied=True, loss=loss)
        self._stepped, self._losses, size = {id(optimizer)}, [], tracker.norm.take()
        tracker.optimizers, tracker.divergence = [optimizer], None
        tracker.log(replace(result, grad_norm=size), learning_rate(optimizer))
        if result.applied and not math.isfinite(size) and (error := tracker.check_for_divergence()):
            raise error


class PlainLoops:
    """Stands in front of autograd's engine, until ``undo`` is closed."""

    def __init__(self, journal: Journal, undo: ExitStack) -> None:
        self._journal = journal
        self._loops: list[_PlainLoop] = []
        self._scripts_scaler: GradScaler | None = None
        torchs_scale = GradScaler.scale

        @wraps(torchs_scale)
        def scale(scaler: GradScaler, outputs: Any) -> Any:
            self._scripts_scaler = scaler if scaler.is_enabled() else None
            return torchs_scale(scaler, outputs)

        assign(undo, GradScaler, "scale", scale)
        if (engine := getattr(*AUTOGRAD_ENGINE, None)) is not None:
            assign(undo, *AUTOGRAD_ENGINE, partial(self._run_backward, engine))

    def add(self, tracker: Tracker, undo: ExitStack) -> None:
        """It takes the place of an earlier wrapper of the same model."""
        others = [loop for loop in self._loops if loop.wrapper.model is not tracker.wrapper.model]
        self._loops = [*others, _PlainLoop(tracker, undo)]

    def before_step(self, optimizer: Optimizer) -> None:
        for loop in () if self._journal.in_attempt else self._loops:
            loop.before_step(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        for loop in () if self._journal.in_attempt else self._loops:
            loop.after_step(optimizer)

    @torch.compiler.disable
    def _run_backward(self, engine: Callable[..., Any], roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        training = not (self._journal.paused or self._journal.closed)
        plain = training and not all(loop.wrapper.stepped_by_caller for loop in self._loops)
        outermost = kwargs.get("accumulate_grad") and current_backward_id() < 0
        if plain and outermost and len(roots) == 1 and isinstance(roots[0], Tensor) and roots[0].numel() == 1:
            with without_function_modes(), torch.enable_grad():
                roots = (self._taken_in(roots[0]),)
        return engine(roots, *args, **kwargs)

    def _taken_in(self, loss: Tensor) -> Tensor:
        """A loss that reaches several models is not scaled, since we cannot know whose update it is for."""
        reached, scaler = [loop for loop in self._loops if loop.is_reached_by(loss)], self._scripts_scaler
        for loop in reached:
            if not loop.wrapper.stepped_by_caller:
                loop.note_loss(loss.detach() if scaler is None else loss.detach() / scaler.get_scale())
        if len(reached) == 1 and reached[0].can_be_scaled and scaler is None:
            return reached[0].wrapper.scale_unasked(loss)
        return loss
