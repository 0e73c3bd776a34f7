"""The wrapper's base class, which sets a model up in a precision and saves its state. ``update.py`` adds training."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from fpharness.errors import DivergenceError, abridge
from fpharness.kernels.backends.hardware import check_device
from fpharness.kernels.context import context_with
from fpharness.kernels.dispatch.half_copies import copy_types
from fpharness.numerics.modes import FP32
from fpharness.numerics.plans import Plan
from fpharness.numerics.tensors import device_of, is_sharded, shard_like, upcast, whole
from fpharness.optim.balancer import GradBalancer
from fpharness.precision.diagnostics.diagnosis import Diagnosis, diagnose
from fpharness.precision.diagnostics.overflow import HiddenOverflows
from fpharness.precision.evaluation import Losses, total_of
from fpharness.precision.forward import Passes
from fpharness.precision.grad_hooks import Clipping
from fpharness.precision.gradients import Accumulator
from fpharness.precision.notices import HighPrecisionMatmuls
from fpharness.precision.optimizers import KnownOptimizers, advance_at_each_step, stop_advancing
from fpharness.precision.plain_steps import PlainStepCounter, watch_plain_steps
from fpharness.precision.planning import modes_by_module
from fpharness.precision.ranks import DDPReduction, ProcessLayout, Ranks, find_ddp
from fpharness.precision.scaler import LossScaler
from fpharness.precision.skips import SkipRecord, StepResult
from fpharness.precision.weights import Weights
from fpharness.torch_compat import running_eagerly


class Listener:
    """The calls through which a ``Run`` follows a wrapper. This base class does nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a wrapper gets a listener that does nothing, so that it does not write to the original's run."""
        return Listener, ()

    def around_pass(self, inputs: Any) -> AbstractContextManager[Any]:
        """Return a context to hold open during one forward pass of the model."""
        return nullcontext()

    def before_attempt(self, optimizers: list[Optimizer]) -> None:
        """The backward passes are done, and the wrapper is about to take their gradients out of ``grad``."""

    def after_attempt(self, result: StepResult) -> None:
        """The attempt has ended as an update or a skip."""

    def after_divergence(self, error: DivergenceError) -> None:
        """The attempt is about to raise ``error``, so ``after_attempt`` will not be called."""


class WrappedModel:
    """A model that has been changed, in place, to run in a plan's modes.

    With ``watched``, the wrapper looks for overflows that the model hides, for example by clamping. With ``exposed``,
    the training loop may read and change ``grad`` and the weights between steps. Both options cost time, and they are
    needed only for a user's own model or training loop.
    """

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
        params = dict(model.named_parameters())
        if not params:
            raise ValueError("The model has no parameters")
        if unknown := [name for name in tied if name not in params]:
            raise ValueError(f"tied= lists parameters that the model does not have: {abridge(unknown)}")
        check_device(plan, device_of(model))
        processes = ProcessLayout(process_group, layout, tied, any(map(is_sharded, params.values())))
        modes = [modes_by_module(model, phase) for phase in plan.phases]
        self.model, self.skips, self._balancer, self._exposed = model, skips, balancer, exposed
        self.whole_plan, self._watched, self._fp32_outputs = plan, watched, fp32_outputs

        original_dtypes = [param.dtype for param in params.values()]
        for of_phase in modes:  # each phase upcasts the weights that it needs in FP32
            self.weights = Weights(model, of_phase, exposed)
        self._enter(plan.phases[0])

        # DDP cannot reduce the gradient of a weight whose dtype changed after DDP was built. It also cannot keep the
        # gradients of a balancer's losses separate.
        same_dtypes = original_dtypes == [param.dtype for param in params.values()]
        ddp_can_reduce = ddp is not None and balancer is None and same_dtypes
        self._ddp = None if ddp is None else DDPReduction(ddp, ddp_can_reduce and not plan.masterless)
        self._wrapper_reduces = processes.distributed and not (processes.sharded or ddp_can_reduce)
        self._all_ranks = Ranks((process_group or dist.group.WORLD) if processes.distributed else None)

        self._accumulator = Accumulator(list(model.modules()), processes, self._ddp, skips, self._clipping, exposed)
        self._optimizers = KnownOptimizers(self._accumulator)
        quantized = {module for of_phase in modes for module, mode in of_phase.items() if mode.quantized}
        self._unquantized = HighPrecisionMatmuls(model, quantized)
        self._listener = listener or Listener()
        self._attach()

    def _enter(self, phase: Plan) -> None:
        self._passes = Passes(self.model, phase, modes_by_module(self.model, phase), self._fp32_outputs)
        self._passes.setting.cast_weights_together = not self._exposed
        self._overflows = HiddenOverflows(self.model, self._watched and phase.scaled)
        self.skips.use_scaler(phase.scaled)

    def set_updates(self, updates: int) -> None:
        """Set the number of completed updates, and enter the plan's phase for the next update."""
        self.skips.updates = updates
        if self.whole_plan.switch and (phase := self.whole_plan.after(updates)) != self.plan:
            earlier = self._passes
            self._enter(phase)
            self._passes.take_over_copies(earlier)
            self._connect_phase()

    def _attach(self) -> None:
        """Install the hooks on the parameters and the optimizers."""
        if any(mode.delayed for mode in self.whole_plan.modes):
            advance_at_each_step(self.skips.history, self.model.parameters(), self._all_ranks)
        for name, param in self.model.named_parameters():
            self._accumulator.add_parameter(name, param, in_model=True)
        counter = PlainStepCounter(lambda: self.set_updates(self.skips.updates + 1)) if self.whole_plan.switch else None
        for hook in self._accumulator.hooks.values():
            hook.needs_reduction, hook.clipping, hook.after_plain_step = self._wrapper_reduces, self._clipping, counter
        watch_plain_steps()
        self._connect_phase()

    def _connect_phase(self) -> None:
        """Give the forward pass and the gradient hooks what they need in the current phase."""
        overflows, generator, listener = self._overflows, self.skips.generator, self._listener
        note_unquantized = self._unquantized.note_running_module

        # This function must not refer to self, or the model would keep the wrapper alive.
        @contextmanager
        def around_pass(inputs: Any) -> Iterator[None]:
            with (
                overflows.watching(),
                context_with(generator=generator, ran_in_high_precision=note_unquantized, rounded_weights={}),
                listener.around_pass(inputs),
            ):
                yield

        self._passes.setting.watching = around_pass
        if any(mode.delayed for mode in self.plan.modes):
            self._passes.setting.history = self.skips.history
        self._accumulator.follow_scaler(self.model.parameters())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # With a new identity, this copy's model no longer changes its mode when the original wrapper switches.
        self._passes.setting.identity = uuid4()
        self._attach()  # hooks are not copied

    @property
    def plan(self) -> Plan:
        """The current phase of ``whole_plan``, fitted to the model."""
        return self._passes.plan

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return self.model.named_parameters()

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.model.parameters()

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
    def loss_scale(self) -> float:
        return self.skips.scaler.scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.skips.scaler.scale = value

    @contextmanager
    def compute(self, batch: Any = None) -> Iterator[None]:
        """Run the model's other methods, such as a decoder step, in this precision.

        A ``Run`` records ``batch`` as evidence of what the model was trained on.
        """
        with self._passes.root.starting_pass(batch), self._passes.root.computing():
            yield

    @contextmanager
    def following(self, plan: Plan) -> Iterator[Passes]:
        """Run the same weights under another plan. Compiled code runs eagerly, and DDP does not communicate."""
        with (
            self.weights.in_fp32(),
            self._passes.following(plan) as passes,
            running_eagerly(),
            nullcontext() if self._ddp is None else self._ddp.bypassed(),
        ):
            original, self._passes = self._passes, passes
            try:
                yield passes
            finally:
                self._passes = original

    def diagnose(self, closure: Callable[[], Losses], *, loss_scale: float | None = None) -> Diagnosis:
        """Explain an overflow by running ``closure`` in this precision and in FP32. No state changes.

        After a skip, pass its ``loss_scale``, because the current scale has already been lowered.
        """
        scale = self.loss_scale if loss_scale is None else loss_scale
        with self._overflows.paused(), self.skips.history.unmoved():
            return diagnose(self.weights, self._passes, lambda: total_of(closure()), scale)

    def state_dict(self) -> dict[str, Any]:
        """Return the loss scaler's state and the master weights.

        To resume training, also save the ``state_dict`` of the model and of the optimizer.
        """
        copied = copy_types(self.model)
        masters = {n: p.detach().clone() for n, p in self.named_parameters() if p in copied and p.element_size() > 2}
        return {**self.skips.state_dict(), "masters": masters}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        params, masters = dict(self.named_parameters()), state["masters"]
        if misfits := [n for n, value in masters.items() if n not in params or params[n].shape != value.shape]:
            raise ValueError(f"These master weights do not fit the model: {abridge(misfits)}")
        for name, value in masters.items():
            params[name].copy_(shard_like(value, params[name]))
        self.continue_from(state)

    def continue_from(self, state: Mapping[str, Any]) -> None:
        """Load what ``skips.state_dict`` returned, and enter the phase in which that state was saved."""
        self.set_updates(state.get("updates", 0))
        self.skips.load_state_dict(state)

    def full_state_dict(self) -> dict[str, Any]:
        """Return a full-precision copy of the model's ``state_dict``. If it is sharded, every rank must call this."""
        return {
            name: upcast(whole(value)).clone() if isinstance(value, Tensor) else value
            for name, value in self.model.state_dict().items()
        }

    def load_full_state_dict(self, state: Mapping[str, Any]) -> None:
        entries = self.model.state_dict()
        tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
        problems = [f"{name} is missing" for name in entries if name not in state]
        problems += [f"{name} is not in the model" for name in state if name not in entries]
        problems += [f"{name} has another shape" for name, t in tensors.items() if state.get(name, t).shape != t.shape]
        if problems:
            raise ValueError(f"These weights do not fit the model: {abridge(problems)}")
        self.model.load_state_dict(
            {name: shard_like(value, tensors[name]) if name in tensors else value for name, value in state.items()}
        )

    def initialize_model(self, model: nn.Module) -> None:
        """Check that ``model`` is the one that was wrapped, and that its parameters have not been replaced.

        NVIDIA's classes refresh their master weights in this method. Here there is nothing to refresh, because the
        master weights are the model's own parameters.
        """
        if self.model not in model.modules():
            raise ValueError("initialize_model takes the model that this wrapper was built on")
        self.weights.check_not_replaced()

    def unwrap(self) -> nn.Module:
        """Turn the model back into a plain FP32 one, in place, and return it."""
        self._optimizers.leave_mode()
        self._accumulator.release()
        stop_advancing(self.skips.history)
        if self._ddp is not None:
            self._ddp.release()
        self.weights.unwrap()
        self.whole_plan = Plan(FP32)
        self._passes = Passes(self.model, Plan(FP32), modes_by_module(self.model, Plan(FP32)), fp32_outputs=True)
        self._passes.remove()
        return self.model
