"""Repeats one attempt of a run, to explain why it overflowed or underflowed.

A run is a function of its recipe and seed. So we load the last checkpoint before the attempt, train up to it with the
logged loss scales, and then run the attempt itself under ``Wrapper.diagnose``. The run's folder is not changed.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from math import isclose
from typing import Any

import torch
from torch.optim import Optimizer

from fpharness.errors import DivergenceError, InputError
from fpharness.json_record import JsonRecord, Number
from fpharness.machine.devices import choose_device
from fpharness.machine.generators import generators_kept
from fpharness.machine.world import World
from fpharness.numerics.modes import FP32
from fpharness.numerics.plans import Plan, layer_flags
from fpharness.observer import SILENT, Observer
from fpharness.precision.diagnostics.diagnosis import Diagnosis
from fpharness.precision.evaluation import total_of
from fpharness.precision.update import Wrapper
from fpharness.run.alerts import RECIPE_REMEDIES, LossCurve, describe_underflow
from fpharness.run.files.events import Event, Gradients, Skip, Start, Step
from fpharness.run.files.folder import RunFolder
from fpharness.translation.recipe.files import LAYER, Keys, changed
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.checkpoints import Checkpoints, Snapshot, fitting
from fpharness.translation.stored.opening import corpus_of
from fpharness.translation.stored.tokenizers import open_tokenizer
from fpharness.translation.stored.trust import trusted_recipe
from fpharness.translation.training.feed import MicroBatch, TrainingData
from fpharness.translation.training.initial_weights import restore_or_begin
from fpharness.translation.training.strategies import DataParallel
from fpharness.translation.training.trainer import Trainer


class ReplayResult(JsonRecord):
    attempt: int
    precision: str
    cause: str  # this field and the following ones, up to `layers`, come from a Diagnosis
    module: str | None
    direction: str | None
    loss_scale: Number
    explanation: str
    safe_scale: float | None
    layers: dict[str, str]
    skipped_in_run: bool
    lines: dict[str, list[int]]  # the line numbers of the batch's pairs, by file
    resume_with: str | None  # options for `train --resume`, if this attempt diverged


class _DiagnosingStrategy(DataParallel):
    """Diagnoses each forward and backward pass just before the trainer runs it, which covers SAM's second pass too."""

    def __init__(self, world: World, replicas: int) -> None:
        super().__init__(world)
        self.findings: list[Diagnosis] | None = None  # None until the attempt that is to be diagnosed
        self.loss_in_fp32 = 0.0
        self._replicas = replicas

    def backward(self, wrapper: Wrapper, optimizer: Optimizer, parts: list[MicroBatch]) -> None:
        for part in parts:
            wrapper.step(partial(self._diagnose, wrapper, partial(part.losses, wrapper.model)), optimizer, update=False)

    def _diagnose(self, wrapper: Wrapper, closure: Callable[[], Any]) -> Any:
        if self.findings is not None and all(finding.cause == "none" for finding in self.findings):
            # In the real run, each of N replicas backpropagated N times its share of the loss.
            scaled_up = lambda: {name: loss * self._replicas for name, loss in closure().items()}  # noqa: E731
            self.findings.append(wrapper.diagnose(scaled_up))
        if self.findings is not None:
            with torch.no_grad(), generators_kept(), wrapper.following(Plan(FP32)):
                self.loss_in_fp32 += float(total_of(closure()))
        return closure()


def _remedy(finding: Diagnosis, recipe: Recipe) -> str | None:
    """Return the options with which a diverged run can be resumed."""
    mode = recipe.precision.plan.mode
    if finding.cause == "activation_range":
        safer = "fp32" if not mode.scaled else "amp-bf16" if mode.autocast else "bf16"
        return layer_flags(finding.layers) or f"--precision {safer}"
    if finding.safe_scale is not None:
        floor = " --set precision.min_scale=1e-4" if recipe.precision.min_scale > 1e-4 else ""
        return f"--set precision.policy=dynamic --set precision.init_scale={finding.safe_scale:.4g}{floor}"
    return f"--set optimizer.lr={min(recipe.optimizer.lr / 4, 0.01):g}"


class _Log:
    """A run's logged attempts. An attempt that diverged may have no event, so the failure checkpoint identifies it."""

    def __init__(self, run: RunFolder, failure: Snapshot | None) -> None:
        self._run = run
        events = [event for event in run.events() if isinstance(event, Start | Step | Skip)]
        self._starts = [event for event in events if isinstance(event, Start)]
        self.attempts = {event.attempt: event for event in events if not isinstance(event, Start)}
        self.skips = [number for number, event in self.attempts.items() if isinstance(event, Skip)]
        self.failed = failure.progress.attempt + 1 if failure else None

    def choose(self, attempt: int | None) -> int:
        last = max(self.failed or 0, len(self.attempts))
        attempt = attempt or self.failed or max(self.skips, default=last)
        if not 1 <= attempt <= last:
            raise InputError(f"{self._run.path} has made {last} attempts, so there is no attempt {attempt} to replay.")
        return attempt

    def curve_before(self, attempt: int) -> LossCurve:
        curve = LossCurve()
        for number, event in self.attempts.items():
            if number < attempt and isinstance(event, Step):
                curve.add(event.loss)
        return curve

    def start_before(self, attempt: int) -> Start:
        starts = [event for event in self._starts if event.attempt <= attempt]
        if not starts or (attempt not in self.attempts and attempt != self.failed):
            raise InputError(
                f"{self._run.events_path} is damaged, and lacks attempt {attempt}. Copy the run folder again."
            )
        return starts[-1]


def _as_it_ran(recipe: Recipe, start: Start, replicas: int) -> Recipe:
    """Return the recipe with the settings that ``start`` logged, adapted to a single process.

    Each data-parallel replica of the original run becomes a micro-batch.
    """
    keys: Keys = {"precision.mode": start.precision, "train.accumulate": (start.accumulate or 1) * replicas}
    keys |= {"precision.target": start.target, "precision.backward": None}
    keys |= {"precision.layers": None} | {LAYER + pattern: mode for pattern, mode in start.layer_modes.items()}
    return changed(recipe, keys | {"parallel.strategy": "ddp", "train.probe_every": 0})


def _attempt(trainer: Trainer, logged: Step | Skip | None) -> list[Event]:
    if logged is not None:
        trainer.wrapper.loss_scale = logged.loss_scale
    events: list[Event] = []
    trainer.journal.listeners = [events.append]
    with suppress(DivergenceError):
        trainer.attempt()
    return events


def _repeat_until(attempt: int, trainer: Trainer, log: _Log, observer: Observer) -> None:
    """Repeat the attempts from the trainer's checkpoint up to, but not including, ``attempt``."""
    begun = trainer.progress.attempt
    outcome = logged = None
    for number in range(begun + 1, attempt):
        logged = log.attempts[number]
        outcome = next(iter(_attempt(trainer, logged)), None)
        observer.progress("Repeating the attempts", number - begun, attempt - 1 - begun)
        if type(outcome) is not type(logged):
            raise InputError(
                f"The replay differs from the log at attempt {number}: the run had other settings, processes or "
                f"hardware there. Replay attempt {number} or an earlier one, or one just after a checkpoint."
            )
    if isinstance(outcome, Step) and isinstance(logged, Step) and not isclose(outcome.loss, logged.loss, rel_tol=1e-3):
        observer.note("The losses differ from the log's, so this replay is close to the original but not exact.")


def _find_root_cause(finding: Diagnosis, curve: LossCurve, loss_in_fp32: float, probe: Gradients | None) -> Diagnosis:
    """Revise a diagnosis if the loss had exploded before the overflow, or if the gradients underflow instead."""
    if finding.cause == "activation_range" and curve.was_exploding(loss_in_fp32):
        text = (
            f"The loss had exploded before anything overflowed: even in FP32 it is {loss_in_fp32:.3g} here, up from "
            f"{curve.lowest:.3g}. Precision is not the cause. {RECIPE_REMEDIES.exploded}"
        )
        return replace(finding, cause="loss_exploded", explanation=text, layers={})
    if finding.cause == "none" and probe and (found := describe_underflow(probe)):
        return replace(finding, cause="underflow", explanation=f"{found} {RECIPE_REMEDIES.underflow}")
    return finding


def replay(
    run: RunFolder, observer: Observer, attempt: int | None, changes: Keys, device: str | None, trust_code: bool
) -> ReplayResult:
    """Diagnose ``attempt``: by default the one that diverged, or else the last skip, or else the last attempt."""
    recipe = trusted_recipe(run, changes, trust_code)
    checkpoints = Checkpoints(run, observer)
    failure = checkpoints.load(checkpoints.failure) if checkpoints.failure.exists() else None
    log = _Log(run, failure)
    attempt = log.choose(attempt)
    start = log.start_before(attempt)
    replicas = 1 if recipe.parallel.strategy == "pipeline" else start.processes
    recipe = _as_it_ran(recipe, start, replicas)

    data = TrainingData(corpus_of(run, recipe.data, observer), open_tokenizer(run, recipe), recipe, SILENT)
    strategy = _DiagnosingStrategy(World(choose_device(device)), replicas)
    trainer = Trainer(recipe, data, strategy)
    snapshot = failure if attempt == log.failed else next(checkpoints.good(before=attempt), None)
    with fitting(run.path):
        restore_or_begin(trainer, run, snapshot, trust_code, observer)
    _repeat_until(attempt, trainer, log, observer)

    work, strategy.findings = trainer.feed.at(trainer.progress.position), []
    trainer.attempts.probe_every = 1
    events = _attempt(trainer, log.attempts.get(attempt))
    probe = next((event for event in events if isinstance(event, Gradients)), None)
    loss = strategy.loss_in_fp32 * work.per_target_token / (2 if recipe.optimizer.sam_rho else 1)
    finding = _find_root_cause(strategy.findings[-1], log.curve_before(attempt), loss, probe)
    return ReplayResult(
        attempt=attempt,
        precision=recipe.precision.plan.mode.name,
        **asdict(finding),
        skipped_in_run=attempt in log.skips,
        lines=data.corpus.train.lines_of(work.pairs),
        resume_with=_remedy(finding, recipe) if attempt == log.failed else None,
    )
