"""A run as a report sees it, read from its folder alone, whether or not it has finished."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.results.history import HistoryBuilder
from fpharness.compare.results.pairing import CONTROL, Setup
from fpharness.compare.verdicts.bleu import sentence_counts
from fpharness.numerics.histogram import LayerGradients
from fpharness.run.files.events import Alert, Event, Figures, Gradients, Notice, Skip, Start, Step, Validation
from fpharness.run.files.evidence import Evidence, ScriptEvidence
from fpharness.run.files.example_losses import FOLDER, ExampleLosses, kept_in
from fpharness.run.files.folder import RunFolder
from fpharness.run.files.summary import summarize_log

WARM_UP_UPDATES = 10  # left out of speeds: caches and kernels are still being set up
SKIPS_DETAILED = 10


@dataclass(frozen=True)
class Scoring:
    """How a run that translates was scored. Its files are read only on demand."""

    bleu_tokenizer: str
    tokenization: Callable[[], object]  # equal for two runs whose losses are over the same tokens
    doubts: Callable[[], list[str]]


class Place(NamedTuple):
    attempt: int
    update: int


class RunRecord:
    """It reads the log once, and keeps three numbers for each skip and nothing else that grows with it."""

    def __init__(self, run: RunFolder, setup: Setup, scoring: Scoring | None = None) -> None:
        self.run, self.setup, self.scoring = run, setup, scoring
        self.builder = HistoryBuilder()
        self.first_skips: list[Skip] = []
        self.probed_layers: dict[str, LayerGradients] = {}  # at the last probe
        self.alerts: dict[str, Alert] = {}  # the first of each kind
        self.validations: list[tuple[int, float]] = []  # updates, and losses
        self.start: Start | None = None  # the last, of its first model
        self.scored_at: Place | None = None  # its last validation
        self.notices: dict[str, str] = {}  # the kind of each, by its message
        self.figures: dict[str, float] = {}
        self.least_headroom: dict[str, float] = {}  # by layer, over all probes
        self.planned_updates = self.processes = self.models = 1
        self._first_steps: list[Step] = []
        self.elapsed = self._others_seconds = 0.0
        self.summary = run.summary()  # None while it is unfinished
        logged = summarize_log(self._noted(run.events()))
        self.metrics = self.summary or logged
        self.history = self.builder.history()
        self.scores = self.summary.scores_on(run.final_split) if self.summary else None

    def _noted(self, events: Iterator[Event]) -> Iterator[Event]:
        for event in events:
            match event:
                case Step() if event.model:  # the curves are the first model's
                    self._others_seconds += event.seconds
                case Step():
                    self._note_step(event)
                case Skip():
                    self.builder.skip(event)
                    self.first_skips += [event] * (len(self.first_skips) < SKIPS_DETAILED)
                case Gradients():
                    self._note_probe(event)
                case Start():
                    self.planned_updates = max(self.planned_updates, event.planned_updates or 0)
                    self.start = self.start if event.model else event
                    self.processes, self.models = event.processes, max(self.models, event.model + 1)
                case Alert():
                    self.alerts.setdefault(event.kind, event)
                case Validation():
                    self.validations.append((event.update, event.loss))
                    self.scored_at = Place(event.attempt, event.update)
                case Notice():
                    self.notices[event.message] = event.kind
                case Figures():
                    self.figures |= event.values
            self.elapsed = event.elapsed
            yield event

    def _note_step(self, step: Step) -> None:
        if self.setup.is_script:  # its unit of work is the update
            step, self._others_seconds = replace(step, tokens=1, seconds=step.seconds + self._others_seconds), 0.0
            self.planned_updates = step.update
        self.builder.step(step)
        if len(self._first_steps) < WARM_UP_UPDATES:
            self._first_steps.append(step)

    def _note_probe(self, probe: Gradients) -> None:
        self.probed_layers |= probe.named_layers()
        for name, layer in probe.named_layers().items():
            for headroom in (h.headroom for h in layer.histograms() if h.headroom is not None):
                self.least_headroom[name] = min(headroom, self.least_headroom.get(name, math.inf))

    @property
    def name(self) -> str:
        return self.run.path.resolve().name

    @property
    def in_comparison(self) -> bool:
        return ComparisonFolder(self.run.path.resolve().parent).plan_path.exists()

    @cached_property
    def evidence(self) -> Evidence | None:
        return self.run.evidence()

    @property
    def script(self) -> ScriptEvidence | None:
        return self.evidence.script if self.evidence else None

    @property
    def optimizers(self) -> list[dict[str, str]]:
        return self.script.optimizers if self.script else []

    @cached_property
    def learning_rates(self) -> np.ndarray:
        """The first model's learning rate in each update up to the last validation. It reads the log again."""
        rates = (event.lr for event in self.run.events() if isinstance(event, Step) and not event.model)
        return np.fromiter(rates, float)[: self.scored_at.update if self.scored_at else 0]

    @cached_property
    def examples(self) -> str | None:
        """The fingerprint of a script's held-out batches."""
        return ExampleLosses.read(self.run.losses_path).examples if self.run.losses_path.exists() else None

    def repeat(self) -> "RunRecord | None":
        """Return the same run made again, if its comparison has had cause to make it."""
        again = RunFolder(self.run.repeat_path)
        ended = again.summary_path.exists() and (summary := RunFolder.open_any(again.path).summary())
        return RunRecord(again, self.setup) if ended and summary and summary.status == "finished" else None

    @property
    def finished(self) -> bool:
        return self.summary is not None and self.summary.status == "finished"

    @property
    def diverged(self) -> bool:
        return self.summary is not None and self.summary.status == "diverged"

    @cached_property
    def loss_curve(self) -> np.ndarray:
        """The smoothed training loss at each of the trace's ends."""
        return self.history.smoothed(self.history.loss, self.planned_updates // 25)

    @property
    def speed(self) -> float | None:
        """In tokens a second or, of a script, updates."""
        cold = self._first_steps[: int(self.history.updates.sum()) // 2]
        seconds = self.history.seconds.sum() - sum(step.seconds for step in cold)
        return float((self.history.tokens.sum() - sum(step.tokens for step in cold)) / seconds) if seconds > 0 else None

    def seconds_to(self, loss: float) -> float | None:
        """The training time, skips included, until the smoothed loss first reaches ``loss``."""
        reached = np.flatnonzero(self.loss_curve <= loss)
        return (
            float((self.history.seconds + self.history.skip_seconds)[: reached[0] + 1].sum()) if len(reached) else None
        )

    def loss_files(self, folder: ComparisonFolder | None) -> dict[int, Path]:
        """By update, the sentence losses that the run kept, or that its comparison has computed since."""
        if self.setup.is_script:  # its last validation counts, whenever that was
            return {0: self.run.losses_path} if self.run.losses_path.exists() else {}
        files = (kept_in(folder.rescored_path(self.run)) if folder else {}) | kept_in(self.run.path / FOLDER)
        return {update: path for update, path in files.items() if update <= self.metrics.updates}

    def text(self, kind: str) -> list[str]:
        return self.run.read_text(self.run.final_split, kind)

    @cached_property
    def counts(self) -> np.ndarray:
        assert self.scoring is not None  # it has scores
        return sentence_counts(self.text("hyp"), self.text("ref"), self.scoring.bleu_tokenizer)

    @cached_property
    def corpus(self) -> dict[str, str]:
        return self.run.info().corpus

    @cached_property
    def validation_identity(self) -> tuple[object, ...]:
        """Two runs' losses can be compared if this is equal: the same sentences, in the same tokens."""
        return self.corpus.get("val"), self.scoring and self.scoring.tokenization()


Groups = Mapping[str, Sequence[RunRecord]]  # by label, the baseline first
Pairs = list[tuple[RunRecord, RunRecord]]


def are_scripts(groups: Groups) -> bool:
    return any(record.setup.is_script for records in groups.values() for record in records)


def is_low_precision(records: Sequence[RunRecord]) -> bool:
    return any(mode.half or mode.tf32 for record in records for mode in record.setup.plan.modes)


def paired(baseline: Sequence[RunRecord], records: Sequence[RunRecord]) -> Pairs:
    by_seed = {record.setup.seed: record for record in baseline}
    return [(by_seed[record.setup.seed], record) for record in records if record.setup.seed in by_seed]


def scored_pairs(baseline: Sequence[RunRecord], records: Sequence[RunRecord]) -> Pairs:
    return [(a, b) for a, b in paired(baseline, records) if a.scores and b.scores and a.text("ref") == b.text("ref")]


def group_runs(records: Sequence[RunRecord]) -> dict[str, list[RunRecord]]:
    """Runs that differ only in their seed form a group. It is named after its precision if that tells it apart."""
    groups: list[tuple[Mapping[str, object], list[RunRecord]]] = []
    for record in records:
        settings = record.setup.settings
        for theirs, members in groups:
            if theirs == settings and all(member.setup.seed != record.setup.seed for member in members):
                members.append(record)
                break
        else:
            groups.append((settings, [record]))
    labels = [CONTROL if m[0].setup.is_control else m[0].setup.plan.mode.name for _, m in groups]
    plain = labels
    for rename in (lambda path: path.resolve().name, str):
        if len(set(labels)) < len(labels):
            labels = [f"{label} ({rename(m[0].run.path)})" for label, (_, m) in zip(plain, groups, strict=True)]
    return {label: members for label, (_, members) in zip(labels, groups, strict=True)}
