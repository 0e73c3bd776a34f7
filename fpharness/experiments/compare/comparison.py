"""Training in several arms with paired seeds, and concluding from their runs."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fpharness.analysis import limits
from fpharness.analysis.comparison_folder import ComparisonFolder
from fpharness.analysis.comparison_plan import ComparisonPlan
from fpharness.analysis.comparison_result import ComparisonResult
from fpharness.analysis.metrics import Evidence, compare_groups
from fpharness.analysis.records import Groups
from fpharness.analysis.report.page import render
from fpharness.analysis.report.table import to_markdown
from fpharness.errors import RunError
from fpharness.experiments.compare.arms import choose_arms, with_arms
from fpharness.experiments.compare.jobs import Job, Pool
from fpharness.experiments.compare.provenance import provenance_of
from fpharness.experiments.records import record_of
from fpharness.observer import Observer
from fpharness.run.folder import fresh_path, locked
from fpharness.storage import write_file
from fpharness.training.forecast import rough_time


@dataclass(frozen=True)
class Options:
    """None leaves one as the folder has it, or else at its default."""

    modes: list[str] | None = None
    seeds: int | None = None
    margin: float | None = None
    loss_margin: float | None = None
    nproc: int | None = None
    jobs: int = 1


class Comparison(ABC):
    """Building one checks the request. A folder that holds the same comparison is continued, with its options."""

    def __init__(self, name: str, out: Path | None, options: Options, observer: Observer) -> None:
        self._folder = ComparisonFolder(out or fresh_path(f"compare-{name}"))
        self._observer = observer
        self._at_once = limits.check_count("--jobs", options.jobs, limits.MOST_JOBS)
        self._earlier = self._folder.plan()
        plan = self._earlier or ComparisonPlan(
            name=name,
            modes=list(limits.DEFAULT_MODES),
            seeds=limits.DEFAULT_SEEDS,
            margin=limits.DEFAULT_MARGIN,
            loss_margin=limits.DEFAULT_LOSS_MARGIN,
        )
        self._arms = choose_arms(options.modes, plan, self._folder)
        given = {name: getattr(options, name) for name in ("seeds", "margin", "loss_margin", "nproc")}
        self.plan = with_arms(plan, self._arms).model_copy(update={k: v for k, v in given.items() if v is not None})
        self.plan.check()
        self.started = self.failed = False
        self._absent: dict[str, str] = {}  # why an arm lacks runs

    @property
    def folder(self) -> Path:
        return self._folder.path

    @property
    @abstractmethod
    def needs_trust(self) -> bool:
        """Whether going on from the folder alone takes ``--trust-code``."""

    @abstractmethod
    def _prepare(self) -> int:
        """Refuse what cannot run, and give the first seed."""

    @abstractmethod
    def _job(self, label: str, seed: int) -> Job: ...

    @abstractmethod
    def _forecast(self, jobs: Sequence[Job], places: Sequence[str]) -> None: ...

    @abstractmethod
    def _outcome(self, job: Job, status: int) -> str:
        """A few words on a job that has ended with that exit status."""

    def _write_plan(self) -> None:
        self.plan.write(self._folder.plan_path)

    def _evidence(self, groups: Groups) -> Evidence:
        margins = self.plan.margin, self.plan.loss_margin
        return Evidence(groups, *margins, self._folder.sharing(), self._folder, absent=self._absent)

    def run(self) -> ComparisonResult:
        first_seed = self._prepare()
        labels = [label for label in self.plan.modes if label not in self._absent]
        jobs = [self._job(label, first_seed + n) for n in range(self.plan.seeds) for label in labels]
        with locked(self.folder):
            self._write_plan()
            self.started = True
            waiting = [job for job in jobs if not job.done]
            self._announce(labels, jobs, len(jobs) - len(waiting))
            if waiting:
                self._train(waiting)
            return self._conclude([job for job in jobs if job.done])

    def _announce(self, labels: Sequence[str], jobs: Sequence[Job], done: int) -> None:
        seeds = f"{self.plan.seeds} seeds" if self.plan.seeds > 1 else "1 seed"
        lengths = " or ".join(f"{updates:,}" for updates in sorted({job.updates for job in jobs}) if updates)
        each = f" of {lengths} updates each" if lengths else ""
        already = f" {done} are done already." if done else ""
        self._observer.note(f"{len(jobs)} runs ({', '.join(labels)}; {seeds}){each}, in {self.folder}.{already}")

    def _train(self, jobs: Sequence[Job]) -> None:
        pool = Pool(self._folder, self.plan.device or "cpu", self._at_once, self.plan.nproc, self._observer)
        self._forecast(jobs, pool.places)
        began, at_once, left = time.monotonic(), len(pool.places), len(jobs)

        def ended(job: Job, status: int) -> None:
            nonlocal left
            left -= 1
            rounds_done, rounds_left = -(-(len(jobs) - left) // at_once), left // at_once
            seconds = (time.monotonic() - began) / rounds_done * rounds_left
            remainder = f" About {rough_time(seconds)} left." if seconds else ""
            self._observer.note(f"{job.label}, seed {job.seed}: {self._outcome(job, status)}.{remainder}")

        pool.train(jobs, ended)

    def _failure(self, job: Job, what: str) -> str:
        self.failed = True
        self._absent[job.label] = f"Seed {job.seed} {what}; see {job.log_path.name}."
        return f"failed; see {job.log_path}"

    def _conclude(self, jobs: Sequence[Job]) -> ComparisonResult:
        if not jobs:
            raise RunError(f"No run finished. Their logs are in {self.folder}.")
        groups = {label: [record_of(job.run) for job in jobs if job.label == label] for label in self.plan.modes}
        evidence = self._evidence(groups)
        comparison = compare_groups(evidence)
        comparison.write(self._folder.result_path)
        write_file(self._folder.table_path, to_markdown(comparison))
        write_file(self._folder.report_path, render(comparison, evidence, provenance_of(evidence)))
        return comparison
