"""One self-contained HTML page about some runs."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fpharness.analysis import limits
from fpharness.analysis.comparison_folder import ComparisonFolder, Sharing
from fpharness.analysis.comparison_plan import ComparisonPlan
from fpharness.analysis.comparison_result import BatchMetrics, ComparisonResult
from fpharness.analysis.metrics import Evidence, compare_groups
from fpharness.analysis.records import Groups, RunRecord, group_runs
from fpharness.analysis.report.changed_translations import changed_translations
from fpharness.analysis.report.health import health_of, layers_of, rounding_of
from fpharness.analysis.report.interval_bars import intervals_of
from fpharness.analysis.report.plots import colours_of, draw_plots
from fpharness.analysis.report.table import notes_of, rows_of, summaries_of, title_of, verdict_shown
from fpharness.errors import InputError
from fpharness.experiments.compare.provenance import provenance_of
from fpharness.run.folder import RunFolder


def render(comparison: ComparisonResult, evidence: Evidence) -> str:
    loader = PackageLoader("fpharness.analysis.report", "")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    groups, arms = evidence.groups, comparison.modes
    records = [record for records in groups.values() for record in records]
    plots = draw_plots(groups, any(metrics.shared_cores for metrics in arms.values()))
    return environment.get_template("page.html").render(
        comparison=comparison,
        title=title_of(comparison),
        verdicts={label: verdict_shown(metrics) for label, metrics in arms.items()},
        colours=colours_of(groups),
        intervals=intervals_of(comparison),
        levels=sorted({f.held_out_loss.level for f in arms.values() if f.held_out_loss and f.held_out_loss.level}),
        findings=summaries_of(comparison),
        notes=notes_of(comparison),
        rows=rows_of(comparison),
        plots=[(plot, base64.b64encode(plot.svg).decode()) for plot in plots],
        health=[health_of(record) for record in records],
        layers=layers_of(groups),
        rounding=rounding_of(groups),
        translations=changed_translations(groups),
        provenance=provenance_of(evidence),
        unfinished=[record.run.path.name for record in records if record.summary is None],
    )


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
    groups = {label: [RunRecord(RunFolder.open(run.path)) for run in folder.runs_of(label)] for label in plan.modes}
    if not any(groups.values()):
        raise InputError(f"{folder.path} has no run yet. To go on: fpharness compare --out {folder.quoted}")
    return groups


def report_on(paths: Sequence[Path], margin: float | None, loss_margin: float | None = None) -> str:
    """The page for run folders, or for the folders of comparisons. The first run is of the baseline."""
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
        evidence = Evidence(groups, *margins, folder.sharing(), folder, measured=_measured_earlier(folder))
    else:
        runs: dict[Path, Path] = {}
        for path in paths:
            found = [path]
            if path in comparisons:
                folder, plan = comparisons[path]
                found = [run.path for label in plan.modes for run in folder.runs_of(label)] or found
            runs |= {each.resolve(): each for each in found}
        evidence = Evidence(group_runs([*map(RunFolder.open, runs.values())]), *margins, _sharing_of([*runs]))
    return render(compare_groups(evidence), evidence)
