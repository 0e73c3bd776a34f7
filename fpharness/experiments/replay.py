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
from fpharness.run.checkpoints import Checkpoints, fitting
from fpharness.run.events import Event, Skip, Start, Step
from fpharness.run.folder import RunFolder
from fpharness.training.feed import MicroBatch, TrainingData
from fpharness.training.initial_weights import initial_model
from fpharness.training.request import corpus_of
from fpharness.training.stored.tokenizers import open_tokenizer
from fpharness.training.stored.trust import check_model_size, require_consent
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


def replay(
    run: RunFolder, observer: Observer, attempt: int | None, changes: Keys, device: str | None, trust_code: bool
) -> ReplayResult:
    """Diagnose ``attempt``: by default the one that diverged, or else the last skip, or else the last of all."""
    recipe = changed(run.recipe(), changes)
    require_consent(recipe, run, trust_code)
    check_model_size(recipe, run)
    checkpoints = Checkpoints(run, observer)
    failure = checkpoints.load(checkpoints.failure) if checkpoints.failure.exists() else None
    events = [event for event in run.events() if isinstance(event, Start | Step | Skip)]
    logged = {event.attempt: event for event in events if not isinstance(event, Start)}
    failed = failure.progress.attempt + 1 if failure else None
    last = max(failed or 0, len(logged))
    skips = [number for number, event in logged.items() if isinstance(event, Skip)]
    attempt = attempt or failed or max(skips, default=last)
    if not 1 <= attempt <= last:
        raise InputError(f"{run.path} has made {last} attempts, so there is no attempt {attempt} to replay.")

    starts = [event for event in events if isinstance(event, Start) and event.attempt <= attempt]
    if not starts or (attempt not in logged and attempt != failed):
        raise InputError(f"{run.events_path} is damaged, and lacks attempt {attempt}. Copy the run folder again.")

    start = starts[-1]
    replicas = 1 if recipe.parallel.strategy == "pipeline" else start.processes
    as_it_ran: Keys = {"precision.mode": start.precision, "train.accumulate": start.accumulate * replicas}
    as_it_ran |= {"precision.layers": None} | {LAYER + pattern: mode for pattern, mode in start.layer_modes.items()}
    recipe = changed(recipe, as_it_ran | {"parallel.strategy": "ddp", "train.probe_every": 0})
    corpus = corpus_of(run, recipe.data, observer)
    data = TrainingData(corpus, open_tokenizer(run, recipe), recipe, SILENT)
    strategy = _Examining(World(choose_device(device)), replicas)
    trainer = Trainer(recipe, data, strategy)
    if snapshot := failure if attempt == failed else next(checkpoints.good(before=attempt), None):
        with fitting(run.path):
            trainer.restore(snapshot)
    elif initial := initial_model(run, recipe, trust_code, observer):
        trainer.start_from(initial.weights_for(data.tokenizer))

    begun = trainer.progress.attempt
    for number in range(begun + 1, attempt + 1):
        if number in logged:
            trainer.wrapper.loss_scale = logged[number].loss_scale
        if number == attempt:
            strategy.findings, lines = [], data.lines_of(trainer.feed.at(trainer.progress.position).pairs)
        try:
            outcome: Event | None = next(iter(trainer.attempt()))
        except DivergenceError:
            outcome = None
        observer.progress("Repeating the attempts", number - begun, attempt - begun)
        if number < attempt and type(outcome) is not type(logged[number]):
            raise InputError(
                f"The replay parts from the log at attempt {number}: the run had other settings, processes or "
                f"hardware there. Replay attempt {number} or an earlier one, or one just after a checkpoint."
            )

        if (
            number == attempt - 1
            and isinstance(outcome, Step)
            and isinstance(original := logged[number], Step)
            and not isclose(outcome.loss, original.loss, rel_tol=1e-3)
        ):
            observer.note("The losses differ from the log's, so this is close to the attempt but not exactly it.")

    assert strategy.findings
    finding = strategy.findings[-1]
    return ReplayResult(
        attempt=attempt,
        precision=recipe.precision.mode,
        **asdict(finding),
        skipped_in_run=attempt in skips,
        lines=lines,
        resume_with=_remedy(finding, recipe) if attempt == failed else None,
    )
