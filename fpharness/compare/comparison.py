"""Training in several arms with paired seeds, and concluding from their runs."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fpharness.advice import limits
from fpharness.compare.arms import Arm, choose_arms, trial_arms, with_arms
from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.jobs import Job, Pool
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.report.page import render
from fpharness.compare.report.provenance import provenance_of
from fpharness.compare.report.table import to_markdown
from fpharness.compare.results.answer import about_chaos
from fpharness.compare.results.metrics import ComparedRuns, compare_groups
from fpharness.compare.results.pairing import CONTROL
from fpharness.compare.results.records import Groups, RunRecord
from fpharness.compare.results.result import ComparisonResult, HeldOutLoss
from fpharness.compare.sweep import Sweep, parse_sweep
from fpharness.compare.verdicts.held_out import HeldOut, last_loss, more_seeds_help
from fpharness.compare.verdicts.objections import Objection, objection_to
from fpharness.compare.verdicts.statistics import LEAST_SEEDS
from fpharness.errors import InputError, RunError, counted
from fpharness.numerics.modes import MODES
from fpharness.observer import Observer
from fpharness.run.files.folder import fresh_path, locked
from fpharness.storage import write_file
from fpharness.translation.experiments.records import record_of
from fpharness.translation.training.forecast import rough_time

_START_SECONDS = 10  # of a process, before its log begins


@dataclass(frozen=True)
class Options:
    """None leaves one as the folder has it, or else at its default."""

    modes: list[str] | None = None
    seeds: int | None = None
    margin: float | None = None
    loss_margin: float | None = None
    nproc: int | None = None
    sweep: str | None = None
    jobs: int = 1
    settle: float | None = None  # in minutes


class _NoVerdictError(Exception):
    """Ends the training, once no arm can get a verdict."""


class Comparison(ABC):
    """Building one checks the request. A folder that holds the same comparison is continued, with its options."""

    def __init__(self, name: str, out: Path | None, options: Options, observer: Observer) -> None:
        self._folder = ComparisonFolder(out or fresh_path(f"compare-{name}"))
        self._observer = observer
        self._at_once = limits.check_count("--jobs", options.jobs, limits.MOST_JOBS)
        self._earlier = self._stored_plan()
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
        if options.sweep is not None:
            self._take_sweep(parse_sweep(options.sweep))
        self.plan.check()
        self._settling_seconds = 60 * limits.check_minutes(options.settle)
        self.started = self.failed = False
        self.refusal: str | None = None  # why no arm can get a verdict, if that is so
        self._absent: dict[str, str] = {}  # why an arm lacks runs
        self._unfit: set[str] = set()  # the arms that this machine cannot run
        self._seconds: dict[str, float] = {}  # that each arm's last run took
        self._first_seed = 1
        self._records: dict[Path, RunRecord] = {}
        self._said_chaos = False
        self._killed: set[Path] = set()  # the runs that the machine has failed
        self._objections: dict[str, Objection] = {}  # those that more runs could not answer, by arm

    def _stored_plan(self) -> ComparisonPlan | None:
        return self._folder.plan()

    def _take_sweep(self, sweep: Sweep) -> None:
        stored = self.plan.sweep
        if stored and (stored.key, stored.values) == (sweep.key, sweep.values):
            return
        if stored and stored.key != sweep.key and any(self.folder.glob("*@*/run.json")):
            raise InputError(f"{self.folder} has runs of a sweep of {stored.key}. Choose another --out.")
        if self._earlier and any(map(self._folder.runs_of, [*self._earlier.modes, *self._earlier.arms, *MODES])):
            raise InputError(f"{self.folder} has runs without this --sweep. Choose another --out.")
        self.plan = self.plan.model_copy(update={"sweep": sweep})

    @property
    def folder(self) -> Path:
        return self._folder.path

    @property
    @abstractmethod
    def needs_trust(self) -> bool:
        """Whether going on from the folder alone takes ``--trust-code``."""

    @abstractmethod
    def _prepare(self, arms: Sequence[Arm]) -> None:
        """Refuse what cannot run."""

    @abstractmethod
    def _job(self, label: str, seed: int, loss_only: bool) -> Job:
        """Of an arm that was last prepared. With ``loss_only``, nothing but its held-out loss will be read."""

    @abstractmethod
    def _forecast(self, jobs: Sequence[Job], places: Sequence[str]) -> None: ...

    @abstractmethod
    def _outcome(self, job: Job, status: int) -> str:
        """A few words on a job that has ended with that exit status."""

    def _check_consent(self) -> None:  # noqa: B027 (a recipe's consent is checked as it is prepared)
        """Refuse to start runs that the user has not agreed to."""

    def _set_aside_stale_runs(self) -> None:  # noqa: B027 (a recipe's runs cannot go stale)
        """Make way for runs to be made again, where the user may have mended what kept them from a verdict."""

    def _write_plan(self) -> None:
        self.plan.write(self._folder.plan_path)

    def _compared_runs(self, groups: Groups) -> ComparedRuns:
        margins = self.plan.margin, self.plan.loss_margin
        return ComparedRuns(
            groups, *margins, self._folder.sharing(), self._folder, absent=self._absent, sweep=self.plan.sweep
        )

    def run(self) -> ComparisonResult:
        sweep = self.plan.sweep
        trials = {arm.label: trial_arms(arm, sweep) for arm in self._arms if arm.label != CONTROL} if sweep else {}
        self._prepare([trial for own in trials.values() for trial in own] or self._arms)
        with locked(self.folder):
            self._write_plan()
            self.started = True
            if sweep:
                self._prepare(self._tuned_arms(sweep, trials))
                self._write_plan()
            self._set_aside_stale_runs()
            with suppress(_NoVerdictError):
                self._complete(self._jobs(), self._drop_hopeless_arms)
                self._settle()
            return self._conclude()

    def _jobs(self) -> list[Job]:
        """Return them seed by seed, but for the baseline's second. That comes third, and shows if seeds differ."""
        plan, labels = self.plan, [label for label in self.plan.modes if label not in self._unfit]
        jobs = [
            self._job(label, self._first_seed + index, loss_only=index >= plan.seeds)
            for index in range(plan.seeds_of(plan.modes[0]))
            for label in labels
            if index < plan.seeds_of(label)
        ]
        return (
            [*jobs[:2], *jobs[len(labels) :][:1], *jobs[2 : len(labels)], *jobs[len(labels) + 1 :]]
            if labels[1:]
            else jobs
        )

    def _groups(self, trials: Sequence[Job] = ()) -> Groups:
        """Return the runs that are done: a sweep's trials, or else the arms' own."""
        labels = [job.label for job in trials] or self.plan.modes
        groups: dict[str, list[RunRecord]] = {label: [] for label in labels}
        for job in (job for job in trials or self._jobs() if job.done):
            if job.run.path not in self._records:
                self._records[job.run.path] = record_of(job.run)
            groups[job.label].append(self._records[job.run.path])
        return groups

    def _verdicts(self) -> dict[str, HeldOutLoss]:
        held_out = HeldOut(self._groups(), self._folder)
        return {label: held_out.of(label, self.plan.loss_margin) for label in self.plan.modes}

    def _tuned_arms(self, sweep: Sweep, trials: Mapping[str, Sequence[Arm]]) -> list[Arm]:
        """Run every arm at every value, with a seed that no verdict uses, and give each arm its best."""
        seed = self._first_seed + limits.MOST_SEEDS
        losses = {label: own for label, own in sweep.losses.items() if self._folder.runs_of(label)}  # a choice stands
        jobs = {
            label: [self._job(trial.label, seed, loss_only=True) for trial in own]
            for label, own in trials.items()
            if label not in losses and not any(trial.label in self._unfit for trial in own)
        }
        if everything := [job for own in jobs.values() for job in own]:
            self._complete(everything, partial(self._check_trials, jobs))
        if lost := [job for job in everything if not job.done and job.run.path in self._killed]:
            raise RunError(f"The machine failed {lost[0].run.path.name} twice; see {lost[0].log_path}.")
        for label, own in jobs.items():
            losses[label] = [last_loss(record_of(job.run)) if job.done else math.nan for job in own]
        self.failed = False  # a value at which the script itself fails has lost
        self._absent = {label: why for label, why in self._absent.items() if label in self._unfit}
        losses = {label: losses[label] for label in trials if label in losses}
        sweep = sweep.model_copy(update={"losses": losses})
        self.plan = self.plan.model_copy(update={"sweep": sweep})
        best = {label: sweep.best(label) for label in losses}
        self._observer.note(f"The best {sweep.key}: {', '.join(f'{best[label]} for {label}' for label in best)}.")
        return [replace(arm, value=best.get(arm.label, best[self.plan.modes[0]])) for arm in self._arms]

    def _objection(self, label: str, groups: Groups, waiting: list[Job]) -> Objection | None:
        """Return the objection to an arm, unless a job that this adds to ``waiting`` could answer it."""
        return objection_to(label, groups)

    def _check_trials(self, trials: Mapping[str, Sequence[Job]], waiting: list[Job]) -> None:
        """Stop a sweep whose runs cannot be compared, or in which no arm runs in its format."""
        groups = self._groups([job for own in trials.values() for job in own])
        hopeless = {}
        for arm, job in [(arm, job) for arm, own in trials.items() for job in own][1:]:
            if (objection := self._objection(job.label, groups, waiting)) and objection.final:
                hopeless[arm] = objection
                if not objection.comparable or hopeless.keys() >= set(self.plan.modes[1:]):
                    raise InputError(f"{arm} can get no verdict, because {objection.cause}. {objection.remedy}")

    def _drop_hopeless_arms(self, waiting: list[Job]) -> None:
        """Spend no more runs on an arm that can get no verdict, and stop if no other is left."""
        groups, (baseline, *arms) = self._groups(), [label for label in self.plan.modes if label not in self._unfit]
        for label in (label for label in arms if label not in self._objections):
            if (objection := self._objection(label, groups, waiting)) and objection.final:
                self._objections[label] = objection
        hopeless = {label for label in arms if label in self._objections or {label, baseline} & self._absent.keys()}
        if arms and hopeless == set(arms):
            if first := next(iter(self._objections.values()), None):
                self.refusal = f"No arm can get a verdict, because {first.cause}. {first.remedy}"
            raise _NoVerdictError
        for label in self._objections.keys() & {job.label for job in waiting}:
            self._observer.note(f"{label} gets no more runs, because {self._objections[label].cause}.")
        waiting[:] = [job for job in waiting if job.label not in hopeless]

    def _settle(self) -> None:
        """Add rounds of seeds. None begins that would end after the time is up, by the runs so far."""
        deadline = time.monotonic() + self._settling_seconds
        while self._settling_seconds and not self.failed:
            plan, verdicts = self.plan, self._verdicts()
            labels = [label for label in plan.modes if more_seeds_help(verdicts[label], plan.seeds_of(label))]
            if not labels:
                return
            step = self._at_once // math.gcd(self._at_once, len(labels) + 1)  # so that no place stays empty
            for added in range(step, 0, -1):
                counts = {label: min(plan.seeds_of(label) + added, limits.MOST_SEEDS) for label in labels}
                self.plan = plan.model_copy(update={"settled": plan.settled | counts})
                waiting = [job for job in self._jobs() if not (job.done or job.label in self._objections)]
                if time.monotonic() + self._expected_seconds(waiting) <= deadline:
                    break
            else:
                self.plan = plan
                self._observer.note(f"The time is up, with {', '.join(labels)} not settled.")
                return
            self._check_consent()
            self._write_plan()
            self._observer.note(f"Not settled yet: {', '.join(labels)}. Adding {len(waiting)} runs.")
            self._train(waiting, self._drop_hopeless_arms)

    def _expected_seconds(self, jobs: Sequence[Job]) -> float:
        groups = self._groups()
        seconds = [self._seconds.get(job.label) or groups[job.label][-1].elapsed + _START_SECONDS for job in jobs]
        return max(seconds, default=0) * math.ceil(len(jobs) / self._at_once)

    def _complete(self, jobs: Sequence[Job], check: Callable[[list[Job]], None]) -> None:
        """Run those that are not done. ``check`` sees the waiting ones before the first run, and after each."""
        waiting = [job for job in jobs if not job.done]
        labels, seeds = dict.fromkeys(job.label for job in jobs), len({job.seed for job in jobs})
        lengths = " or ".join(f"{updates:,}" for updates in sorted({job.updates for job in jobs}) if updates)
        self._observer.note(
            f"{len(jobs)} runs ({', '.join(labels)}; {counted(seeds, 'seed')})"
            + (f" of {lengths} updates each" if lengths else "")
            + f", in {self.folder}."
            + (f" {len(jobs) - len(waiting)} are done already." if len(waiting) < len(jobs) else "")
        )
        check(waiting)
        if waiting:
            self._check_consent()
            self._forecast(waiting, self._pool().places)
            self._train(waiting, check)

    def _pool(self) -> Pool:
        return Pool(self._folder, self.plan.device or "cpu", self._at_once, self.plan.nproc, self._observer)

    def _train(self, waiting: list[Job], check: Callable[[list[Job]], None]) -> None:
        began, finished = time.monotonic(), 0

        def ended(job: Job, status: int, seconds: float) -> None:
            nonlocal finished
            if not job.machine_failed(status):
                self._killed.discard(job.run.path)
            elif job.run.path not in self._killed:
                self._killed.add(job.run.path)
                self._observer.note(f"{job.label}, seed {job.seed}: the machine ended it, so it runs again.")
                waiting.insert(0, job)
                return
            finished += 1
            self._seconds[job.label] = seconds
            rounds_done, rounds_left = math.ceil(finished / self._at_once), math.ceil(len(waiting) / self._at_once)
            to_come = (time.monotonic() - began) / rounds_done * rounds_left
            remainder = f" About {rough_time(to_come)} left." if to_come else ""
            self._observer.note(f"{job.label}, seed {job.seed}: {self._outcome(job, status)}.{remainder}")
            check(waiting)
            if job.seed - self._first_seed < LEAST_SEEDS and not self._said_chaos:
                self._warn_of_chaos()

        self._pool().train(waiting, ended)

    def _warn_of_chaos(self) -> None:
        with suppress(InputError):  # a damaged file is set aside at the end
            if warning := about_chaos(self._groups(), self._verdicts(), self.plan.loss_margin):
                self._said_chaos = True
                self._observer.note(f"Warning: {warning}")

    def _failure(self, job: Job, what: str) -> str:
        self.failed = True
        self._absent[job.label] = f"Seed {job.seed} {what}; see {job.log_path.name}."
        return f"failed; see {job.log_path}"

    def _conclude(self) -> ComparisonResult:
        if not any((groups := self._groups()).values()):
            raise RunError(f"No run finished. Their logs are in {self.folder}.")
        compared = self._compared_runs(groups)
        comparison = compare_groups(compared)
        comparison.write(self._folder.result_path)
        write_file(self._folder.table_path, to_markdown(comparison))
        write_file(self._folder.report_path, render(comparison, compared, provenance_of(compared)))
        return comparison
