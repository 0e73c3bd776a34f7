"""Following one wrapped model of a user's script.

The wrapper tells its tracker about each forward pass and each attempt. The tracker passes those on to the attempt log
and to the evidence recorder. It also applies two settings that a comparison may ask for: quantized Adam moments, and a
*nudge*, which is a little noise in the initial weights.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fpharness.errors import DivergenceError, InputError, NaNError, abridge
from fpharness.numerics.plans import Plan
from fpharness.numerics.tensors import local, non_finite, nudged
from fpharness.optim.adam_state import second_moments
from fpharness.precision.skips import StepResult
from fpharness.precision.update import Wrapper
from fpharness.precision.wrapped_model import Listener
from fpharness.run.attempts import AttemptLog
from fpharness.run.evidence.batches import tensors_in
from fpharness.run.evidence.recorder import EvidenceRecorder
from fpharness.run.files.info import ScriptSettings
from fpharness.run.fingerprints import fingerprint
from fpharness.run.journal import Journal, current_world
from fpharness.run.trend_probe import TrendProbe
from fpharness.run.unclipped_norm import UnclippedNorm
from fpharness.torch_compat import uncompiled

PROBE_EVERY = 200  # the number of updates between two probes of the gradients


def learning_rate(optimizers: list[Optimizer]) -> float:
    lr = optimizers[0].param_groups[0].get("lr") if optimizers else None
    return math.nan if lr is None else float(lr)


class Tracker(Listener):
    # attach sets these three attributes, because the tracker must exist before the wrapper that it listens to.
    wrapper: Wrapper
    norm: UnclippedNorm
    attempts: AttemptLog

    def __init__(
        self,
        journal: Journal,
        evidence: EvidenceRecorder,
        trend: TrendProbe,
        model: nn.Module,
        plan: Plan,
        settings: ScriptSettings,
        before_training: Callable[[], None],
    ) -> None:
        self._settings, self._evidence, self._trend = settings, evidence, trend
        self.initial_weights: str | None = None
        self._journal, self._model, self._plan = journal, model, plan
        # The script may quantize the model after training, which can remove its parameters.
        self.first_parameters = list(model.parameters())
        self.passes_gradients_on = False  # True if the model is frozen and its inputs learn, as in prompt tuning
        self.divergence: DivergenceError | None = None  # the error that ended the last attempt
        self.optimizers: list[Optimizer] = []  # the optimizers of the last attempt
        self._before_training = before_training

    def attach(self, wrapper: Wrapper, undo: ExitStack) -> None:
        self.wrapper, self.norm = wrapper, UnclippedNorm(wrapper, undo)
        self.attempts = AttemptLog(self._journal, wrapper, PROBE_EVERY if self._journal.is_open else 0)
        undo.callback(self.attempts.stop_probing)

    def _take_initial_weights(self) -> None:
        """Hash the weights, and nudge them if asked.

        We wait until training starts, because a script may load a checkpoint after it has wrapped its model.
        """
        if self.initial_weights is None:
            weights = [param.data for param in self._model.parameters()]
            self.initial_weights = fingerprint([fingerprint(local(weight).signbit()) for weight in weights])
            if size := self._settings.nudge:
                for weight in weights:
                    weight.copy_(nudged(weight, size, self._settings.seed))

    @uncompiled
    def around_pass(self, inputs: Any) -> AbstractContextManager[Any]:
        journal = self._journal
        if journal.paused or journal.closed:
            return nullcontext()
        if torch.is_grad_enabled():
            self._take_initial_weights()
        self._evidence.note_pass(inputs)
        if not torch.is_grad_enabled():
            return nullcontext()
        frozen = not any(param.requires_grad for param in self.first_parameters)
        self.passes_gradients_on = frozen and any(tensor.requires_grad for tensor in tensors_in(inputs))
        if self._evidence.first_batch is None and inputs is not None:
            self._evidence.first_batch = fingerprint(inputs)
        return self.attempts.probing()

    @uncompiled
    def before_attempt(self, optimizers: list[Optimizer]) -> None:
        for optimizer in optimizers:
            self.prepare(optimizer)
        self.optimizers, self.divergence = optimizers or self.optimizers, None
        self._learning_rate = learning_rate(optimizers)  # a scheduler is about to change it
        self._clipped_by = self.norm.take_clipping_factor()

    @uncompiled
    def after_attempt(self, result: StepResult) -> None:
        if self._clipped_by != 1:
            result = replace(result, grad_norm=(result.grad_norm or 0) * self._clipped_by)
        self.log(result, self._learning_rate)

    @uncompiled
    def after_divergence(self, error: DivergenceError) -> None:
        self.divergence = error
        if error.result is not None:
            self.log(error.result, math.nan)  # it is a skip, which records no learning rate

    def prepare(self, optimizer: Optimizer) -> None:
        """Apply the arm's format for Adam's moments, and record the optimizer's settings. Call this before a step."""
        self._take_initial_weights()
        if moments := self._settings.moments:
            if "moments" not in optimizer.defaults and moments != "fp32":
                raise InputError(f"optimizer.moments = {moments} needs fpharness.Adam as the script's optimizer.")
            for group in optimizer.param_groups:
                group["moments"] = moments
        self._evidence.note_optimizer(optimizer, grad_clip=self.wrapper.grad_clip)

    def check_for_divergence(self) -> DivergenceError | None:
        """Return the error that ended the last attempt, or one for weights that are no longer finite."""
        trained = ((name, param) for name, param in self._model.named_parameters() if param.requires_grad)
        if self.divergence is None and self.attempts.counts.update and (broken := non_finite(trained)):
            self.divergence = NaNError(f"These weights are infinite or NaN: {abridge(broken)}", broken)
        return self.divergence

    def second_moments(self) -> dict[Tensor, Tensor]:
        return second_moments({p: state for optimizer in self.optimizers for p, state in optimizer.state.items()})

    def _switch_idle_models(self) -> None:
        """Switch the precision of any other model that makes fewer updates than this one, such as a frozen encoder."""
        update, switch = self.attempts.counts.update, self._plan.switch
        for other in self._evidence.wrappers if switch and update >= switch.at else ():
            if other is not self.wrapper and other.skips.updates + 1 < update:
                other.set_updates(update)

    def log(self, result: StepResult, lr: float) -> None:
        if self._journal.closed:
            return
        if not self.attempts.counts.attempt:
            self._before_training()
            self.attempts.start(self._plan, current_world().size, target=self._settings.target)
        self.attempts.record(result, lr)
        self._evidence.after_attempt(result.applied, self._journal.models, self._journal.position[1])
        self._switch_idle_models()
        if self._trend.is_due(update := self.attempts.counts.update):
            with self._journal.pause(), self._evidence.pause():
                self._trend.take_snapshot(update)
