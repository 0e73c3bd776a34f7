"""The one update procedure: scale, backpropagate, gather, agree across ranks, unscale, clip, then apply or skip."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fpharness.errors import abridge
from fpharness.kernels.process_settings import keep_freed_memory
from fpharness.kernels.units import check_device
from fpharness.numerics.modes import FP32
from fpharness.numerics.plans import Plan
from fpharness.numerics.tensors import device_of, widen
from fpharness.optim.balancer import GradBalancer
from fpharness.optim.rules import Rule, rule_for
from fpharness.precision.attempt import Attempt
from fpharness.precision.diagnosis import Diagnosis, diagnose
from fpharness.precision.forward import Passes, modes_by_module
from fpharness.precision.gradients import Accumulator, Evaluation
from fpharness.precision.skips import SkipRecord, StepResult
from fpharness.precision.weights import Weights

log = logging.getLogger("fpharness")

Losses = Tensor | Mapping[str, Tensor]
Closure = Callable[[], Losses]


def total_of(loss: Losses) -> Tensor:
    """The loss, or the sum of the named losses, in at least FP32."""
    parts = list(loss.values()) if isinstance(loss, Mapping) else [loss]
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        raise TypeError(f"The loss must be a tensor or a mapping of named tensors, not {loss!r}")
    return sum(map(widen, parts[1:]), widen(parts[0]))


class Wrapper:
    """Owns a model's precision. The modes differ only in where the weights live and how the forward pass runs."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        grad_clip: float | None,
        skips: SkipRecord,
        *,
        norm_type: float = 2.0,
        balancer: GradBalancer | None = None,
        fp32_outputs: bool = True,
        process_group: Any = None,
        tied: Collection[str] = (),
    ) -> None:
        self.grad_clip = grad_clip
        if not norm_type >= 1:
            raise ValueError(f"norm_type must be at least 1, not {norm_type}")
        if any(isinstance(module, nn.DataParallel) for module in model.modules()):
            raise ValueError("nn.DataParallel is not supported: use one process for each GPU, and process_group=")
        self._ddp = next((module for module in model.modules() if isinstance(module, DistributedDataParallel)), None)
        if self._ddp is not None:
            if len(list(self._ddp.parameters())) != len(list(model.parameters())):
                raise ValueError("DistributedDataParallel must hold the whole model")
            # Its buckets have the type that the weights had. We reduce in its place: once per update, in FP32.
            self._ddp.require_backward_grad_sync = False
            process_group, model = process_group or self._ddp.process_group, self._ddp.module
        names = dict(model.named_parameters())
        if not names:
            raise ValueError("The model has no parameters")
        if unknown := [name for name in tied if name not in names]:
            raise ValueError(f"tied names {abridge(unknown)}, which the model does not have")
        check_device(plan, device_of(model))
        modes = modes_by_module(model, plan)
        self.model = model
        self._skips, self._balancer = skips, balancer
        self._weights = weights = Weights(model, modes)
        self._passes = Passes(model, plan, modes, fp32_outputs)
        self._accumulator = Accumulator(weights.working, weights.masters, process_group, tied, float(norm_type))
        self._closures: list[Closure | None] = []  # one for each micro-batch; None where we were given a value

    def step(
        self, loss: Losses | Closure, optimizer: Optimizer, scheduler: Any = None, update: bool = True
    ) -> StepResult:
        """Backpropagate ``loss``, then apply the update or skip it. With ``update=False``, only accumulate."""
        rule = self._rule_for(optimizer, scheduler)
        if rule.evaluates_again and not callable(loss):
            raise TypeError(f"{rule.name} evaluates the loss again: pass a function that computes it")
        try:
            self._backward(loss)
        except BaseException:
            self.zero_grad()  # part of a backward pass cannot be taken out of the sum again
            raise
        if callable(loss):
            self._closures[-1] = loss
        return self._update(rule, scheduler) if update else StepResult(self.loss_scale, self.loss_scale)

    def scale(self, loss: Losses) -> Tensor:
        """The loss times the scale, in FP32, for a caller who runs the backward pass and then calls ``update``."""
        if self._balancer is not None and isinstance(loss, Mapping):
            raise TypeError("A balancer needs each loss's gradient on its own: pass named losses to step, not to scale")
        total = total_of(loss)
        self._accumulator.set_aside()
        self._accumulator.note_loss(total)
        self._closures.append(None)
        return total * self.loss_scale

    def update(self, optimizer: Optimizer, scheduler: Any = None) -> StepResult:
        """Apply the gradients gathered since the last update, or skip them if anything overflowed on any rank."""
        return self._update(self._rule_for(optimizer, scheduler), scheduler)

    def _update(self, rule: Rule, scheduler: Any) -> StepResult:
        again, first, weights = partial(self._evaluate_again, self._closures), self._settle(), self._weights
        self._closures = []
        if device_of(self.model).type == "cpu":
            keep_freed_memory()
        if not first.gradients and self._accumulator.ranks.size == 1:
            log.warning("This update has no gradients. One call of update uses up all that were gathered.")
        if self._ddp is not None:
            self._ddp.require_forward_param_sync = True  # it goes on sharing buffers
        attempt = Attempt(first, again, self._accumulator, self.loss_scale, self.grad_clip, weights.half_moments)
        try:
            attempt.apply(rule)
        finally:
            self.zero_grad()
            weights.refresh()
        if attempt.evaluation.finite and scheduler is not None:
            scheduler.step()
        weights.guard_statistics()
        result = self._skips.conclude(first, attempt.evaluation)
        if result.skipped:
            self._skips.stop_if_hopeless(result, self._accumulator.ranks.union(weights.non_finite()))
        return result

    def _rule_for(self, optimizer: Optimizer, scheduler: Any) -> Rule:
        """How to step this optimizer, if its needs can be met."""
        if isinstance(scheduler, ReduceLROnPlateau):
            raise ValueError("ReduceLROnPlateau needs a metric: step it yourself after validation, and pass None here")
        rule, plan = rule_for(optimizer), self._passes.plan
        if rule.searches and plan.scaled:
            raise ValueError(f"{rule.name} cannot skip a step of its search, so it does not work with loss scaling")
        if plan.masterless and not rule.updates_half_weights:
            raise ValueError(
                f"{plan.masterless.name} has no master weights, and {rule.name} would compute in half "
                "precision. Use fpharness.Adam, or the mode fp16."
            )
        self._weights.check_not_replaced()
        masters, working = set(self._weights.masters.values()), set(self._weights.working.values())
        known = set(self._accumulator.params.values())
        for g, group in enumerate(optimizer.param_groups):
            for i, param in enumerate(group["params"]):
                if param in working and param not in masters:
                    raise ValueError("The optimizer holds the half weights: build it on wrapper.parameters()")
                if param not in masters and param not in known:  # such as a criterion's own; its gradient is scaled too
                    self._accumulator.params[f"param_groups[{g}][{i}]"] = param
        return rule

    def _backward(self, loss: Losses | Closure) -> None:
        if callable(loss):
            with torch.enable_grad():
                loss = loss()
        if self._balancer is None or not isinstance(loss, Mapping):
            self._backpropagate(self.scale(loss))
            return
        self.scale(total_of(loss))
        self._accumulator.set_aside(self._accumulator.params)
        for count, (name, part) in enumerate(loss.items(), 1):
            if part.requires_grad:
                self._backpropagate(widen(part) * self.loss_scale, retain_graph=count < len(loss))
            self._accumulator.set_aside_as(name)

    def _backpropagate(self, scaled: Tensor, retain_graph: bool = False) -> None:
        with self._passes.backward():
            torch.autograd.backward(scaled, retain_graph=retain_graph)

    def _settle(self) -> Evaluation:
        return self._accumulator.settle(self.loss_scale, self._balancer, self.grad_clip)

    def _evaluate_again(self, closures: list[Closure | None]) -> Evaluation:
        """Evaluate the same batch at the masters' present values. Running statistics count it only once."""
        if None in closures:
            raise TypeError("This optimizer evaluates the loss again: pass step a function for every micro-batch")
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers()}
        self.zero_grad()
        self._weights.refresh()
        try:
            for closure in filter(None, closures):
                self._backward(closure)
            return self._settle()
        finally:
            self.zero_grad()
            for buffer, value in buffers.items():
                buffer.copy_(value)

    def zero_grad(self) -> None:
        """Forget the update in progress. The optimizer's own ``zero_grad`` does not reach half gradients."""
        self._closures = []
        self._accumulator.clear()

    def diagnose(self, closure: Closure, *, loss_scale: float | None = None) -> Diagnosis:
        """Explain an overflow: run ``closure`` in this precision and in FP32, and change nothing.

        Pass a skip's ``loss_scale``, because the present scale has already backed off.
        """
        self._accumulator.set_aside(self._accumulator.params)
        scale = self.loss_scale if loss_scale is None else loss_scale
        return diagnose(self._weights, self._passes, lambda: total_of(closure()), scale)

    def compute(self) -> AbstractContextManager[None]:
        """A context in which the model's other methods, such as a decoder step, run in this precision."""
        return self._passes.forward()

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(self._weights.trainable_masters().items())

    def parameters(self) -> Iterator[nn.Parameter]:
        """What the optimizer is built on: the masters, where the mode has them."""
        return iter(self._weights.trainable_masters().values())

    @property
    def fp32_params(self) -> list[nn.Parameter]:
        return list(self.parameters())

    @property
    def grad_clip(self) -> float:
        return self._grad_clip

    @grad_clip.setter
    def grad_clip(self, value: float | None) -> None:
        if value is not None and not value > 0:
            raise ValueError(f"grad_clip must be positive, or None for no clipping, not {value}")
        self._grad_clip = math.inf if value is None else float(value)

    @property
    def loss_scale(self) -> float:
        return self._skips.scaler.scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        old, self._skips.scaler.scale = self.loss_scale, value
        if self._closures:
            self._accumulator.rescale(self.loss_scale / old)

    def state_dict(self) -> dict[str, Any]:
        """The scale, its streaks and the masters: with the model's and the optimizer's state, an exact resume."""
        return {**self._skips.state_dict(), "masters": self._weights.separate_masters()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["masters"]:
            self._weights.load_masters(state["masters"])
        self._skips.load_state_dict(state)

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the model's ``state_dict`` in full precision. For a sharded model, every rank must call this."""
        return self._weights.full_state_dict()

    def load_full_state_dict(self, state: Mapping[str, Any]) -> None:
        self._weights.load_full_state_dict(state)

    def initialize_model(self, model: nn.Module) -> None:
        """Take up weights that were just loaded into the model."""
        if self.model not in model.modules():
            raise ValueError("initialize_model takes the model that this wrapper was built on")
        self._weights.check_not_replaced()
        self._weights.take_up()

    def unwrap(self) -> nn.Module:
        """Turn the model back into a plain FP32 one, in place, and return it."""
        self.zero_grad()
        self._passes.remove()
        if self._ddp is not None:
            self._ddp.require_backward_grad_sync = True
        self._weights.unwrap()
        self._accumulator.params |= self._weights.working
        self._passes = Passes(self.model, Plan(FP32), modes_by_module(self.model, Plan(FP32)), fp32_outputs=True)
        self._passes.remove()
        return self.model
