"""One self-contained HTML page about some runs."""

import base64
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from fpharness.compare.report.changed_translations import changed_translations
from fpharness.compare.report.health import health_of, layers_of, rounding_of
from fpharness.compare.report.ladder import ladder_of
from fpharness.compare.report.plots import draw_plots, draw_sweep, drawing, image_of
from fpharness.compare.report.table import headline_of, notes_of, rows_of, summaries_of, sweep_rows, title_of
from fpharness.compare.results.metrics import ComparedRuns
from fpharness.compare.results.records import is_low_precision
from fpharness.compare.results.result import ComparisonResult
from fpharness.compare.verdicts.wording import terms_for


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


def render(comparison: ComparisonResult, compared: ComparedRuns, provenance: Provenance) -> str:
    loader = PackageLoader("fpharness.compare.report", "")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    groups, arms = compared.groups, comparison.modes
    records = [record for records in groups.values() for record in records]
    environment.filters["as_url"] = lambda svg: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    with drawing():
        plots = list(draw_plots(groups, compared.loss_margin, any(metrics.shared_cores for metrics in arms.values())))
        swept = list(draw_sweep(comparison.sweep, groups)) if comparison.sweep else []
        ladder = image_of(figure) if (figure := ladder_of(comparison)) else None
    return environment.get_template("page.html").render(
        comparison=comparison,
        terms=terms_for(comparison.script),
        title=title_of(comparison),
        headline=headline_of(comparison, [label for label in groups if is_low_precision(groups[label])]),
        ladder=ladder,
        swept=swept,
        sweep_rows=sweep_rows(comparison),
        findings=summaries_of(comparison),
        notes=notes_of(comparison),
        rows=rows_of(comparison),
        plots=plots,
        health=[health_of(record) for record in records],
        layers=layers_of(groups),
        rounding=rounding_of(groups),
        translations=changed_translations(groups),
        provenance=provenance,
        unfinished=[record.run.path.name for record in records if record.summary is None],
    )
