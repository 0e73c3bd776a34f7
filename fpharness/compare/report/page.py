"""Renders a comparison as one self-contained HTML page, from the template ``page.html``."""

import base64

from jinja2 import Environment, PackageLoader, StrictUndefined

from fpharness.compare.report import health, table
from fpharness.compare.report.changed_translations import changed_translations
from fpharness.compare.report.main_figure import main_figure
from fpharness.compare.report.plots import draw_plots, draw_sweep, drawing, image_of
from fpharness.compare.report.provenance import Provenance
from fpharness.compare.results.metrics import ComparedRuns
from fpharness.compare.results.records import is_low_precision
from fpharness.compare.results.result import ComparisonResult


def render(comparison: ComparisonResult, compared: ComparedRuns, provenance: Provenance) -> str:
    loader = PackageLoader("fpharness.compare.report", "")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    groups, arms = compared.groups, comparison.modes
    environment.filters["as_url"] = lambda svg: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    with drawing():
        plots = list(draw_plots(groups, compared.loss_margin, any(metrics.shared_cores for metrics in arms.values())))
        sweep_plots = list(draw_sweep(comparison.sweep, groups)) if comparison.sweep else []
        main_image = image_of(figure) if (figure := main_figure(comparison)) else None
    return environment.get_template("page.html").render(
        comparison=comparison,
        title=table.title_of(comparison),
        headline=table.headline_of(comparison, [label for label in groups if is_low_precision(groups[label])]),
        main_image=main_image,
        about_horizon_command=table.ABOUT_HORIZON_COMMAND,
        sweep_plots=sweep_plots,
        sweep_rows=table.sweep_rows(comparison),
        summaries=table.summaries_of(comparison),
        notes=table.notes_of(comparison),
        rows=table.rows_of(comparison),
        plots=plots,
        records=compared.records,
        describe_skip=health.describe_skip,
        describe_spans=health.describe_spans,
        layers=health.layers_of(groups),
        rounding=health.rounding_of(groups),
        translations=changed_translations(groups),
        provenance=provenance,
        unfinished=[record.run.path.name for record in compared.records if record.summary is None],
    )
