"""What verdicts and reports know about a run. It is read from the run's folder, even if the run is unfinished."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fpharness.advice.terms import NATS, OWN_UNIT, Terms
from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.results.history import HistoryBuilder
from fpharness.compare.results.pairing import CONTROL, Setup, changes_from, is_numerics_key
from fpharness.compare.verdicts.bleu import sentence_counts
from fpharness.errors import InputError
from fpharness.numerics.histogram import LayerGradients
from fpharness.run.files.events import Alert, Event, Figures, Gradients, Notice, Skip, Start, Step, Validation
from fpharness.run.files.evidence import Evidence, ScriptEvidence
from fpharness.run.files.example_losses import FOLDER, ExampleLosses, kept_in
from fpharness.run.files.folder import RunFolder
from fpharness.run.files.format_costs import FormatCosts
from fpharness.run.files.summary import summarize_log

WARM_UP_UPDATES = 10  # excluded from the speed, since caches and kernels are still being set up
SKIPS_DETAILED = 10  # how many skips are kept in full, for the report


@dataclass(frozen=True)
class Scoring:
    """How a translation run was scored. Two fields are functions, so that files are read only when needed."""

    bleu_tokenizer: str
    tokenization: Callable[[], object]  # returns equal values for two runs that split text into the same tokens
    doubts: Callable[[], list[str]]  # returns warnings about the run's scores


class Place(NamedTuple):
    """A point in a run. The attempts include skips, and the updates do not."""

    attempt: int
    update: int


class RunRecord:
    """A digest of a run's event log. Its size does not grow with the log, apart from a few numbers for each skip."""

    def __init__(self, run: RunFolder, setup: Setup, scoring: Scoring | None = None) -> None:
        self.run, self.setup, self.scoring = run, setup, scoring
        self.builder = HistoryBuilder()
        self.first_skips: list[Skip] = []
        self.probed_layers: dict[str, LayerGradients] = {}  # each layer's gradients at the last probe
        self.alerts: dict[str, Alert] = {}  # the first of each kind
        self.validations: list[tuple[int, float]] = []  # (update, loss)
        self.start: Start | None = None  # the first model's latest start or resume
        self.scored_at: Place | None = None  # where the last validation happened
        self.notices: dict[str, str] = {}  # the kind of each notice, by its message
        self.figures: dict[str, float] = {}
        self.least_headroom: dict[str, float] = {}  # by layer, over all probes
        self.planned_updates = self.processes = self.models = 1
        self._first_steps: list[Step] = []
        self.elapsed = self._other_models_seconds = 0.0
        self.summary = run.summary()  # None while the run is unfinished
        logged = summarize_log(self._recording(run.events()))
        self.metrics = self.summary or logged
        self.precision_history = logged.precision_history if scoring else None  # set if a resume changed the plan
        self.history = self.builder.history()
        self.scores = self.summary.scores_on(run.final_split) if self.summary else None

    def _recording(self, events: Iterator[Event]) -> Iterator[Event]:
        """Record each event and pass it on, so that one pass over the log also serves ``summarize_log``."""
        for event in events:
            match event:
                # The curves show only the first model, but its timings include the time of the other models.
                case Step() if event.model:
                    self._other_models_seconds += event.seconds
                case Step():
                    self._note_step(event)
                case Skip():
                    self.builder.skip(event)
                    if len(self.first_skips) < SKIPS_DETAILED:
                        self.first_skips.append(event)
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
        if self.scoring is None:  # a script's run has no tokens to count, and no planned length
            step = replace(step, tokens=1, seconds=step.seconds + self._other_models_seconds)
            self._other_models_seconds = 0.0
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
    def parent(self) -> ComparisonFolder:
        """The run's parent folder. It holds a comparison only if ``in_comparison`` is True."""
        return ComparisonFolder(self.run.path.resolve().parent)

    @property
    def in_comparison(self) -> bool:
        return self.parent.plan_path.exists()

    @cached_property
    def side_by_side(self) -> bool:
        """Whether the run shared its cores or its GPU with another run of its comparison."""
        return self.name in self.parent.sharing().side_by_side

    @cached_property
    def other_work(self) -> float | None:
        """The share of the cores that other programs used during the run, if that was recorded."""
        return self.parent.sharing().other_work.get(self.name)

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
        """Return the first model's learning rate at each update up to the last validation. This rereads the log."""
        rates = (event.lr for event in self.run.events() if isinstance(event, Step) and not event.model)
        return np.fromiter(rates, float)[: self.scored_at.update if self.scored_at else 0]

    @cached_property
    def examples(self) -> str | None:
        """Return the hash of the held-out batches that ``run.validate`` got, or None if it was not called."""
        return ExampleLosses.read(self.run.losses_path).examples if self.run.losses_path.exists() else None

    def repeat(self) -> "RunRecord | None":
        """Return the record of a second run with the same arm and seed, if the comparison has finished one."""
        if not RunFolder(self.run.repeat_path).summary_path.exists():
            return None
        again = RunFolder.open_any(self.run.repeat_path)
        summary = again.summary()
        return RunRecord(again, self.setup) if summary and summary.status == "finished" else None

    @property
    def finished(self) -> bool:
        return self.summary is not None and self.summary.status == "finished"

    @property
    def diverged(self) -> bool:
        return self.summary is not None and self.summary.status == "diverged"

    @cached_property
    def loss_curve(self) -> np.ndarray:
        """Return the smoothed training loss at the end of each of the history's bins."""
        return self.history.smoothed(self.history.loss, self.planned_updates // 25)

    @property
    def speed(self) -> float | None:
        """Return the tokens per second after the warm-up, or the updates per second if the run has no tokens."""
        warm_up = self._first_steps[: int(self.history.updates.sum()) // 2]  # at most half of a short run
        seconds = self.history.seconds.sum() - sum(step.seconds for step in warm_up)
        tokens = self.history.tokens.sum() - sum(step.tokens for step in warm_up)
        return float(tokens / seconds) if seconds > 0 else None

    def seconds_to(self, loss: float) -> float | None:
        """Return the training time, skips included, until the smoothed loss first reaches ``loss``, if it does."""
        reached = np.flatnonzero(self.loss_curve <= loss)
        seconds = self.history.seconds + self.history.skip_seconds
        return float(seconds[: reached[0] + 1].sum()) if len(reached) else None

    def loss_files(self, folder: ComparisonFolder | None) -> dict[int, Path]:
        """Return the files of per-example losses, by update.

        These are the files that the run wrote itself, and those that its comparison computed later from checkpoints.
        """
        if self.run.losses_path.exists():  # a script has only its last validation, which we file under update 0
            return {0: self.run.losses_path}
        rescored = kept_in(folder.rescored_path(self.run)) if folder else {}
        files = rescored | kept_in(self.run.path / FOLDER)
        return {update: path for update, path in files.items() if update <= self.metrics.updates}

    def format_costs(self, folder: ComparisonFolder) -> FormatCosts:
        """Return how much the run's loss rises when its weights are run in each other arm's precision.

        A script measures this itself. For a recipe, the comparison measures it from the run's checkpoints.
        """
        for path in (self.run.format_costs_path, folder.format_costs_path(self.run)):
            with suppress(OSError, InputError):
                return FormatCosts.read(path)
        return FormatCosts(by_arm={})

    def text(self, kind: str) -> list[str]:
        """Return the ``src``, ``ref`` or ``hyp`` lines of the split on which the run was scored."""
        return self.run.read_text(self.run.final_split, kind)

    @cached_property
    def counts(self) -> np.ndarray:
        """Return the n-gram counts of each translated sentence, from which BLEU is computed."""
        assert self.scoring is not None
        return sentence_counts(self.text("hyp"), self.text("ref"), self.scoring.bleu_tokenizer)

    @cached_property
    def corpus(self) -> dict[str, str]:
        return self.run.info().corpus

    @cached_property
    def validation_identity(self) -> tuple[object, ...]:
        """Return a value that is equal for two runs if they validate on the same sentences, in the same tokens."""
        return self.corpus.get("val"), self.scoring and self.scoring.tokenization()


Groups = Mapping[str, Sequence[RunRecord]]  # each arm's runs by its label, with the baseline first
Pairs = list[tuple[RunRecord, RunRecord]]  # a baseline's run, and an arm's run with the same seed


def baseline_of(groups: Groups) -> Sequence[RunRecord]:
    return next(iter(groups.values()))


def are_scripts(*arms: Sequence[RunRecord]) -> bool:
    """Return True if these are a script's runs, and False if they are a recipe's.

    A script's run has no BLEU, counts no tokens, and is scored by its last call of ``run.validate``. A recipe's runs
    are all scored at the same update.
    """
    return any("script" in record.setup.settings for records in arms for record in records)


def terms_of(groups: Groups) -> Terms:
    return OWN_UNIT if are_scripts(*groups.values()) else NATS


def is_low_precision(records: Sequence[RunRecord]) -> bool:
    return any(mode.half or mode.tf32 for record in records for mode in record.setup.plan.modes)


def is_quantized(records: Sequence[RunRecord]) -> bool:
    return any(mode.quantized for record in records for mode in record.setup.plan.modes)


def paired(baseline: Sequence[RunRecord], records: Sequence[RunRecord]) -> Pairs:
    by_seed = {record.setup.seed: record for record in baseline}
    return [(by_seed[record.setup.seed], record) for record in records if record.setup.seed in by_seed]


def scored_pairs(baseline: Sequence[RunRecord], records: Sequence[RunRecord]) -> Pairs:
    """Return the pairs in which both runs have BLEU scores against the same references."""
    return [(a, b) for a, b in paired(baseline, records) if a.scores and b.scores and a.text("ref") == b.text("ref")]


def _require_comparable_scores(records: Sequence[RunRecord]) -> None:
    for a, b in pairwise(record for record in records if record.scores and record.scoring):
        assert a.scoring and b.scoring
        if a.corpus.get(a.run.final_split) != b.corpus.get(b.run.final_split):
            cause = "on different sentences"
        elif a.scoring.bleu_tokenizer != b.scoring.bleu_tokenizer:
            cause = "with different values of score.tokenize"
        else:
            continue
        raise InputError(
            f"{a.run.path} and {b.run.path} were scored {cause}, so their scores cannot share a table. Report on each "
            "by itself, or score both in the same way with `fpharness evaluate RUN RUN --src FILE --ref FILE`."
        )


def _differ_beyond_precision(a: RunRecord, b: RunRecord) -> bool:
    other_examples = a.setup.seed == b.setup.seed and len({a.examples, b.examples} - {None}) > 1
    return other_examples or a.corpus != b.corpus or not all(map(is_numerics_key, changes_from(a.setup, b.setup)))


def group_runs(records: Sequence[RunRecord]) -> dict[str, list[RunRecord]]:
    """Group the runs that differ only in their seed. Raise if the runs' scores cannot be compared.

    A group's label is its mode. The folder's name is added if two labels would be equal, or if the groups differ in
    more than their precision. It is also added if every group is a single run of ``train``, as the user chose its name.
    """
    _require_comparable_scores(records)
    groups: list[list[RunRecord]] = []
    for record in records:
        for group in groups:
            is_new_seed = all(member.setup.seed != record.setup.seed for member in group)
            alike = group[0].setup.settings == record.setup.settings and group[0].corpus == record.corpus
            if is_new_seed and alike and group[0].precision_history == record.precision_history:
                group.append(record)
                break
        else:
            groups.append([record])
    firsts = [group[0] for group in groups]
    labels = modes = [
        first.precision_history or (CONTROL if first.setup.settings.get("train.nudge") else first.setup.plan.mode.name)
        for first in firsts
    ]
    named = len(groups) == len(records) > 1 and all(first.scoring and not first.in_comparison for first in firsts)
    needs_folders = named or any(_differ_beyond_precision(a, b) for a, b in pairwise(firsts))
    for folders in ([first.name for first in firsts], [first.run.path for first in firsts]):
        if len(set(labels)) < len(labels) or (needs_folders and labels is modes):
            labels = [f"{mode} ({folder})" for mode, folder in zip(modes, folders, strict=True)]
    return dict(zip(labels, groups, strict=True))
