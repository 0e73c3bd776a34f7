"""Turning one wrapped model's attempts into events."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fpharness.errors import DivergenceError, InputError, NaNError, abridge
from fpharness.kernels.backends.hardware import native_quantized_modes
from fpharness.numerics.plans import Plan
from fpharness.numerics.tensors import device_of, local, non_finite, nudged
from fpharness.optim.adam_state import second_moments
from fpharness.precision.diagnostics.probe import Probe
from fpharness.precision.listener import Listener
from fpharness.precision.notices import notices
from fpharness.precision.planning import layer_plans
from fpharness.precision.skips import StepResult
from fpharness.precision.update import Wrapper
from fpharness.run.alerts import SCRIPT_REMEDIES, Watch
from fpharness.run.evidence.batches import tensors_in
from fpharness.run.evidence.recorder import EvidenceRecorder
from fpharness.run.files.events import Alert, Event, Gradients, Scale, Skip, Start, Step
from fpharness.run.files.info import ScriptSettings
from fpharness.run.fingerprints import fingerprint
from fpharness.run.journal import Journal, current_world
from fpharness.run.unclipped_norm import UnclippedNorm

PROBE_EVERY = 200  # updates
_ADVERSARIES = 10  # times the room for a loss to rise in, where several models learn


def learning_rate(optimizers: list[Optimizer]) -> float:
    rate = optimizers[0].param_groups[0].get("lr") if optimizers else None
    return math.nan if rate is None else float(rate)


class Tracker(Listener):
    wrapper: Wrapper  # which is built around it
    norm: UnclippedNorm

    def __init__(
        self, journal: Journal, evidence: EvidenceRecorder, model: nn.Module, plan: Plan, settings: ScriptSettings
    ) -> None:
        self._settings, self._evidence = settings, evidence
        self.initial_weights: str | None = None
        self._journal, self._model, self.plan = journal, model, plan
        self.first_parameters = list(model.parameters())  # quantizing it for inference may leave it none
        self.attempts = self.updates = 0
        self.passes_gradients_on = False  # the model is frozen and something before it learns, as in prompt tuning
        self.divergence: DivergenceError | None = None  # if the last attempt ended so
        self.optimizers: list[Optimizer] = []  # of the last attempt
        self._watch = Watch(SCRIPT_REMEDIES)
        self._probe: Probe | None = None
        self._probed = False
        self._probing = ExitStack()
        self._number = 0

    @contextmanager
    def attached_to(self, wrapper: Wrapper) -> Iterator[None]:
        self.wrapper, self.norm = wrapper, UnclippedNorm(wrapper)
        with self.norm.watching():
            try:
                yield
            finally:
                self._stop_probing()

    def _begin(self) -> None:
        """As training does, since a script may load its weights after wrapping."""
        if self.initial_weights is None:
            weights = [param.data for param in self._model.parameters()]
            self.initial_weights = fingerprint([fingerprint(local(weight).signbit()) for weight in weights])
            for weight in weights if (size := self._settings.nudge) else ():
                weight.copy_(nudged(weight, size or 0, self._settings.seed))

    def around_pass(self, inputs: Any) -> AbstractContextManager[Any]:
        journal = self._journal
        if journal.paused or journal.closed:
            return nullcontext()
        if torch.is_grad_enabled():
            self._begin()
        self._evidence.note_pass(inputs)
        if not torch.is_grad_enabled():
            return nullcontext()
        frozen = not any(param.requires_grad for param in self.first_parameters)
        self.passes_gradients_on = frozen and any(tensor.requires_grad for tensor in tensors_in(inputs))
        if journal.first_batch is None and inputs is not None:
            journal.first_batch = fingerprint(inputs)
        if not journal.leads or (self._probed and (self.updates + 1) % PROBE_EVERY):
            return nullcontext()
        if self._probe is None:
            self._probe = Probe()
            self._probing.enter_context(self._probe.watching_weights(self._model))
        return self._probe.watching_outputs(self._model)

    @torch.compiler.disable
    def before_attempt(self, optimizers: list[Optimizer]) -> None:
        for optimizer in optimizers:
            self.prepare(optimizer)
        self.optimizers, self.divergence = optimizers or self.optimizers, None
        self._learning_rate = learning_rate(optimizers)  # a scheduler is about to change it
        self._clipped_by = self.norm.take_clipping_factor()

    @torch.compiler.disable
    def after_attempt(self, result: StepResult) -> None:
        if self._clipped_by != 1:
            result = replace(result, grad_norm=(result.grad_norm or 0) * self._clipped_by)
        self.log(result, self._learning_rate)

    @torch.compiler.disable
    def after_divergence(self, error: DivergenceError) -> None:
        self.divergence = error
        if error.result is not None:
            self.log(error.result, math.nan)  # it is a skip, which records no learning rate

    def prepare(self, optimizer: Optimizer) -> None:
        """Call this before the optimizer steps."""
        self._begin()
        if moments := self._settings.moments:
            if "moments" not in optimizer.defaults and moments != "fp32":
                raise InputError(f"optimizer.moments = {moments} needs fpharness.Adam as the script's optimizer.")
            for group in optimizer.param_groups:
                group["moments"] = moments
        self._evidence.note_optimizer(optimizer, grad_clip=self.wrapper.grad_clip)

    def check_for_divergence(self) -> DivergenceError | None:
        """Return the error that ended the last attempt, or one for weights that are no longer finite."""
        trained = ((name, param) for name, param in self._model.named_parameters() if param.requires_grad)
        if self.divergence is None and self.updates and (broken := non_finite(trained)):
            self.divergence = NaNError(f"These weights are infinite or NaN: {abridge(broken)}", broken)
        return self.divergence

    def second_moments(self) -> dict[Tensor, Tensor]:
        return second_moments({p: state for optimizer in self.optimizers for p, state in optimizer.state.items()})

    def _stop_probing(self) -> None:
        self._probing.close()
        self._probe = None

    def log(self, result: StepResult, rate: float) -> None:
        if self._journal.closed:
            return
        if not self.attempts:
            self._number = self._journal.enrol()
        self._watch.curve.tolerance = _ADVERSARIES if self._journal.models > 1 else 1
        self.attempts += 1
        place = {"attempt": self.attempts, "update": self.updates + 1, "model": self._number}
        for event in self._events_of(result, rate, place):
            self._journal.write(event)
            self._raise(self._watch.alerts_after(event))
        self.updates += result.applied
        self._probed |= result.applied and self._probe is not None
        self._stop_probing()
        self._evidence.after_attempt(result.applied, self._journal.models)

    def conclude(self) -> None:
        self._raise(replace(alert, attempt=self.attempts, update=self.updates) for alert in self._watch.alerts_at_end())

    def _raise(self, alerts: Iterable[Alert]) -> None:
        for alert in alerts if self._journal.leads else ():
            self._journal.write(replace(alert, model=self._number))
            notices.warning("%s", alert.message)

    def _events_of(self, result: StepResult, rate: float, place: dict[str, Any]) -> Iterator[Event]:
        seconds = self._journal.lap()
        if self.attempts == 1:
            yield self._start(place)
        if result.applied:
            yield Step(
                loss=math.nan if result.loss is None else result.loss,
                lr=rate,
                grad_norm=math.nan if result.grad_norm is None else result.grad_norm,
                loss_scale=result.loss_scale,
                streak=self.wrapper.scaler.streak,
                tokens=0,
                seconds=seconds,
                epoch=None,
                weight_norm=None,
                loss_norms=result.loss_norms,
                **place,
            )
        else:
            yield Skip(
                reason=str(result.reason),
                parameters=result.parameters,
                loss_scale=result.loss_scale,
                new_scale=result.new_scale,
                lines={},
                tokens_lost=0,
                retry=False,
                calibrating=self.plan.scaled and result.reason == "gradient" and not self.updates,
                seconds=seconds,
                **place,
            )
        if result.new_scale != result.loss_scale:
            yield Scale(result.loss_scale, result.new_scale, **place)
        if self._probe and result.applied:
            yield Gradients(result.loss_scale, self._probe.layers(), self._probe.flushed, **place)

    def _start(self, place: dict[str, Any]) -> Start:
        device, narrow = device_of(self._model), {mode.name for mode in self.plan.modes if mode.operands}
        return Start(
            precision=self.plan.mode.name,
            layer_modes={pattern: mode.name for pattern, mode in self.plan.layers},
            target=self._settings.target,
            layer_plans=layer_plans(self._model, self.wrapper.plan),
            emulated=sorted(narrow.difference(native_quantized_modes(device))),
            device=str(device),
            processes=current_world().size,
            accumulate=None,
            parameters=sum(param.numel() for param in self._model.parameters()),
            planned_updates=None,
            batches_per_epoch=None,
            skipped_before=0,
            **place,
        )
