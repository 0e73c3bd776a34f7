"""``report``: the page for runs or comparisons that are already there."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fpharness.advice import limits
from fpharness.compare.folder import ComparisonFolder, Sharing
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.report.formats import PAGES, table_or_figure
from fpharness.compare.report.page import render
from fpharness.compare.report.provenance import provenance_of
from fpharness.compare.results.metrics import ComparedRuns, compare_groups
from fpharness.compare.results.records import Groups, group_runs
from fpharness.compare.results.result import BatchMetrics, ComparisonResult
from fpharness.errors import InputError
from fpharness.run.files.folder import RunFolder
from fpharness.translation.experiments.records import record_of


def _measured_earlier(folder: ComparisonFolder) -> dict[str, BatchMetrics]:
    with suppress(OSError, InputError):
        arms = ComparisonResult.read(folder.result_path).modes
        return {label: BatchMetrics(**f.model_dump(include={*BatchMetrics.model_fields})) for label, f in arms.items()}
    return {}


def _sharing_of(runs: Sequence[Path]) -> Sharing:
    """What their comparisons noted, for runs that are named one by one."""
    noted = [(path.name, ComparisonFolder(path.parent).sharing()) for path in runs]
    return Sharing(
        side_by_side=[name for name, sharing in noted if name in sharing.side_by_side],
        other_work={name: sharing.other_work[name] for name, sharing in noted if name in sharing.other_work},
    )


def _groups_of(folder: ComparisonFolder, plan: ComparisonPlan) -> Groups:
    groups = {label: [record_of(RunFolder.open_any(run.path)) for run in folder.runs_of(label)] for label in plan.modes}
    if not any(groups.values()):
        raise InputError(f"{folder.path} has no run yet. To go on: fpharness compare --out {folder.quoted}")
    return groups


def report_on(paths: Sequence[Path], suffix: str, margin: float | None, loss_margin: float | None) -> str | bytes:
    """The report for run folders, or for the folders of comparisons. The first run is of the baseline."""
    comparisons = {path: (folder, plan) for path in paths if (plan := (folder := ComparisonFolder(path)).plan())}
    plans = [plan for _, plan in comparisons.values()]
    if margin is None:
        margin = plans[0].margin if plans else limits.DEFAULT_MARGIN
    if loss_margin is None:
        loss_margin = plans[0].loss_margin if plans else limits.DEFAULT_LOSS_MARGIN
    margins = limits.check_margin(margin), limits.check_loss_margin(loss_margin)

    if len(paths) == 1 and comparisons:
        folder, plan = comparisons[paths[0]]
        groups = _groups_of(folder, plan)
        compared = ComparedRuns(
            groups, *margins, folder.sharing(), folder, measured=_measured_earlier(folder), sweep=plan.sweep
        )
    else:
        runs: dict[Path, Path] = {}
        for path in paths:
            found = [path]
            if path in comparisons:
                folder, plan = comparisons[path]
                found = [run.path for label in plan.modes for run in folder.runs_of(label)] or found
            runs |= {each.resolve(): each for each in found}
        records = [record_of(RunFolder.open_any(path)) for path in runs.values()]
        if len({record.setup.is_script for record in records}) > 1:
            raise InputError("Some of these runs are a script's, and some are of `fpharness train`. Name one kind.")
        compared = ComparedRuns(group_runs(records), *margins, _sharing_of([*runs]))
    comparison = compare_groups(compared)
    if suffix in PAGES:
        return render(comparison, compared, provenance_of(compared))
    return table_or_figure(comparison, suffix)
