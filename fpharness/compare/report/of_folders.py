"""The ``report`` command: a report on existing runs or comparisons, from their folders alone."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fpharness.advice import limits
from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.forecast.runs import added_labels
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.report.formats import PAGES, table_or_figure
from fpharness.compare.report.page import render
from fpharness.compare.results.metrics import ComparedRuns, compare_groups
from fpharness.compare.results.records import group_runs
from fpharness.compare.results.result import BatchMetrics, ComparisonResult
from fpharness.compare.source import RunReader
from fpharness.errors import InputError
from fpharness.run.files.folder import RunFolder


def report_on(
    paths: Sequence[Path], reader: RunReader, suffix: str, margin: float | None, loss_margin: float | None
) -> str | bytes:
    """Return the report in the format that ``suffix`` names. The first run found in ``paths`` is the baseline."""
    plans = {path: plan for path in paths if (plan := ComparisonFolder(path).plan())}
    first_plan = next(iter(plans.values()), None)
    if margin is None:
        margin = first_plan.margin if first_plan else limits.DEFAULT_MARGIN
    if loss_margin is None and first_plan:
        loss_margin = first_plan.loss_margin
    margins = limits.check_margin(margin), limits.check_loss_margin(loss_margin)

    if first_plan and len(paths) == 1:
        compared = _read_comparison(ComparisonFolder(paths[0]), first_plan, reader, margins)
    else:
        runs = {run.resolve(): run for path in paths for run in _runs_in(path, plans.get(path))}.values()
        records = [reader.record_of(RunFolder.open_any(run)) for run in runs]
        compared = ComparedRuns(group_runs(records), *margins)
    result = compare_groups(compared)
    if suffix in PAGES:
        return render(result, compared, reader.provenance_of(compared))
    return table_or_figure(result, suffix)


def _read_comparison(
    folder: ComparisonFolder, plan: ComparisonPlan, reader: RunReader, margins: tuple[float, float]
) -> ComparedRuns:
    groups, added = (
        {label: [reader.record_of(RunFolder.open_any(run.path)) for run in folder.runs_of(label)] for label in labels}
        for labels in (plan.modes, added_labels(plan))
    )
    if not any(groups.values()):
        raise InputError(f"{folder.path} has no run yet. To go on: fpharness compare --out {folder.quoted}")
    measured = {}
    # The batch metrics cannot be measured without a model, so reuse the ones that `compare` stored.
    with suppress(OSError, InputError):
        for label, metrics in ComparisonResult.read(folder.result_path).modes.items():
            measured[label] = BatchMetrics(**metrics.model_dump(include=set(BatchMetrics.model_fields)))
    return ComparedRuns(groups, *margins, folder, plan, added, measured=measured)


def _runs_in(path: Path, plan: ComparisonPlan | None) -> list[Path]:
    """Return the runs of the comparison in ``path``, or else ``path`` itself."""
    labels = plan.modes if plan else []
    return [run.path for label in labels for run in ComparisonFolder(path).runs_of(label)] or [path]
