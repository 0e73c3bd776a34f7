"""Running a list of jobs to the end: retrying those that are killed, reporting each, and reading the results."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from fpharness.compare.folder import set_aside
from fpharness.compare.jobs import Job, Pool
from fpharness.compare.results.records import Groups, RunRecord
from fpharness.compare.source import JobSource
from fpharness.durations import rough_time
from fpharness.errors import InputError, counted
from fpharness.observer import Observer
from fpharness.run.files.folder import RunFolder

Check = Callable[[list[Job]], None]  # gets the waiting jobs. It may edit that list, or raise to stop the training

_STARTUP_SECONDS = 10  # from starting a process to the first line of its event log


class Runner:
    def __init__(self, source: JobSource, observer: Observer) -> None:
        self._source, self._draft, self._observer = source, source.draft, observer
        plan, at_once = source.draft.plan, source.draft.options.jobs
        self._pool = Pool(source.draft.folder, plan.device or "cpu", at_once, plan.nproc, observer)
        self.failures: dict[str, str] = {}  # by arm, a sentence on its last failed run
        self.killed: set[Path] = set()  # the runs whose last try was killed, for example by the OOM killer
        self.last_ended: Job | None = None
        self._seconds: dict[str, float] = {}  # by arm, the duration of its last job
        self._records: dict[Path, RunRecord] = {}

    def complete(self, jobs: Sequence[Job], check: Check) -> None:
        """Announce the jobs, and run those that are not done. ``check`` is called before the first and after each."""
        waiting = [job for job in jobs if not job.done]
        self._observer.note(self._describe(jobs, done=len(jobs) - len(waiting)))
        check(waiting)
        if waiting:
            self.require_consent()
            self._observer.note(self._source.estimate(waiting, self._pool.devices))
            self.run(waiting, check)

    def require_consent(self) -> None:
        if self._draft.missing_consent:
            raise InputError(self._draft.missing_consent)

    def run(self, waiting: list[Job], check: Check) -> None:
        """Run the jobs, and call ``check`` after each. A killed job, such as one out of memory, is retried once."""
        began, finished, at_once = time.monotonic(), 0, self._draft.options.jobs

        def on_exit(job: Job, status: int, seconds: float) -> None:
            nonlocal finished
            if not job.machine_failed(status):
                self.killed.discard(job.run.path)
            elif job.run.path not in self.killed:
                self.killed.add(job.run.path)
                self._observer.note(
                    f"{job.label}, seed {job.seed}: it was killed or ran out of resources, so it runs again."
                )
                waiting.insert(0, job)
                return
            finished += 1
            self.last_ended, self._seconds[job.label] = job, seconds
            seconds_per_round = (time.monotonic() - began) / math.ceil(finished / at_once)
            seconds_left = seconds_per_round * math.ceil(len(waiting) / at_once)
            remainder = f" About {rough_time(seconds_left)} left." if seconds_left else ""
            self._observer.note(f"{job.label}, seed {job.seed}: {self._finish(job, status)}.{remainder}")
            check(waiting)

        self._pool.run(waiting, on_exit)

    def groups(self, labels: Iterable[str], jobs: Iterable[Job]) -> Groups:
        """Return the records of the jobs that are done, grouped by arm. Each run's log is read only once."""
        groups: dict[str, list[RunRecord]] = {label: [] for label in labels}
        for job in jobs:
            if job.done:
                if job.run.path not in self._records:
                    self._records[job.run.path] = self._source.reader.record_of(job.run)
                groups[job.label].append(self._records[job.run.path])
        return groups

    def discard(self, run: RunFolder) -> None:
        """Set a run aside, so that its job is no longer done."""
        set_aside(run, with_log=True)
        self._records.pop(run.path, None)

    def expected_seconds(self, jobs: Sequence[Job], groups: Groups) -> float:
        """Estimate how long the jobs will take, from the last run of each of their arms."""
        seconds = [self._seconds.get(job.label) or groups[job.label][-1].elapsed + _STARTUP_SECONDS for job in jobs]
        return max(seconds, default=0) * math.ceil(len(jobs) / self._draft.options.jobs)

    def _describe(self, jobs: Sequence[Job], done: int) -> str:
        labels = ", ".join(dict.fromkeys(job.label for job in jobs))
        text = f"{len(jobs)} runs ({labels}; {counted(len({job.seed for job in jobs}), 'seed')})"
        if lengths := sorted({job.updates for job in jobs} - {0}):
            text += f" of {' or '.join(f'{updates:,}' for updates in lengths)} updates each"
        text += f", in {self._draft.folder.path}."
        return f"{text} {done} are done already." if done else text

    def _finish(self, job: Job, status: int) -> str:
        outcome = job.finish(status)
        if not outcome.failed:
            return outcome.text
        if outcome.details and job.label not in self.failures:
            self._observer.note(outcome.details)
        self.failures[job.label] = f"Seed {job.seed} {outcome.text}; see {job.log_path.name}."
        return f"failed; see {job.log_path}"
