"""Counting one model's attempts, probing its gradients, and turning each result into events.

An attempt is one try at an update. It ends as an update, or as a skip if something overflowed.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from fpharness.kernels.backends.hardware import native_quantized_modes
from fpharness.numerics.plans import LayerPlan, Plan
from fpharness.numerics.tensors import device_of
from fpharness.precision.diagnostics.probe import Probe
from fpharness.precision.planning import layer_plans
from fpharness.precision.skips import StepResult
from fpharness.precision.update import Wrapper
from fpharness.run.files.events import Counts, Event, Gradients, Scale, Skip, Start, Step, Switch
from fpharness.run.journal import Journal


class AttemptLog:
    """Logs one model's attempts. It probes the gradients in the first update, and in every ``probe_every``-th.

    ``probe_every=0`` turns probing off. If this process holds only a part of the model, ``gather`` merges its per-layer
    results with those of the other processes.
    """

    def __init__(
        self,
        journal: Journal,
        wrapper: Wrapper,
        probe_every: int,
        gather: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> None:
        self._journal, self._wrapper, self._gather = journal, wrapper, gather
        self.probe_every = probe_every
        self.counts = Counts()
        self._model: int | None = None  # the index of this model, since a run may train several
        self._probe: Probe | None = None
        self._probing = ExitStack()
        self._has_probed = False

    def continue_from(self, counts: Counts) -> None:
        """Resume from the counts in a checkpoint. ``counts`` is updated in place from now on."""
        self.counts, self._has_probed = counts, counts.update > 0
        self._journal.position = counts.attempt, counts.update

    def _stamp(self) -> dict[str, Any]:
        """Return the fields that all events of the current attempt share."""
        journal, counts = self._journal, self.counts
        if self._model is None:
            self._model, journal.models = journal.models, journal.models + 1
        place = {"attempt": counts.attempt + 1, "update": counts.update + 1}
        return place | {"model": self._model, "elapsed": journal.elapsed()}

    def start(self, plan: Plan, processes: int, phases: list[dict[str, LayerPlan]] | None = None, **known: Any) -> None:
        """Log that this process starts to train. ``known`` overrides fields of the ``Start`` event."""
        model = self._wrapper.model
        device, quantized = device_of(model), {mode.name for mode in plan.modes if mode.operands}
        phases = phases or layer_plans(model, self._wrapper.whole_plan)
        fields: dict[str, Any] = {
            "precision": plan.mode.name,
            "layer_modes": plan.layer_modes,
            "switch_at": plan.switch and plan.switch.at,
            "target": plan.target.name if plan.target else None,
            "switch_fraction": plan.switch and plan.switch.fraction,
            "layer_plans": phases[0],
            "later_layer_plans": phases[1] if phases[1:] else {},
            "emulated": sorted(quantized.difference(native_quantized_modes(device))),
            "device": str(device),
            "processes": processes,
            "parameters": sum(param.numel() for param in model.parameters()),
            "skipped_before": self.counts.attempt - self.counts.update,
            **dict.fromkeys(("accumulate", "planned_updates", "batches_per_epoch")),
        }
        self._journal.append(Start(**fields | known, **self._stamp()))
        # The run resumes after its switch, so log the switch here.
        if (switch := self._wrapper.whole_plan.switch) and 0 < switch.at <= self.counts.update:
            stamp = self._stamp() | {"update": self.counts.update}
            self._journal.append(Switch(switch.to.mode.name, switch.to.layer_modes, **stamp))

    def probing(self) -> AbstractContextManager[Any]:
        """Return the context for a forward pass. If a probe is due, watch the gradients until ``record`` is called."""
        every = self.probe_every
        if not every or (self._has_probed and (self.counts.update + 1) % every):
            return nullcontext()
        if self._probe is None:
            self._probe = Probe()
            self._probing.enter_context(self._probe.watching_weights(self._wrapper.model))
        return self._probe.watching_outputs(self._wrapper.model)

    def stop_probing(self) -> None:
        self._probing.close()
        self._probe = None

    def record(
        self,
        result: StepResult,
        learning_rate: float,
        *,
        tokens: int = 0,
        epoch: float | None = None,
        weight_norm: float | None = None,
        lines: dict[str, list[int]] | None = None,
        retry: bool = False,
    ) -> Step | Skip:
        """Count an attempt and log its events. Only the translation trainer passes the keyword arguments."""
        journal, counts, wrapper = self._journal, self.counts, self._wrapper
        stamp, seconds = self._stamp(), journal.lap()
        outcome: Step | Skip
        if result.applied:
            outcome = Step(
                loss=math.nan if result.loss is None else result.loss,
                lr=learning_rate,
                grad_norm=math.nan if result.grad_norm is None else result.grad_norm,
                loss_scale=result.loss_scale,
                streak=wrapper.scaler.streak,
                tokens=tokens,
                seconds=seconds,
                epoch=epoch,
                weight_norm=weight_norm,
                loss_norms=result.loss_norms,
                **stamp,
            )
        else:
            outcome = Skip(
                reason=str(result.reason),
                parameters=result.parameters,
                loss_scale=result.loss_scale,
                new_scale=result.new_scale,
                lines=lines or {},
                tokens_lost=0 if retry else tokens,
                retry=retry,
                calibrating=lower_scale_may_help(wrapper, result) and not counts.update,
                seconds=seconds,
                **stamp,
            )
        events: list[Event] = [outcome]
        if result.new_scale != result.loss_scale:
            events.append(Scale(result.loss_scale, result.new_scale, **stamp))
        if self._probe is not None:
            if result.applied:
                layers, self._has_probed = self._gather(self._probe.layers()), True
                events.append(Gradients(result.loss_scale, layers, self._probe.flushed, **stamp))
            self.stop_probing()
        if (switch := wrapper.whole_plan.switch) and result.applied and counts.update + 1 == switch.at:
            events.append(Switch(switch.to.mode.name, switch.to.layer_modes, **stamp))
        counts.attempt += 1
        counts.update += result.applied
        journal.position = max(journal.position, (counts.attempt, counts.update))
        for event in events:
            journal.append(event)
        return outcome


def lower_scale_may_help(wrapper: Wrapper, result: StepResult) -> bool:
    """Return True if only the gradients overflowed, under a loss scale that can back off."""
    return result.reason == "gradient" and wrapper.plan.scaled and wrapper.scaler.policy != "static"
