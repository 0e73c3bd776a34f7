"""Running a sweep. Each arm gets one trial run at each value, and is then judged at the value with the lowest loss.

The trials use a seed that no verdict uses. Otherwise, picking the best of several noisy runs would favor the arm.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from urllib.parse import quote

from fpharness.advice import limits
from fpharness.compare.arms import Arm
from fpharness.compare.jobs import Job
from fpharness.compare.plan import check_name
from fpharness.compare.reruns import Reruns
from fpharness.compare.results.pairing import CONTROL
from fpharness.compare.runner import Runner
from fpharness.compare.source import JobSource
from fpharness.compare.sweep import Sweep
from fpharness.compare.verdicts.held_out import last_loss
from fpharness.errors import InputError, RunError


class Tuning:
    def __init__(self, sweep: Sweep, source: JobSource, runner: Runner, reruns: Reruns) -> None:
        self._sweep, self._source, self._runner, self._reruns = sweep, source, runner, reruns
        self._trials = {arm.label: _trials_of(arm, sweep) for arm in source.draft.arms if arm.label != CONTROL}
        self.trial_arms = [trial for trials in self._trials.values() for trial in trials]

    def run(self, unsupported: Collection[str]) -> Sweep:
        """Run the trials of each arm that is not ``unsupported``, and return the sweep with their losses."""
        folder, seed = self._source.draft.folder, self._source.draft.first_seed + limits.MOST_SEEDS
        # An arm that already has runs at its chosen value must keep that value.
        decided = {label: losses for label, losses in self._sweep.losses.items() if folder.runs_of(label)}
        jobs = {
            label: [self._source.job(trial.label, seed, folder.run(trial.label, seed), True) for trial in trials]
            for label, trials in self._trials.items()
            if label not in decided and not any(trial.label in unsupported for trial in trials)
        }
        all_jobs = [job for arm_jobs in jobs.values() for job in arm_jobs]
        if all_jobs:
            self._runner.complete(all_jobs, lambda waiting: self._stop_if_hopeless(jobs, waiting))
        for job in all_jobs:
            if not job.done and job.run.path in self._runner.killed:
                raise RunError(f"{job.run.path.name} was killed or ran out of resources twice; see {job.log_path}.")
        self._runner.failures.clear()  # a trial that fails only rules out its value

        losses = decided | {label: [self._loss_of(job) for job in arm_jobs] for label, arm_jobs in jobs.items()}
        in_order = {label: losses[label] for label in self._trials if label in losses}
        return self._sweep.model_copy(update={"losses": in_order})

    def _loss_of(self, job: Job) -> float:
        return last_loss(self._source.reader.record_of(job.run)) if job.done else math.nan

    def _stop_if_hopeless(self, jobs: Mapping[str, Sequence[Job]], waiting: list[Job]) -> None:
        """Raise if the trials cannot be compared with each other, or if they show that no arm can get a verdict."""
        trials = [(label, job) for label, arm_jobs in jobs.items() for job in arm_jobs]
        groups = self._runner.groups([job.label for _, job in trials], [job for _, job in trials])
        hopeful = set(self._source.draft.plan.modes[1:])
        for label, job in trials[1:]:  # the first trial serves as the baseline
            objection = self._reruns.standing_objection(job.label, groups, waiting)
            if objection and objection.final:
                hopeful.discard(label)
                if not (objection.comparable and hopeful):
                    raise InputError(f"{label} can get no verdict, because {objection.cause}. {objection.remedy}")


def _trials_of(arm: Arm, sweep: Sweep) -> list[Arm]:
    if sweep.key in arm.keys or sweep.key == "seed":
        raise InputError(f"{sweep.key} cannot be swept, since the arm {arm.label} or the comparison sets it.")
    trials = []
    for value in sweep.values:
        label = check_name(f"{arm.label}@{quote(value, safe='')}", "the label of a sweep's run")
        trials.append(replace(arm, label=label, swept_value=value))
    return trials
