"""The update of a wrapped model, from the loss to the optimizer's step. Read ``Wrapper.step``, and then ``_update``.

An *attempt* is one try at changing the weights. It ends as an *update*, or as a *skip* if anything overflowed.

The backward pass starts from the loss times the loss scale, so that small FP16 gradients do not underflow. If the scale
is too high, some gradient becomes infinite or NaN, and so does the norm of all the gradients together. Clipping needs
that norm anyway, so we detect an overflow by checking the norm and the loss. Both are reduced across the ranks, so all
ranks decide alike. If either is not finite, the gradients are thrown away, no optimizer or scheduler steps, and the
loss scaler lowers the scale for the next attempt. Modes without loss scaling skip in the same way.

A skipped batch is not tried again here. If skips go on and on, ``skips.py`` raises a ``DivergenceError``.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fpharness.errors import DivergenceError
from fpharness.kernels.backends.cuda_switches import switch_for_this_backward_pass
from fpharness.kernels.context import context_with
from fpharness.kernels.process_settings import keep_freed_memory
from fpharness.numerics.tensors import upcast
from fpharness.optim.rules import UpdateRule
from fpharness.precision.evaluation import Evaluation, Losses, MicroBatch, total_of
from fpharness.precision.optimizers import Optimizers, schedulers_of
from fpharness.precision.plain_steps import WRAPPER_IS_STEPPING
from fpharness.precision.reevaluation import evaluate_perturbed, step_with_search
from fpharness.precision.skips import StepResult
from fpharness.precision.weights import non_finite_weights, upcast_unfrozen
from fpharness.precision.wrapped_model import Listener, WrappedModel
from fpharness.torch_compat import uncompiled


def _uncompiled_in_a_run(method: Callable[..., StepResult]) -> Callable[..., StepResult]:
    """Make a wrapper's method run eagerly under a ``Run``, even if the user has compiled the training loop."""
    eager = uncompiled(method)

    @wraps(method)
    def call(wrapper: Any, *args: Any) -> StepResult:
        return (method if type(wrapper._listener) is Listener else eager)(wrapper, *args)

    return call


class Wrapper(WrappedModel):
    """Trains a model in a chosen precision. ``fpharness.wrap`` builds one."""

    updates_at_once = False  # True during a backward pass if the update comes next, with no user code in between
    stepped_by_caller = False  # True once the user has called step or scale, which a plain loop never does

    def step(
        self, loss: Losses | Callable[[], Losses], optimizer: Optimizers, scheduler: Any = None, update: bool = True
    ) -> StepResult:
        """Backpropagate ``loss``, then apply the update or skip it. With ``update=False``, only accumulate.

        ``optimizer`` and ``scheduler`` may be lists. Then all of them step, or none does.
        """
        rules, schedulers = self._rules_for(optimizer), schedulers_of(scheduler)
        for rule in rules:
            if rule.evaluates_again and not callable(loss):
                raise TypeError(f"{rule.name} evaluates the loss again: pass a function that computes it")
        self.updates_at_once, self.stepped_by_caller = update, True
        try:
            # 1. Backpropagate the loss times the scale. Autograd adds the gradients up in grad.
            self._backward(loss, user_sees_grad=not update)
        except BaseException:
            self.zero_grad()  # a partial backward pass cannot be subtracted from the sum
            raise
        finally:
            self.updates_at_once = False
        return self._update(rules, schedulers) if update else StepResult(self.loss_scale, self.loss_scale)

    @_uncompiled_in_a_run
    def _update(self, rules: list[UpdateRule], schedulers: list[Any]) -> StepResult:
        self._listener.before_attempt([rule.optimizer for rule in rules])

        # 2. Take the gradients out of grad. They stay scaled until stage 5.
        first = last = self._accumulator.take()
        if first.local_loss.is_cpu:
            keep_freed_memory(large_blocks=self._exposed)

        # 3. Reduce them across the ranks.
        first.reduce_across_ranks()

        # 4. Measure the loss and the gradient norm. If either is not finite, something has overflowed.
        first.measure(self._balancer)

        upcast_unfrozen(self._passes.root.frozen)  # a compiled forward pass cannot do this itself
        self._optimizers.check_has_gradients(rules, first)
        stepping = WRAPPER_IS_STEPPING.set(True)  # tell our optimizer hooks that the wrapper makes this step
        try:
            if first.finite and any(rule.perturbs_weights for rule in rules):  # SAM repeats stages 1 to 4
                last = evaluate_perturbed(rules, first, self._evaluate_again)
            if last.finite and rules[0].searches:  # L-BFGS repeats stages 1 to 5 inside its own step
                last = step_with_search(rules[0], first, self._evaluate_again)
            elif last.finite:
                # 5. Unscale and clip the gradients with one multiplication, and put them back in grad.
                inputs = last.unscale_and_clip(rules, self.weights.half_moments)

                # 6. Step. After an overflow we do not get here, and that is the skip.
                for rule in rules:
                    rule.step(inputs)
        except DivergenceError as error:  # Adam's FP16 moments can overflow
            self._listener.after_divergence(error)
            raise
        finally:
            WRAPPER_IS_STEPPING.reset(stepping)
            self.zero_grad()
        if last.finite:
            for scheduler in schedulers:
                scheduler.step()

        # 7. Lower the loss scale after a skip, or raise it after enough updates in a row.
        result = self._end_attempt(first, last)

        # 8. Report. The loss is unknown if this wrapper was never given one.
        if not first.batches and self._all_ranks.size == 1:
            result = replace(result, loss=None)
        self._listener.after_attempt(result)
        self.set_updates(self.skips.updates + result.applied)  # this makes the plan's switch, if that is due
        return result

    def _backward(self, loss: Losses | Callable[[], Losses], user_sees_grad: bool = False) -> None:
        with torch.enable_grad():
            losses = loss() if callable(loss) else loss
        total, accumulator = total_of(losses), self._accumulator
        batch = MicroBatch(total.detach().sum(), loss if callable(loss) else None)
        with context_with(generator=self.skips.generator):
            if self._balancer is None or isinstance(losses, Tensor):
                scaled = accumulator.scale_loss(total, batch, user_sees_grad)
                with self._passes.backward():
                    torch.autograd.backward(scaled, retain_graph=False)
                return
            with accumulator.keeping_losses_apart(user_sees_grad) as store_gradients_of:
                for number, (name, part) in enumerate(losses.items(), 1):
                    if part.requires_grad:
                        scaled = accumulator.scale_loss(upcast(part), None if batch.backpropagated else batch, False)
                        with self._passes.backward():
                            torch.autograd.backward(scaled, retain_graph=number < len(losses))
                    store_gradients_of(name)

    def _end_attempt(self, first: Evaluation, last: Evaluation) -> StepResult:
        self.weights.repair_running_statistics()
        result = self.skips.end_attempt(first, last)
        self._overflows.end_attempt(result.applied)
        if result.skipped:
            broken_weights = self._accumulator.ranks.union(non_finite_weights(self.model))
            if error := self.skips.divergence(result, broken_weights):
                self._listener.after_divergence(error)
                raise error
        return result

    def _evaluate_again(self, earlier: Evaluation) -> Evaluation:
        """Evaluate the same micro-batches at the current weights, and leave the model's buffers as they were."""
        closures = [batch.closure for batch in earlier.batches if batch.closure]
        if len(closures) < len(earlier.batches):
            raise TypeError("This optimizer evaluates the loss again: pass step a function for every micro-batch")
        earlier.gradients.clear()  # the new ones need the memory
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers()}
        self._accumulator.clear()
        try:
            for closure in closures:
                self._backward(closure)
            return self._measured_gradients()
        finally:
            self._accumulator.clear()
            for buffer, value in buffers.items():
                buffer.copy_(value)

    def _measured_gradients(self) -> Evaluation:
        """Run stages 2 to 4 of the update."""
        evaluation = self._accumulator.take()
        evaluation.reduce_across_ranks()
        evaluation.measure(self._balancer)
        return evaluation

    def _rules_for(self, optimizer: Optimizers) -> list[UpdateRule]:
        """Check that this wrapper can still train the model with these optimizers, and return their update rules."""
        if self._passes.superseded:
            raise ValueError("The model has since been wrapped in another precision: use the newer wrapper")
        if self._exposed:
            self.weights.check_not_replaced()
            self.weights.check_not_cast()
        if not self._accumulator.hooks:  # unwrap has removed them
            self._attach()
        return self._optimizers.rules_for(optimizer, self._passes.plan, self._passes.root.frozen)

    def scale(self, loss: Losses) -> Tensor:
        """Return the loss times the scale, in FP32. Call ``backward`` on it, and then call ``update``."""
        if self._balancer is not None and not isinstance(loss, Tensor):
            raise TypeError("A balancer needs each loss's gradient on its own: pass named losses to step, not to scale")
        self.stepped_by_caller = True
        return self.scale_plain_loss(loss)

    def update(self, optimizer: Optimizers, scheduler: Any = None) -> StepResult:
        """Apply the gradients accumulated since the last update, or skip them if anything overflowed on any rank."""
        return self._update(self._rules_for(optimizer), schedulers_of(scheduler))

    def zero_grad(self) -> None:
        """Discard the update in progress, as the optimizer's and the model's own ``zero_grad`` do."""
        self._accumulator.clear()
        self.skips.history.forget_update()

    def scale_plain_loss(self, loss: Losses) -> Tensor:
        """Scale the loss of a plain loop. A ``Run`` calls this for the loop, and later ``prepare_plain_step``."""
        if self.skips.scaled and not dist.is_initialized() and (names := self._accumulator.take_discarded_overflow()):
            # The user's loop threw away gradients that had overflowed. Count a skip, or the scale would never fall.
            self._listener.before_attempt([])
            discarded = Evaluation(self.loss_scale, norm=math.inf, overflowed=names)
            self._listener.after_attempt(self._end_attempt(discarded, discarded))
        total = total_of(loss)
        scaled = self._accumulator.scale_loss(total, MicroBatch(total.detach().sum(), None), user_sees_grad=True)
        if scaled.is_cuda and scaled.requires_grad:
            plan, device = self.plan, scaled.device
            scaled.register_hook(lambda _: switch_for_this_backward_pass(plan, device))
        return scaled

    def prepare_plain_step(self, optimizer: Optimizers) -> StepResult:
        """Check and unscale a plain loop's gradients. The loop's ``optimizer.step()`` then clips and applies them.

        An optimizer's hook cannot cancel a step. So a skip sets each ``grad`` to None, and torch's optimizers then
        leave those parameters unchanged.
        """
        self._rules_for(optimizer)
        evaluation = self._measured_gradients()
        if evaluation.finite:
            evaluation.move_to_grad(1 / evaluation.scale)
        else:
            self.zero_grad()
        return self._end_attempt(evaluation, evaluation)
