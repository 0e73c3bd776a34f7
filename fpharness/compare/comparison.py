"""The procedure of ``compare``: train every arm with the same seeds, and give each a verdict against the baseline.

``Comparison.run`` has the steps. It gets its jobs from a ``JobSource``, and does not know what they train. After every
run it checks whether each arm can still get a verdict, so that a flawed comparison stops after a run or two. Finished
runs stay in the folder, so running the same comparison again continues it.
"""

import math
import time
from contextlib import suppress
from dataclasses import replace

from fpharness.compare.arms import Arm
from fpharness.compare.forecast.judging import Forecaster, can_be_forecast
from fpharness.compare.forecast.runs import AddedArm, arms_to_add, with_length
from fpharness.compare.jobs import Job
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.report.page import render
from fpharness.compare.report.table import to_markdown
from fpharness.compare.reruns import Reruns
from fpharness.compare.results.answer import about_chaos
from fpharness.compare.results.metrics import ComparedRuns, compare_groups
from fpharness.compare.results.records import Groups
from fpharness.compare.results.result import ComparisonResult, HeldOutLoss
from fpharness.compare.runner import Runner
from fpharness.compare.source import JobSource
from fpharness.compare.tuning import Tuning
from fpharness.compare.verdicts.held_out import HeldOut, more_seeds_help
from fpharness.compare.verdicts.objections import Objection
from fpharness.compare.verdicts.statistics import LEAST_SEEDS
from fpharness.errors import InputError, RunError
from fpharness.observer import Observer
from fpharness.run.files.folder import locked
from fpharness.storage import write_file


class _NoVerdictError(Exception):
    """Raised to stop the training once no arm can get a verdict."""


class Comparison:
    def __init__(self, source: JobSource, observer: Observer) -> None:
        self._source, self._observer = source, observer
        self._draft, self._folder, self._plan = source.draft, source.draft.folder, source.draft.plan
        self._runner = Runner(source, observer)
        self._reruns = Reruns(source, self._runner, observer)
        self._unsupported: dict[str, str] = {}  # by arm, why this machine cannot run it
        self._objections: dict[str, Objection] = {}  # by arm, a reason for no verdict that more runs cannot fix
        self._warned_of_noise = False
        self._arms = self._draft.arms
        self._added: list[AddedArm] = []  # the extra arms that a forecast needs
        self.started = False  # whether the folder holds a plan that can be continued
        self.refusal: str | None = None  # why no arm can get a verdict, if the comparison stopped for that reason

    @property
    def failed(self) -> bool:
        return bool(self._runner.failures)

    def run(self) -> ComparisonResult:
        sweep = self._plan.sweep
        tuning = Tuning(sweep, self._source, self._runner, self._reruns) if sweep else None
        self._unsupported = self._source.prepare(tuning.trial_arms if tuning else self._draft.arms)
        if self._plan.horizon:
            self._plan = with_length(
                self._plan, self._lengths(tuning.trial_arms if tuning else self._arms), self._observer
            )
        with locked(self._folder.path):
            self._source.save(self._plan)
            self.started = True
            if tuning:
                self._tune(tuning)
            self._reruns.discard_incomparable_runs(self._groups)
            with suppress(_NoVerdictError):
                self._runner.complete(self._jobs(self._plan), self._check)
                if self._plan.horizon:
                    self._run_for_forecast()
                if minutes := self._draft.options.settle:
                    self._settle(deadline=time.monotonic() + 60 * minutes)
            return self._conclude()

    def _tune(self, tuning: Tuning) -> None:
        """Run the sweep's trials, and prepare each arm at its best value. The control uses the baseline's value."""
        sweep = tuning.run(self._unsupported)
        best = {label: sweep.best(label) for label in sweep.losses}
        self._observer.note(f"The best {sweep.key}: {', '.join(f'{best[label]} for {label}' for label in best)}.")
        of_baseline = best[self._plan.modes[0]]
        self._arms = [replace(arm, swept_value=best.get(arm.label, of_baseline)) for arm in self._arms]
        self._unsupported = self._source.prepare(self._arms)
        self._plan = self._plan.model_copy(update={"sweep": sweep})
        self._source.save(self._plan)

    def _lengths(self, arms: list[Arm]) -> set[int]:
        labels = (arm.label for arm in arms if arm.label not in self._unsupported)
        return {self._job(label, 0, loss_only=True).updates for label in labels}

    def _run_for_forecast(self) -> None:
        """Train the extra runs that a forecast needs, for each arm whose main runs passed the checks on evidence."""
        verdicts = self._verdicts()
        sound = [arm for arm in self._arms[1:] if can_be_forecast(verdicts[arm.label])]
        if sound:
            self._added = arms_to_add(self._plan, self._arms[0], sound, self._groups())
            self._source.prepare([*self._arms, *(added.arm for added in self._added)])
            self._source.save(self._plan)
            self._runner.complete(self._added_jobs(self._plan), lambda waiting: None)

    def _unsettled(self) -> list[str]:
        """Return the inconclusive arms that more seeds could settle. With a horizon, the forecast's verdict counts."""
        plan, verdicts = self._plan, self._verdicts()
        if not plan.horizon:
            return [label for label in plan.modes if more_seeds_help(verdicts[label], plan.seeds_of(label))]
        forecaster = Forecaster(plan, self._groups(), self._added_groups(), self._folder, plan.loss_margin)
        return [label for label in plan.modes[1:] if forecaster.more_seeds_help(label, verdicts[label])]

    def _settle(self, deadline: float) -> None:
        """Add rounds of seeds to the inconclusive arms, until all have a verdict or the time runs out."""
        while not self.failed:
            plan, labels = self._plan, self._unsettled()
            if not labels:
                return
            # Each added seed is one job for each of these arms and the baseline. Add enough seeds to fill all --jobs.
            at_once = self._draft.options.jobs
            for added in range(at_once // math.gcd(at_once, len(labels) + 1), 0, -1):
                longer = plan.with_more_seeds(labels, added)
                jobs = [*self._jobs(longer), *self._added_jobs(longer)]
                groups = {**self._groups(), **self._added_groups()}
                waiting = [job for job in jobs if not (job.done or job.label in self._objections)]
                if time.monotonic() + self._runner.expected_seconds(waiting, groups) <= deadline:
                    break
            else:
                self._observer.note(f"The time is up, and there is still no verdict on {', '.join(labels)}.")
                return
            self._runner.require_consent()
            self._plan = longer
            self._source.save(longer)
            self._observer.note(f"Not settled yet: {', '.join(labels)}. Adding {len(waiting)} runs.")
            self._runner.run(waiting, self._check)

    def _conclude(self) -> ComparisonResult:
        plan, folder, groups = self._plan, self._folder, self._groups()
        if not any(groups.values()):
            raise RunError(f"No run finished. Their logs are in {folder.path}.")
        absent = self._unsupported | self._runner.failures
        compared = ComparedRuns(groups, plan.margin, plan.loss_margin, folder, plan, self._added_groups(), absent)
        compared = self._source.measure(compared)
        result = compare_groups(compared)
        result.write(folder.result_path)
        write_file(folder.table_path, to_markdown(result))
        write_file(folder.report_path, render(result, compared, self._source.reader.provenance_of(compared)))
        return result

    def _check(self, waiting: list[Job]) -> None:
        """Run after each job: drop the arms that can get no verdict, and warn once if the training looks chaotic."""
        self._drop_hopeless_arms(waiting)
        job = self._runner.last_ended
        if job and job.seed < self._draft.first_seed + LEAST_SEEDS and not self._warned_of_noise:
            with suppress(InputError):  # a damaged loss file is handled after the last run
                if warning := about_chaos(self._groups(), self._verdicts(), self._plan.loss_margin):
                    self._warned_of_noise = True
                    self._observer.note(f"Warning: {warning}")

    def _drop_hopeless_arms(self, waiting: list[Job]) -> None:
        """Remove the waiting jobs of each arm that can get no verdict, and stop the training if no arm is left."""
        groups = self._groups()
        baseline, *arms = self._runnable_labels()
        for label in arms:
            if label not in self._objections:
                objection = self._reruns.standing_objection(label, groups, waiting)
                if objection and objection.final:
                    self._objections[label] = objection
        hopeless = {arm for arm in arms if arm in self._objections or {arm, baseline} & self._runner.failures.keys()}
        if arms and hopeless == set(arms):
            if first := next(iter(self._objections.values()), None):
                self.refusal = f"No arm can get a verdict, because {first.cause}. {first.remedy}"
            raise _NoVerdictError
        for label in self._objections.keys() & {job.label for job in waiting}:
            self._observer.note(f"{label} gets no more runs, because {self._objections[label].cause}.")
        waiting[:] = [job for job in waiting if job.label not in hopeless]

    def _runnable_labels(self) -> list[str]:
        return [label for label in self._plan.modes if label not in self._unsupported]

    def _jobs(self, plan: ComparisonPlan) -> list[Job]:
        """Return all of the plan's jobs, seed by seed. The seeds that ``--settle`` added are scored by loss alone."""
        labels, jobs = self._runnable_labels(), []
        for index in range(plan.seeds_of(labels[0])):
            for label in labels:
                if index < plan.seeds_of(label):
                    jobs.append(self._job(label, index, loss_only=index >= plan.seeds))
        # Run the baseline's second seed early, to find out soon if the script ignores its seed.
        if 2 < len(labels) < len(jobs):
            jobs.insert(2, jobs.pop(len(labels)))
        return jobs

    def _added_jobs(self, plan: ComparisonPlan) -> list[Job]:
        """Return the forecast's jobs. Only the runs that a branch resumes from keep their checkpoints."""
        trunks = {added.arm.trunk for added in self._added}
        labels = [(added.arm.label, index) for added in self._added for index in range(added.seeds(plan))]
        return [self._job(label, index, loss_only=label not in trunks) for label, index in labels]

    def _job(self, label: str, index: int, loss_only: bool) -> Job:
        seed = self._draft.first_seed + index
        return self._source.job(label, seed, self._folder.run(label, seed), loss_only)

    def _added_groups(self) -> Groups:
        return self._runner.groups([added.arm.label for added in self._added], self._added_jobs(self._plan))

    def _groups(self) -> Groups:
        return self._runner.groups(self._plan.modes, self._jobs(self._plan))

    def _verdicts(self) -> dict[str, HeldOutLoss]:
        held_out = HeldOut(self._groups(), self._folder)
        return {label: held_out.of(label, self._plan.loss_margin) for label in self._plan.modes}
