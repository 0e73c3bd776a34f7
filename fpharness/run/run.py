"""``Run``, the class with which a user's own training script writes a run folder."""

import atexit
import json
import math
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fpharness import opened_files
from fpharness.advice import limits
from fpharness.advice.losses import LossFunction
from fpharness.errors import InputError
from fpharness.machine import devices
from fpharness.machine.generators import seed_all
from fpharness.numerics.modes import FP32, OwnModes
from fpharness.numerics.plans import Layers, Plan
from fpharness.numerics.targets import find_target
from fpharness.numerics.tensors import device_of
from fpharness.precision.notices import notices, warn
from fpharness.precision.ranks import find_ddp
from fpharness.precision.scaler import LossScaler
from fpharness.precision.settings import PLAN_KEYS
from fpharness.precision.update import Wrapper
from fpharness.precision.wrappers import default_max_scale, wrap
from fpharness.run.advice import PlanAdvice, advise_on
from fpharness.run.alerts import SCRIPT_REMEDIES
from fpharness.run.ending import Ending, finish_what_was_left_open, status_after
from fpharness.run.evidence.recorder import EvidenceRecorder
from fpharness.run.files.events import Alert, Event, Figures, Validation
from fpharness.run.files.folder import RunFolder, fresh_path, locked
from fpharness.run.files.info import ARM_VARIABLE, FORMAT_VERSION, RunInfo, ScriptArm, ScriptSettings
from fpharness.run.files.summary import Fingerprints
from fpharness.run.fingerprints import fingerprint
from fpharness.run.journal import Journal, current_world
from fpharness.run.plain_loops import PlainLoops
from fpharness.run.tracker import Tracker
from fpharness.run.trend_probe import TrendProbe
from fpharness.run.validation import Validated, validate
from fpharness.torch_compat import uncompiled


def _show_alert(event: Event) -> None:
    if isinstance(event, Alert):
        notices.warning("%s", event.message)


class Run:
    """Records a training loop in a run folder. Use it in a ``with`` block, or call ``start``.

    Opening it seeds Python, NumPy and torch. Under ``fpharness compare``, the comparison replaces the folder, the
    modes, the layers, the switch and the seed that are given here, and also the target if it has one.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        precision: str = "fp32",
        backward: str | None = None,
        layers: Layers | None = None,
        modes: OwnModes | None = None,
        target: str | None = None,
        switch_at: int | None = None,
        switch_to: str | None = None,
        seed: int = 1,
    ) -> None:
        self._name = Path(getattr(sys.modules["__main__"], "__file__", None) or "script").name
        self._compared = ARM_VARIABLE in os.environ
        target = None if target is None else find_target(target).name
        self._other_plans: dict[str, Plan] = {}
        if self._compared:
            arm = ScriptArm.model_validate(json.loads(os.environ[ARM_VARIABLE]))
            out, self._settings = arm.out, arm.settings.model_copy(update={"target": arm.settings.target or target})
            for label, other in arm.others.items():
                self._other_plans[label] = other.model_copy(update={"target": other.target or target}).plan.lowest_phase
            for source in arm.sources:
                opened_files.note(source)
        else:
            if not (isinstance(seed, Integral) and 0 <= int(seed) < 2**63):
                raise InputError(f"seed takes a whole number from 0 up, not {seed!r}.")
            plan = Plan.parse(precision, layers, None, backward, modes).switching(switch_at, switch_to, None, modes)
            self._settings = ScriptSettings(
                seed=int(seed),
                precision=plan.mode.forward.name,
                backward=plan.mode.backward.name if plan.mode.pair else None,
                layers=plan.layer_modes,
                modes={name: dict(definition) for name, definition in plan.own_modes.items()},
                target=target,
                switch_at=plan.switch.at if plan.switch else None,
                switch_to=plan.switch.to.mode.name if plan.switch else None,
                scaler={},
            )
        self.plan = self._settings.plan
        # Keep all of the user's own modes, since ``advise`` may try one that the plan does not use.
        self._own_modes = {**(modes or {}), **self._settings.modes}
        self._named_folder = out is not None
        self._run = RunFolder(Path(out or fresh_path(f"{Path(self._name).stem}-{self.plan.mode.name}")).absolute())
        self._trackers: list[Tracker] = []
        self._figures: dict[str, float] = {}
        self._best, self._processes = math.inf, 1
        self._validated: int | None = None  # the update of the last validation
        self._to_score_again: Validated | None = None
        self._opened: Journal | None = None
        self._stack = ExitStack()

    @property
    def seed(self) -> int:
        return self._settings.seed

    @property
    def folder(self) -> Path:
        return self._run.path

    @property
    def _journal(self) -> Journal:
        if self._opened is None or self._opened.closed:
            raise InputError("This run is not open. Call run.start() first, or use `with fpharness.Run(...) as run:`.")
        return self._opened

    def start(self) -> Self:
        """Open the run. Unless ``finish`` is called, it ends when the process exits or another run opens."""
        if self._opened is None or self._opened.closed:
            self.__enter__()._ending.call_at_exit(self._finish, self._stack)
        return self

    def finish(self) -> None:
        """Write the summary and close the run. In a ``finally`` block, this records any exception being raised."""
        if self._opened is None:
            raise InputError("This run was never started. Call run.start() first.")
        self._finish(sys.exception())

    def __enter__(self) -> Self:
        if self._opened is not None and not self._opened.closed:
            return self
        finish_what_was_left_open()
        with ExitStack() as stack:
            if leads := current_world().leads:
                self._create_folder(stack)
            self._opened = stack.enter_context(Journal(SCRIPT_REMEDIES))
            if leads:
                self._opened.open(self._run)
                self._opened.listeners.append(_show_alert)
            self._evidence = EvidenceRecorder(self.plan)
            self._trend = TrendProbe(self._other_plans, self._evidence.wrappers, stack.enter_context(ExitStack()))
            stack.callback(opened_files.forget)
            stack.enter_context(opened_files.hearing_children())
            stack.callback(self._evidence.close)
            stack.callback(register_optimizer_step_pre_hook(self._before_step).remove)
            stack.callback(register_optimizer_step_post_hook(self._after_step).remove)
            self._plain = PlainLoops(self._opened, stack)
            self._ending = Ending(stack)
            self._stack = stack.pop_all()
        seed_all(self.seed)
        return self

    def _create_folder(self, stack: ExitStack) -> None:
        if self._run.info_path.exists():
            remedy = "Under compare, a script opens one Run." if self._compared else "Name another folder, or none."
            raise InputError(f"{self.folder} already holds a run. {remedy}")
        self._run.refuse_if_taken()
        stack.enter_context(locked(self.folder))
        nothing: dict[str, Any] = {"corpus": {}, "base_recipe": "", "recipe": ""}
        info = RunInfo(format_version=FORMAT_VERSION, name=self._name, script=self._settings, **nothing)
        info.write(self._run.info_path)

    def wrap(self, model: nn.Module, **options: Any) -> Wrapper:
        """Wrap the model in the run's precision, as ``fpharness.wrap`` does, and log each of its attempts."""
        journal, settings, world = self._journal, self._settings, current_world()
        if taken := options.keys() & {"precision", *PLAN_KEYS}:
            raise InputError(f"Give {min(taken)} to Run, and not to run.wrap, so that compare can choose it.")
        inner = model if (ddp := find_ddp(model)) is None else ddp.module
        inner = getattr(inner, "_orig_mod", inner)  # unwrap a compiled model, or every name would get a prefix
        plan = self.plan.within([name for name, _ in inner.named_modules(remove_duplicate=False)])
        if settings.scaler:
            cap = default_max_scale(plan, settings.scaler.get("init_scale", 0))
            options["scaler"] = LossScaler(**dict[str, Any](max_scale=cap) | settings.scaler)
        self._evidence.note_model(inner)
        tracker = Tracker(journal, self._evidence, self._trend, inner, plan, settings, self._check_layers)
        options |= {"layers": plan.layer_modes, "modes": plan.own_modes, "target": settings.target, "listener": tracker}
        if switch := plan.switch:
            options |= {
                "switch_at": switch.at,
                "switch_to": switch.to.mode.name,
                "switch_layers": switch.to.layer_modes,
            }
        tracker.attach(wrap(ddp or inner, plan.mode.name, **options), self._stack)
        self._trackers.append(tracker)
        self._plain.add(tracker, self._stack)
        self._evidence.wrappers.append(tracker.wrapper)
        self._processes = world.size
        if not self._named_folder:  # the default name has each process's own timestamp, so use the leader's
            self._run = RunFolder(world.on_leader(lambda: self.folder))
        journal.lap()
        return tracker.wrapper

    @uncompiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._evidence.before_step()
        self._plain.before_step(optimizer)

    @uncompiled
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._evidence.after_step(optimizer, self._journal.position[1] + 1)
        self._plain.after_step(optimizer)

    def _check_layers(self) -> None:
        """Refuse a pattern that matches no layer of any model. This must wait until all models are wrapped."""
        modules = (tracker.wrapper.model.named_modules(remove_duplicate=False) for tracker in self._trackers)
        if names := [name for each in modules for name, _ in each]:
            self.plan.fitted_to(names)

    def validate(self, losses: LossFunction, batches: Iterable[Any]) -> float:
        """Return the mean held-out loss, in ``eval()`` mode and without gradients. The verdict uses the last call.

        ``losses(batch)`` returns each example's loss, or a pair of sums and counts, or one mean.
        """
        journal, wrappers = self._journal, [tracker.wrapper for tracker in self._trackers]
        if not wrappers:
            raise InputError("No model is in the run's precision yet. Call run.wrap(model) before run.validate.")
        self._check_layers()
        also_in_fp32 = self._compared or self.plan.modes != [FP32]  # a comparison treats all of its arms alike
        with journal.pause(), self._evidence.pause():
            validated = validate(losses, batches, wrappers, also_in_fp32, world := current_world())
            self._evidence.note_validation(validated)
            self._to_score_again = validated
            if world.size > 1:  # score again now, because some processes may have exited by the end of the run
                self._score_again()
            found = validated.losses
            if journal.is_open:
                found.write(self._run.losses_path)
        if not validated.used_wrapped_model and self.plan.modes != [FP32]:
            warn(
                "The model that was validated is not in the run's precision. It may have been copied before run.wrap. "
                "The held-out loss therefore shows the cost of training in that precision, but not of inference in it."
            )
        mean = sum(found.own_precision) / sum(found.tokens)
        journal.write(Validation(mean, nll=math.nan, bleu=None, best=mean < self._best, epoch=None))
        self._best, self._validated = min(self._best, mean), journal.position[1]
        return mean

    def _score_again(self) -> None:
        """Score a few batches of the last validation again, with perturbed weights and in the other arms' precisions.

        A single process calls this only at the end of the run, as the script's loss function may have side effects.
        """
        validated, self._to_score_again = self._to_score_again, None
        if validated is not None:
            self._evidence.perturb(validated)
            self._trend.measure(validated, self._journal.position[1])

    def log(self, **figures: Any) -> None:
        """Log further numbers, such as an accuracy. The report shows the last value of each beside the loss."""
        try:
            values = {name: float(v.detach() if isinstance(v, torch.Tensor) else v) for name, v in figures.items()}
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"run.log takes single numbers, and {' or '.join(figures)} is not one.") from None
        self._journal.write(Figures(values))
        self._figures |= values

    def advise(
        self,
        losses: LossFunction,
        batches: Iterable[Any],
        *,
        loss_margin: float = limits.DEFAULT_LOSS_MARGIN,
        modes: Iterable[str] | None = None,
        horizon: int | None = None,
    ) -> PlanAdvice:
        """Return the cheapest plan that should train as well as FP32, judged on a few training batches.

        With ``horizon``, the plan is for a run of that many updates, and may also have a backward mode and a switch.
        """
        margin, horizon = limits.check_loss_margin(loss_margin), limits.check_horizon(horizon)
        target = self.plan.target
        names = modes.split(",") if isinstance(modes, str) else modes
        candidates = limits.modes_to_advise(names, self._own_modes, target, horizon)
        with self._journal.pause(), self._evidence.pause():
            return advise_on(self._run, self._trackers, losses, batches, margin, candidates, target, horizon)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._finish(error)

    def _finish(self, error: BaseException | None) -> None:
        if self._opened is None or self._opened.closed:
            return
        with self._stack:
            self._evidence.close()
            divergences = (tracker.check_for_divergence() for tracker in self._trackers)
            caught = next(filter(None, divergences), None) if error is None else None
            if error is None:
                self._journal.write_final_alerts()
            ending = status_after(caught if error is None else error)
            if ending["status"] == "finished":
                with self._journal.pause():
                    self._score_again()
            if self._journal.is_open:
                self._write_evidence()
                if self._trend.costs.by_arm:
                    self._trend.costs.write(self._run.format_costs_path)
                self._write_summary(ending)
                # Write the evidence again at exit. The script may yet rewrite a file that it has read, such as its log.
                if self._compared:
                    atexit.register(self._write_evidence)

    def _write_evidence(self) -> None:
        if self._run.info_path.exists():
            self._evidence.evidence().write(self._run.evidence_path)

    def _write_summary(self, ending: dict[str, Any]) -> None:
        models = [tracker.wrapper.model for tracker in self._trackers]
        params = [param for each in self._trackers for param in [*each.wrapper.parameters()] or each.first_parameters]
        device = device_of(models[0]) if models else torch.device("cpu")
        beginning = fingerprint([tracker.initial_weights for tracker in self._trackers])
        self._journal.write_summary(
            device,
            self._processes,
            **ending,
            weights_sha256=fingerprint(params) if ending["status"] == "finished" else None,
            test=None,
            val=None,
            recipe=self._name,
            precision=self.plan.mode.name,
            seed=self.seed,
            parameters=sum(param.numel() for param in params),
            peak_memory_bytes=devices.peak_memory(device),
            fingerprints=Fingerprints(initial_weights=beginning, first_batch=self._evidence.first_batch),
            figures=self._figures,
            validated_update=self._validated,
        )
