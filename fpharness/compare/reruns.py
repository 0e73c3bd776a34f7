"""Repeating a run, if that could remove an objection to a verdict.

An objection is a reason why an arm's runs cannot support a verdict; see ``verdicts/objections.py``. Three kinds may
go away when a run is repeated:

- The user has fixed the cause since the last time, for example by restoring a config file.
- The first run drew random numbers to build a data cache, so it saw other batches than the runs that read that cache.
- Two runs with one seed differ, and only a repeat of the baseline's run can show whether that is by chance.

All three apply only to scripts, so a recipe's run is never repeated.
"""

from collections.abc import Callable
from pathlib import Path

from fpharness.compare.jobs import Job
from fpharness.compare.results.records import Groups, paired
from fpharness.compare.runner import Runner
from fpharness.compare.source import JobSource
from fpharness.compare.verdicts.objections import Objection, objection_to
from fpharness.compare.verdicts.one_experiment import UNPAIRED_REMEDY, cache_builders
from fpharness.observer import Observer
from fpharness.run.files.folder import RunFolder


class Reruns:
    def __init__(self, source: JobSource, runner: Runner, observer: Observer) -> None:
        self._source, self._runner, self._observer = source, runner, observer
        self._may_run = source.draft.missing_consent is None
        self._already_rerun: set[Path] = set()
        self._repeat: Job | None = None

    def discard_incomparable_runs(self, read_groups: Callable[[], Groups]) -> None:
        """Discard the newest runs until the rest are comparable.

        The discarded runs are then trained again, since the user may have fixed the cause.
        """
        if not self._may_run:
            return
        baseline, *arms = self._source.draft.plan.modes
        for label in arms:
            while (objection := objection_to(label, groups := read_groups())) and not objection.comparable:
                holds_without_the_arm = objection_to(label, {**groups, label: []}) == objection
                suspects = groups[baseline if holds_without_the_arm else label]
                start_times = {record.run: record.script.began for record in suspects if record.script}
                if not start_times:
                    break
                self._runner.discard(max(start_times, key=start_times.__getitem__))
                for record in groups[baseline]:
                    self._runner.discard(RunFolder(record.run.repeat_path))

    def standing_objection(self, label: str, groups: Groups, waiting: list[Job]) -> Objection | None:
        """Return the objection to an arm, if there is one.

        If another run could remove the objection, add that run to ``waiting`` and return None.
        """
        objection = objection_to(label, groups)
        if objection is None and self._runner.last_ended:
            self._rerun_cache_builders(label, groups, waiting)
        if objection is None or objection.remedy != UNPAIRED_REMEDY or not self._may_run:
            return objection
        baseline_label, baseline = next(iter(groups.items()))
        if self._repeat is None and not any(record.repeat() for record in baseline):
            first, _ = paired(baseline, groups[label])[0]
            self._observer.note(f"{objection.cause}. Repeating {first.name}, to see whether that is by chance.")
            folder = RunFolder(first.run.repeat_path)
            self._repeat = self._source.job(baseline_label, first.setup.seed, folder, loss_only=False)
            waiting.insert(0, self._repeat)
        repeat_is_pending = self._repeat and not (self._repeat.done or baseline_label in self._runner.failures)
        return None if repeat_is_pending else objection

    def _rerun_cache_builders(self, label: str, groups: Groups, waiting: list[Job]) -> None:
        baseline_label, baseline = next(iter(groups.items()))
        for record in cache_builders(baseline, groups[label]):
            if record.run.path not in self._already_rerun:
                self._observer.note(f"{record.name} used up random numbers to build a cache, so it runs again.")
                self._already_rerun.add(record.run.path)
                self._runner.discard(record.run)
                its_label = baseline_label if record in baseline else label
                waiting.insert(0, self._source.job(its_label, record.setup.seed, record.run, loss_only=False))
