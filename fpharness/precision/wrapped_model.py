"""The part of a wrapper that puts a model in a precision, saves its state, and undoes it all. ``update.py`` trains."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fpharness.errors import abridge
from fpharness.kernels.backends.hardware import check_device
from fpharness.kernels.context import context_with
from fpharness.numerics.modes import FP32
from fpharness.numerics.plans import Plan
from fpharness.numerics.rounding import RoundingGenerator
from fpharness.numerics.tensors import device_of, is_sharded
from fpharness.optim.balancer import GradBalancer
from fpharness.precision.diagnostics.diagnosis import Diagnosis, diagnose
from fpharness.precision.diagnostics.overflow import HiddenOverflows
from fpharness.precision.evaluation import Losses, total_of
from fpharness.precision.forward import Passes
from fpharness.precision.grad_hooks import Clipping
from fpharness.precision.gradients import Accumulator
from fpharness.precision.listener import Listener
from fpharness.precision.notices import HighPrecisionMatmuls
from fpharness.precision.optimizers import KnownOptimizers, advance_at_each_step, stop_advancing
from fpharness.precision.plain_steps import watch_plain_steps
from fpharness.precision.planning import modes_by_module
from fpharness.precision.ranks import DDPReduction, ProcessLayout, Ranks, find_ddp
from fpharness.precision.scaler import LossScaler
from fpharness.precision.skips import SkipRecord
from fpharness.precision.weights import Weights


@contextmanager
def _around_forward_pass(
    overflows: HiddenOverflows,
    generator: RoundingGenerator,
    unquantized: HighPrecisionMatmuls,
    listener: Listener,
    inputs: Any,
) -> Iterator[None]:
    with (
        overflows.watching(),
        context_with(generator=generator, ran_in_high_precision=unquantized.note_running_module, rounded_weights={}),
        listener.around_pass(inputs),
    ):
        yield


class WrappedModel:
    """A model that has been changed, in place, to run in a plan's modes.

    Two options turn off work that only other people's code needs. ``watched`` looks for overflows that the model hides,
    such as by clamping. ``exposed`` lets the training loop read and change ``grad`` and the weights between steps.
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
            raise ValueError(f"tied names {abridge(unknown)}, which the model does not have")
        check_device(plan, device_of(model))
        processes = ProcessLayout(process_group, layout, tied, any(map(is_sharded, params.values())))
        modes = modes_by_module(model, plan)
        self.model, self.skips, self._balancer, self._exposed = model, skips, balancer, exposed

        original_dtypes = [param.dtype for param in params.values()]
        self._weights = Weights(model, modes, exposed)
        self._passes = Passes(model, plan, modes, fp32_outputs)
        self._passes.setting.cast_weights_together = not exposed

        # DDP cannot reduce weights whose dtype has changed since it hooked them, nor keep a balancer's losses apart.
        same_dtypes = original_dtypes == [param.dtype for param in params.values()]
        ddp_can_reduce = ddp is not None and balancer is None and same_dtypes
        self._ddp = None if ddp is None else DDPReduction(ddp, ddp_can_reduce and not plan.masterless)
        self._wrapper_reduces = processes.distributed and not (processes.sharded or ddp_can_reduce)
        self._all_ranks = Ranks((process_group or dist.group.WORLD) if processes.distributed else None)

        self._accumulator = Accumulator(model, processes, self._ddp, skips, self._clipping, exposed)
        self._optimizers = KnownOptimizers(self._accumulator)
        self._overflows = HiddenOverflows(model, watched and plan.scaled)
        self._unquantized = HighPrecisionMatmuls(model, {module for module, mode in modes.items() if mode.operands})
        self._listener = listener or Listener()
        self._attach()

    def _attach(self) -> None:
        """Install the hooks on the forward pass, the parameters and the optimizers."""
        self._passes.setting.watching = partial(
            _around_forward_pass, self._overflows, self.skips.generator, self._unquantized, self._listener
        )
        if any(mode.delayed for mode in self.plan.modes):
            self._passes.setting.history = self.skips.history
            advance_at_each_step(self.skips.history, self.model.parameters(), self._all_ranks)
        for name, param in self.model.named_parameters():
            self._accumulator.add_parameter(name, param, in_model=True)
        for hook in self._accumulator.hooks.values():
            hook.needs_reduction, hook.clipping = self._wrapper_reduces, self._clipping
        watch_plain_steps()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()  # hooks are not copied

    @property
    def plan(self) -> Plan:
        """The plan after it was fitted to the model."""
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
        with self._passes.forward(batch):
            yield

    @contextmanager
    def following(self, plan: Plan) -> Iterator[Passes]:
        """Run the same weights under another plan. Compiled code runs eagerly, and DDP does not communicate."""
        with (
            self._weights.in_fp32(),
            self._passes.following(plan) as passes,
            torch.compiler.set_stance("force_eager"),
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
            return diagnose(self._weights, self._passes, lambda: total_of(closure()), scale)

    def check_not_cast(self) -> None:
        self._weights.check_not_cast()

    def state_dict(self) -> dict[str, Any]:
        """Return the loss scaler's state and the master weights. A resume also needs the model's and optimizer's."""
        return {**self.skips.state_dict(), "masters": self._weights.masters()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._weights.load_masters(state["masters"])
        self.skips.load_state_dict(state)

    def full_state_dict(self) -> dict[str, Any]:
        """Return a full-precision copy of the model's ``state_dict``. If it is sharded, every rank must call this."""
        return self._weights.full_state_dict()

    def load_full_state_dict(self, state: Mapping[str, Any]) -> None:
        self._weights.load_full_state_dict(state)

    def initialize_model(self, model: nn.Module) -> None:
        """Only check the model. NVIDIA's classes copy loaded weights to their master weights here, and we need not."""
        if self.model not in model.modules():
            raise ValueError("initialize_model takes the model that this wrapper was built on")
        self._weights.check_not_replaced()

    def unwrap(self) -> nn.Module:
        """Turn the model back into a plain FP32 one, in place, and return it."""
        self._optimizers.leave_mode()
        self._accumulator.release()
        stop_advancing(self.skips.history)
        if self._ddp is not None:
            self._ddp.release()
        self._weights.unwrap()
        self._passes = Passes(self.model, Plan(FP32), modes_by_module(self.model, Plan(FP32)), fp32_outputs=True)
        self._passes.remove()
        return self.model
