"""One self-contained HTML page about some runs."""

import base64
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from fpharness.analysis.comparison_result import ComparisonResult
from fpharness.analysis.metrics import Evidence
from fpharness.analysis.report.changed_translations import changed_translations
from fpharness.analysis.report.health import health_of, layers_of, rounding_of
from fpharness.analysis.report.interval_bars import intervals_of
from fpharness.analysis.report.plots import colours_of, draw_plots
from fpharness.analysis.report.table import notes_of, rows_of, summaries_of, title_of, verdict_shown
from fpharness.analysis.wording import terms_for


@dataclass(frozen=True)
class Provenance:
    """What it takes to repeat the runs."""

    commands: list[str]
    files: dict[str, str]  # the arms' TOML, by the name that the command gives it
    recipe_name: str
    settings: str  # the whole recipe, as TOML. A script has none
    hashes: dict[str, str]  # of each split's pairs
    versions: list[str]  # more than one if the runs differ, as with the hardware
    hardware: list[str]


def render(comparison: ComparisonResult, evidence: Evidence, provenance: Provenance) -> str:
    loader = PackageLoader("fpharness.analysis.report", "")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    groups, arms = evidence.groups, comparison.modes
    records = [record for records in groups.values() for record in records]
    plots = draw_plots(groups, evidence.loss_margin, any(metrics.shared_cores for metrics in arms.values()))
    return environment.get_template("page.html").render(
        comparison=comparison,
        terms=terms_for(comparison.script),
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
        provenance=provenance,
        unfinished=[record.run.path.name for record in records if record.summary is None],
    )
