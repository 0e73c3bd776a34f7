"""One self-contained HTML page about some runs."""

import base64
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fpharness.experiments.comparison_plan import DEFAULT_MARGIN, read_plan
from fpharness.experiments.comparison_result import ComparisonResult
from fpharness.experiments.figures import Groups, compare_groups, scored_pairs
from fpharness.experiments.plots import draw_plots
from fpharness.experiments.records import group_runs
from fpharness.experiments.table import findings_of, rows_of, title_of
from fpharness.run.folder import RunFolder

_SENTENCES_SHOWN = 8


def _marked(text: str, baseline: str) -> list[tuple[str, bool]]:
    """Each word, and whether it differs from the baseline's translation."""
    words = text.split()
    blocks = SequenceMatcher(None, baseline.split(), words, autojunk=False).get_matching_blocks()
    same = {block.b + offset for block in blocks for offset in range(block.size)}
    return [(word, index not in same) for index, word in enumerate(words)]


def _disagreements(groups: Groups) -> dict[str, Any] | None:
    """Sentences that the modes translate differently, on the baseline's first scored seed."""
    baseline = [record for record in next(iter(groups.values())) if record.scores][:1]
    outputs = {label: pairs[0][1].text("hyp") for label, rs in groups.items() if (pairs := scored_pairs(baseline, rs))}
    if len(outputs) < 2:
        return None
    sources, references, first = (baseline[0].text(kind) for kind in ("src", "ref", "hyp"))
    lines = [i for i in range(len(sources)) if len({output[i] for output in outputs.values()}) > 1]
    shown = [
        {
            "line": i + 1,
            "source": sources[i],
            "reference": references[i],
            "outputs": {label: _marked(output[i], first[i]) for label, output in outputs.items()},
        }
        for i in lines[:: max(1, len(lines) // _SENTENCES_SHOWN)][:_SENTENCES_SHOWN]
    ]
    return {"count": len(lines), "total": len(sources), "seed": baseline[0].recipe.seed, "shown": shown}


def render(comparison: ComparisonResult, groups: Groups) -> str:
    loader = PackageLoader("fpharness.experiments", "")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.get_template("report.html").render(
        comparison=comparison,
        title=title_of(comparison),
        findings=findings_of(comparison),
        rows=rows_of(comparison),
        plots=[(plot, base64.b64encode(plot.svg).decode()) for plot in draw_plots(groups)],
        disagreements=_disagreements(groups),
        unfinished=[r.run.path.name for rs in groups.values() for r in rs if r.summary is None],
    )


def report_on(paths: Sequence[Path], margin: float | None) -> str:
    """The page for run folders, or for the folders of comparisons. The first run is of the baseline."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = [path]
        if plan := read_plan(path):
            margin = margin or plan.margin
            found = [
                info.parent for mode in plan.modes for info in sorted(path.glob(f"{mode}-seed*/run.json"))
            ] or found
        folders |= {folder.resolve(): folder for folder in found}
    groups = group_runs([RunFolder.open(folder) for folder in folders.values()])
    return render(compare_groups(groups, margin or DEFAULT_MARGIN, Path(), {}, {}), groups)
