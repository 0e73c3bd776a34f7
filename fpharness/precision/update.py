"""The one update procedure: scale, backpropagate, gather, agree across ranks, unscale, clip, then apply or skip."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from fpharness.errors import DivergenceError, abridge
from fpharness.kernels.backends.cuda_switches import switch_for_this_backward_pass
from fpharness.kernels.backends.hardware import check_device
from fpharness.kernels.context import context_with
from fpharness.kernels.process_settings import keep_freed_memory
from fpharness.numerics.modes import FP32
from fpharness.numerics.plans import Plan
from fpharness.numerics.rounding import RoundingGenerator
from fpharness.numerics.tensors import device_of, is_sharded, upcast
from fpharness.optim.balancer import GradBalancer
from fpharness.optim.rules import UpdateRule
from fpharness.precision.attempt import Attempt
from fpharness.precision.diagnostics.diagnosis import Diagnosis, diagnose
from fpharness.precision.diagnostics.overflow import HiddenOverflows
from fpharness.precision.evaluation import Evaluation
from fpharness.precision.forward import Passes
from fpharness.precision.gradients import Accumulator, MicroBatch
from fpharness.precision.leaves import Clipping
from fpharness.precision.listener import Listener
from fpharness.precision.notices import HighPrecisionMatmuls
from fpharness.precision.optimizers import (
    KnownOptimizers,
    Optimizers,
    held_by,
    move_at_each_step,
    schedulers_of,
    stop_moving,
)
from fpharness.precision.plain_steps import stepping_by_wrapper, watch_plain_steps
from fpharness.precision.planning import modes_by_module
from fpharness.precision.ranks import DDPReduction, ProcessLayout, Ranks, find_ddp
from fpharness.precision.scaler import LossScaler
from fpharness.precision.skips import SkipRecord, StepResult
from fpharness.precision.weights import Weights, non_finite_weights, thaw

Losses = Tensor | Mapping[str, Tensor]
Closure = Callable[[], Losses]


def total_of(loss: Losses) -> Tensor:
    """The loss, or the sum of the named losses, in at least FP32."""
    parts = list(loss.values()) if isinstance(loss, Mapping) else [loss]
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        raise TypeError(f"The loss must be a tensor or a mapping of named tensors, not {loss!r}")
    return sum(map(upcast, parts[1:]), upcast(parts[0]))


@contextmanager
def _watching(
    overflows: HiddenOverflows,
    generator: RoundingGenerator,
    wide: HighPrecisionMatmuls,
    listener: Listener,
    inputs: Any,
) -> Iterator[None]:
    with (
        overflows.watching(),
        context_with(generator=generator, ran_in_high_precision=wide.note_running_module, rounded_weights={}),
        listener.around_pass(inputs),
    ):
        yield


class Wrapper:
    """Owns a model's precision. The modes differ only in where the weights live and how the forward pass runs.

    ``watched`` is for a model that is not ours, which may hide an overflow. ``exposed`` is for a loop that is not
    ours, which may look at ``grad``.
    """

    updates_at_once = False  # the running backward pass is followed by the update, with no user's code between them
    stepped_by_caller = False  # step or scale has been called, so the loop is no plain one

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
        layout: str | None = None,
        tied: Collection[str] = (),
        watched: bool = True,
        exposed: bool = True,
        listener: Listener | None = None,
    ) -> None:
        self._clipping = Clipping(model, float(norm_type))
        self.grad_clip = grad_clip
        if not norm_type >= 1:
            raise ValueError(f"norm_type must be at least 1, not {norm_type}")
        if (ddp := find_ddp(model)) is not None:
            process_group, model, layout = process_group or ddp.process_group, ddp.module, layout or "replicas"
        names = dict(model.named_parameters())
        if not names:
            raise ValueError("The model has no parameters")
        if unknown := [name for name in tied if name not in names]:
            raise ValueError(f"tied names {abridge(unknown)}, which the model does not have")
        check_device(plan, device_of(model))
        processes = ProcessLayout(process_group, layout, tied, any(map(is_sharded, names.values())))
        modes = modes_by_module(model, plan)
        self.model, self.skips, self._balancer, self._exposed = model, skips, balancer, exposed
        types = [param.dtype for param in names.values()]
        self._weights = Weights(model, modes, exposed)
        self._passes = Passes(model, plan, modes, fp32_outputs)
        self._passes.setting.in_bulk = not exposed
        self._accumulator = Accumulator(model, processes, skips, float(norm_type), exposed)
        self._optimizers = KnownOptimizers(self._accumulator)
        served = ddp is not None and balancer is None and types == [param.dtype for param in names.values()]
        self._ddp = None if ddp is None else DDPReduction(ddp, served and not plan.masterless)
        self._combines = processes.joined and not (processes.sharded or served)
        self._overflows = HiddenOverflows(model, watched and plan.scaled)
        self._wide = HighPrecisionMatmuls(model, {module for module, mode in modes.items() if mode.operands})
        self._listener = listener or Listener()
        self._all_ranks = Ranks((process_group or dist.group.WORLD) if processes.joined else None)
        self._attach()

    def _attach(self) -> None:
        self._passes.setting.watching = partial(
            _watching, self._overflows, self.skips.generator, self._wide, self._listener
        )
        if any(mode.delayed for mode in self.plan.modes):
            self._passes.setting.history = self.skips.history
            move_at_each_step(self.skips.history, self.model.parameters(), self._all_ranks)
        for name, param in self.model.named_parameters():
            self._accumulator.include(name, param, own=True)
        for leaf in self._accumulator.leaves.values():
            leaf.needs_wrapper, leaf.clipping = self._combines, self._clipping
        watch_plain_steps()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()  # hooks are not copied

    def step(
        self, loss: Losses | Closure, optimizer: Optimizers, scheduler: Any = None, update: bool = True
    ) -> StepResult:
        """Backpropagate ``loss``, then apply the update or skip it. With ``update=False``, only accumulate.

        ``optimizer`` and ``scheduler`` may be lists. Then all of them step, or none does.
        """
        rules, schedulers = self._admit(optimizer), schedulers_of(scheduler)
        if not callable(loss) and (rule := next((rule for rule in rules if rule.evaluates_again), None)):
            raise TypeError(f"{rule.name} evaluates the loss again: pass a function that computes it")
        self.updates_at_once, self.stepped_by_caller = update, True
        try:
            self._backward(loss, visible=not update)
        except BaseException:
            self.zero_grad()  # part of a backward pass cannot be taken out of the sum again
            raise
        finally:
            self.updates_at_once = False
        return self._update(rules, schedulers) if update else StepResult(self._scale, self._scale)

    def scale(self, loss: Losses) -> Tensor:
        """The loss times the scale, in FP32, for a caller who runs the backward pass and then calls ``update``."""
        if self._balancer is not None and isinstance(loss, Mapping):
            raise TypeError("A balancer needs each loss's gradient on its own: pass named losses to step, not to scale")
        self.stepped_by_caller = True
        return self.scale_unasked(loss)

    def scale_unasked(self, loss: Losses) -> Tensor:
        """Scale the loss of a plain loop. The ``Run`` that does so calls ``vet`` before that loop's own step."""
        if self.skips.scaled and not dist.is_initialized() and (names := self._accumulator.take_dropped_overflow()):
            # A loop that discards each gradient that is not finite would otherwise keep the scale too high for ever.
            dropped = Evaluation({}, self._scale, 0.0, math.inf, names)
            self._reported(partial(self._conclude, dropped, dropped), [])
        total = total_of(loss)
        scaled = self._scaled(total, MicroBatch(total.detach().sum(), None), visible=True)
        if scaled.is_cuda and scaled.requires_grad:
            plan, device = self.plan, scaled.device
            scaled.register_hook(lambda _: switch_for_this_backward_pass(plan, device))
        return scaled

    def update(self, optimizer: Optimizers, scheduler: Any = None) -> StepResult:
        """Apply the gradients gathered since the last update, or skip them if anything overflowed on any rank."""
        return self._update(self._admit(optimizer), schedulers_of(scheduler))

    def vet(self, optimizer: Optimizer) -> StepResult:
        """Do all of an update but the step. An overflow leaves ``grad`` None, which torch's optimizers pass over."""
        self._admit(optimizer)
        evaluation = self._settle()[0]
        if evaluation.finite:
            Attempt(evaluation, lambda: evaluation, self._accumulator, math.inf, ()).hand_over()
        else:
            self.zero_grad()
        return self._conclude(evaluation, evaluation)

    def _admit(self, optimizer: Optimizers) -> list[UpdateRule]:
        if self._passes.superseded:
            raise ValueError("The model has since been wrapped in another precision: use the newer wrapper")
        if self._exposed:
            self._weights.check_not_replaced()
            self._weights.check_not_cast()
        if not self._accumulator.leaves:  # since unwrap
            self._attach()
        return self._optimizers.admit(optimizer, self.plan, self._passes.frozen)

    def check_not_cast(self) -> None:
        self._weights.check_not_cast()

    def _scaled(self, loss: Tensor, batch: MicroBatch | None, visible: bool) -> Tensor:
        if self._ddp is not None:
            self._ddp.note_backward()
        return self._accumulator.scaled(loss, batch, visible)

    def _backward(self, loss: Losses | Closure, visible: bool = False) -> None:
        closure = loss if callable(loss) else None
        with torch.enable_grad():
            losses = loss() if callable(loss) else loss
        total = total_of(losses)
        batch: MicroBatch | None = MicroBatch(total.detach().sum(), closure)
        if self._balancer is None or not isinstance(losses, Mapping):
            self._backpropagate(self._scaled(total, batch, visible))
            return
        with self._accumulator.naming(visible) as file_as:
            for count, (name, part) in enumerate(losses.items(), 1):
                if part.requires_grad:
                    self._backpropagate(self._scaled(upcast(part), batch, False), count < len(losses))
                    batch = None
                file_as(name)

    def _backpropagate(self, scaled: Tensor, retain_graph: bool = False) -> None:
        with context_with(generator=self.skips.generator), self._passes.backward():
            torch.autograd.backward(scaled, retain_graph=retain_graph)

    def _settle(self) -> tuple[Evaluation, list[MicroBatch]]:
        reduced = () if self._ddp is None else self._ddp.take_reduced()
        self.skips.history.start_fetching()  # so that the wait for the gradients' norm serves for both
        return self._accumulator.settle(self._balancer, self.grad_clip, reduced)

    def _update(self, rules: list[UpdateRule], schedulers: list[Any]) -> StepResult:
        return self._reported(partial(self._attempt, rules, schedulers), [rule.optimizer for rule in rules])

    def _reported(self, attempt: Callable[[], StepResult], optimizers: list[Optimizer]) -> StepResult:
        self._listener.before_attempt(optimizers)
        try:
            result = attempt()
        except DivergenceError as error:
            self._listener.after_divergence(error)
            raise
        self._listener.after_attempt(result)
        return result

    def _attempt(self, rules: list[UpdateRule], schedulers: list[Any]) -> StepResult:
        first, batches = self._settle()
        if device_of(self.model).type == "cpu":
            keep_freed_memory()
        thaw(self._passes.frozen)  # if the model is compiled, its forward pass could not
        self._optimizers.check_turn(held_by(rules), self._accumulator.by_parameter(first.gradients).keys())
        again = partial(self._evaluate_again, batches)
        attempt = Attempt(first, again, self._accumulator, self.grad_clip, self._weights.half_moments)
        try:
            with stepping_by_wrapper():
                attempt.apply(rules)
        finally:
            self.zero_grad()
        for scheduler in schedulers if attempt.evaluation.finite else ():
            scheduler.step()
        result = self._conclude(first, attempt.evaluation)
        return result if batches or self._all_ranks.size > 1 else replace(result, loss=None)

    def _conclude(self, first: Evaluation, last: Evaluation) -> StepResult:
        self._weights.guard_statistics()
        result = self.skips.conclude(first, last)
        self._overflows.conclude(result.applied)
        if result.skipped:
            self.skips.stop_if_hopeless(result, self._accumulator.ranks.union(non_finite_weights(self.model)))
        return result

    def _evaluate_again(self, batches: list[MicroBatch]) -> Evaluation:
        """Evaluate the same batch at the masters' present values. Running statistics count it only once."""
        closures = [batch.closure for batch in batches]
        if None in closures:
            raise TypeError("This optimizer evaluates the loss again: pass step a function for every micro-batch")
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers()}
        self._accumulator.clear()
        try:
            for closure in filter(None, closures):
                self._backward(closure)
            return self._settle()[0]
        finally:
            self._accumulator.clear()
            for buffer, value in buffers.items():
                buffer.copy_(value)

    def zero_grad(self) -> None:
        """Forget the update in progress, as the optimizer's and the model's own ``zero_grad`` do."""
        self._accumulator.clear()
        self.skips.history.forget_update()

    def diagnose(self, closure: Closure, *, loss_scale: float | None = None) -> Diagnosis:
        """Explain an overflow: run ``closure`` in this precision and in FP32, and change nothing.

        Pass a skip's ``loss_scale``, because the present scale has already backed off.
        """
        scale = self._scale if loss_scale is None else loss_scale
        with self._overflows.paused(), self.skips.history.unmoved():
            return diagnose(self._weights, self._passes, lambda: total_of(closure()), scale)

    @contextmanager
    def compute(self, batch: Any = None) -> Iterator[None]:
        """A context in which the model's other methods, such as a decoder step, run in this precision.

        A ``Run`` takes ``batch`` as evidence of what the model was trained on.
        """
        with self._passes.forward(batch):
            yield

    @contextmanager
    def following(self, plan: Plan) -> Iterator[Passes]:
        """The same weights under another plan for a while, without compiled code or an exchange by DDP."""
        with (
            self._weights.in_fp32(),
            self._passes.following(plan) as passes,
            torch.compiler.set_stance("force_eager"),
            nullcontext() if self._ddp is None else self._ddp.bypassed(),
        ):
            own, self._passes = self._passes, passes
            try:
                yield passes
            finally:
                self._passes = own

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return self.model.named_parameters()

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.model.parameters()

    @property
    def plan(self) -> Plan:
        """As it was fitted to the model."""
        return self._passes.plan

    @property
    def fp32_params(self) -> list[nn.Parameter]:
        return list(self.parameters())

    @property
    def grad_clip(self) -> float:
        return self._clipping.limit

    @grad_clip.setter
    def grad_clip(self, value: float | None) -> None:
        if value is not None and not value > 0:
            raise ValueError(f"grad_clip must be positive, or None for no clipping, not {value}")
        self._clipping.limit = math.inf if value is None else float(value)

    @property
    def scaler(self) -> LossScaler:
        return self.skips.scaler

    @property
    def _scale(self) -> float:
        return self.skips.scaler.scale

    @property
    def loss_scale(self) -> float:
        return self._scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.skips.scaler.scale = value

    def state_dict(self) -> dict[str, Any]:
        """The scale, its streaks and the masters: with the model's and the optimizer's state, an exact resume."""
        return {**self.skips.state_dict(), "masters": self._weights.masters()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._weights.load_masters(state["masters"])
        self.skips.load_state_dict(state)

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the model's ``state_dict`` in full precision. For a sharded model, every rank must call this."""
        return self._weights.full_state_dict()

    def load_full_state_dict(self, state: Mapping[str, Any]) -> None:
        self._weights.load_full_state_dict(state)

    def initialize_model(self, model: nn.Module) -> None:
        """NVIDIA's classes need it after weights are loaded. Ours have no second set to update, so it only checks."""
        if self.model not in model.modules():
            raise ValueError("initialize_model takes the model that this wrapper was built on")
        self._weights.check_not_replaced()

    def unwrap(self) -> nn.Module:
        """Turn the model back into a plain FP32 one, in place, and return it."""
        self._optimizers.leave_mode()
        self._accumulator.release()
        stop_moving(self.skips.history)
        if self._ddp is not None:
            self._ddp.release()
        self._weights.unwrap()
        self._passes = Passes(self.model, Plan(FP32), modes_by_module(self.model, Plan(FP32)), fp32_outputs=True)
        self._passes.remove()
        return self.model
