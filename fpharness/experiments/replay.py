"""Repeating one attempt of a run, to say why it overflowed."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from math import isclose
from typing import Any

from torch.optim import Optimizer

from fpharness.errors import DivergenceError, InputError
from fpharness.json_record import JsonRecord, Number
from fpharness.machine.devices import choose_device
from fpharness.machine.world import World
from fpharness.numerics.plans import layer_flags
from fpharness.observer import SILENT, Observer
from fpharness.precision.diagnostics.diagnosis import Diagnosis
from fpharness.precision.update import Wrapper
from fpharness.recipe.files import LAYER, Keys, changed
from fpharness.recipe.schema import Recipe
from fpharness.run.checkpoints import Checkpoints, Snapshot, fitting
from fpharness.run.events import Event, Skip, Start, Step
from fpharness.run.folder import RunFolder
from fpharness.training.feed import MicroBatch, TrainingData
from fpharness.training.initial_weights import initial_model
from fpharness.training.stored.opening import corpus_of
from fpharness.training.stored.tokenizers import open_tokenizer
from fpharness.training.stored.trust import trusted_recipe
from fpharness.training.strategies import DataParallel
from fpharness.training.trainer import Trainer


class ReplayResult(JsonRecord):
    attempt: int
    precision: str
    cause: str  # from here to layers, the fields of a Diagnosis
    module: str | None
    direction: str | None
    loss_scale: Number
    explanation: str
    safe_scale: float | None
    layers: dict[str, str]
    skipped_in_run: bool
    lines: dict[str, list[int]]  # of the batch, by file
    resume_with: str | None  # options for `train --resume`, if this attempt diverged


class _Examining(DataParallel):
    """Diagnoses each evaluation as the real attempt makes it, so that SAM's second one is covered too."""

    def __init__(self, world: World, replicas: int) -> None:
        super().__init__(world)
        self.findings: list[Diagnosis] | None = None
        self._replicas = replicas

    def backward(self, wrapper: Wrapper, optimizer: Optimizer, parts: list[MicroBatch]) -> None:
        for part in parts:
            wrapper.step(partial(self._examine, wrapper, partial(part.losses, wrapper.model)), optimizer, update=False)

    def _examine(self, wrapper: Wrapper, closure: Callable[[], Any]) -> Any:
        if self.findings is not None and all(finding.cause == "none" for finding in self.findings):
            # Each of N replicas backpropagated N times its share of the loss.
            scaled_up = lambda: {name: loss * self._replicas for name, loss in closure().items()}  # noqa: E731
            self.findings.append(wrapper.diagnose(scaled_up))
        return closure()


def _remedy(finding: Diagnosis, recipe: Recipe) -> str | None:
    """The options with which a diverged run can go on."""
    mode = recipe.precision.plan.mode
    if finding.cause == "activation_range":
        wider = "fp32" if not mode.scaled else "amp-bf16" if mode.autocast else "bf16"
        return layer_flags(finding.layers) or f"--precision {wider}"
    if finding.safe_scale is not None:
        floor = " --set precision.min_scale=1e-4" * (recipe.precision.min_scale > 1e-4)
        return f"--set precision.policy=dynamic --set precision.init_scale={finding.safe_scale:.4g}{floor}"
    return f"--set optimizer.lr={min(recipe.optimizer.lr / 4, 0.01):g}"


class _Log:
    """A run's attempts. The one that diverged has a checkpoint from just before it, and may have no event."""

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

    def start_before(self, attempt: int) -> Start:
        starts = [event for event in self._starts if event.attempt <= attempt]
        if not starts or (attempt not in self.attempts and attempt != self.failed):
            raise InputError(
                f"{self._run.events_path} is damaged, and lacks attempt {attempt}. Copy the run folder again."
            )
        return starts[-1]


def _as_it_ran(recipe: Recipe, start: Start, replicas: int) -> Recipe:
    """In one process, whose micro-batches stand for the replicas."""
    keys: Keys = {"precision.mode": start.precision, "train.accumulate": (start.accumulate or 1) * replicas}
    keys |= {"precision.layers": None} | {LAYER + pattern: mode for pattern, mode in start.layer_modes.items()}
    return changed(recipe, keys | {"parallel.strategy": "ddp", "train.probe_every": 0})


def _attempt(trainer: Trainer, logged: Step | Skip | None) -> Event | None:
    if logged is not None:
        trainer.wrapper.loss_scale = logged.loss_scale
    try:
        return next(iter(trainer.attempt()))
    except DivergenceError:
        return None


def _repeat_until(attempt: int, trainer: Trainer, log: _Log, observer: Observer) -> None:
    """The attempts between the trainer's checkpoint and this one."""
    begun = trainer.progress.attempt
    outcome = logged = None
    for number in range(begun + 1, attempt):
        logged = log.attempts[number]
        outcome = _attempt(trainer, logged)
        observer.progress("Repeating the attempts", number - begun, attempt - 1 - begun)
        if type(outcome) is not type(logged):
            raise InputError(
                f"The replay parts from the log at attempt {number}: the run had other settings, processes or "
                f"hardware there. Replay attempt {number} or an earlier one, or one just after a checkpoint."
            )
    if isinstance(outcome, Step) and isinstance(logged, Step) and not isclose(outcome.loss, logged.loss, rel_tol=1e-3):
        observer.note("The losses differ from the log's, so this is close to the attempt but not exactly it.")


def replay(
    run: RunFolder, observer: Observer, attempt: int | None, changes: Keys, device: str | None, trust_code: bool
) -> ReplayResult:
    """Diagnose ``attempt``: by default the one that diverged, or else the last skip, or else the last of all."""
    recipe = trusted_recipe(run, changes, trust_code)
    checkpoints = Checkpoints(run, observer)
    failure = checkpoints.load(checkpoints.failure) if checkpoints.failure.exists() else None
    log = _Log(run, failure)
    attempt = log.choose(attempt)
    start = log.start_before(attempt)
    replicas = 1 if recipe.parallel.strategy == "pipeline" else start.processes
    recipe = _as_it_ran(recipe, start, replicas)

    data = TrainingData(corpus_of(run, recipe.data, observer), open_tokenizer(run, recipe), recipe, SILENT)
    strategy = _Examining(World(choose_device(device)), replicas)
    trainer = Trainer(recipe, data, strategy)
    if snapshot := failure if attempt == log.failed else next(checkpoints.good(before=attempt), None):
        with fitting(run.path):
            trainer.restore(snapshot)
    elif initial := initial_model(run, recipe, trust_code, observer):
        trainer.start_from(initial.weights_for(data.tokenizer))
    _repeat_until(attempt, trainer, log, observer)

    lines = data.lines_of(trainer.feed.at(trainer.progress.position).pairs)
    strategy.findings = []
    _attempt(trainer, log.attempts.get(attempt))
    finding = strategy.findings[-1]
    return ReplayResult(
        attempt=attempt,
        precision=recipe.precision.mode,
        **asdict(finding),
        skipped_in_run=attempt in log.skips,
        lines=lines,
        resume_with=_remedy(finding, recipe) if attempt == log.failed else None,
    )
