"""Renders a comparison's table or main figure in the file format that a suffix names."""

from collections.abc import Iterator
from pathlib import Path

from fpharness.compare.report import table
from fpharness.compare.report.main_figure import main_figure
from fpharness.compare.report.markup import csv_table, latex_table
from fpharness.compare.report.plots import drawing, image_of
from fpharness.compare.results.result import ArmMetrics, ComparisonResult
from fpharness.errors import InputError

PAGES = (".html", ".htm")
_IMAGES = (".svg", ".pdf", ".png")


def _columns(metrics: ArmMetrics) -> Iterator[tuple[str, str | float | None]]:
    yield "verdict", table.verdict_shown(metrics)
    yield "seeds", len(metrics.seeds)
    if loss := metrics.held_out_loss:
        yield from ((name, getattr(loss, name)) for name in ("loss", "difference", "low", "high"))
        yield "difference_in_fp32", loss.in_fp32.difference if loss.in_fp32 else None
    for name in ("bleu", "chrf", "tokens_per_second", "updates_per_second", "peak_memory_bytes", "skipped"):
        yield name, spread.mean if (spread := getattr(metrics, name)) else None
    for name in ("speed_ratio", "memory_ratio"):
        yield name, ratio.ratio if (ratio := getattr(metrics, name)) else None
    yield "coverage", metrics.coverage
    yield "trend", metrics.trend
    for name in ("updates", "verdict", "difference", "low", "high") if metrics.forecast else ():
        yield f"forecast_{name}", getattr(metrics.forecast, name)
    for name, spread in (metrics.figures or {}).items():
        yield f"logged {name}", spread.mean if spread else None


def to_csv(comparison: ComparisonResult) -> str:
    """Return a row of plain numbers for each arm."""
    signatures = {f"{metric}_signature": text for metric, text in table.shown_signatures(comparison).items()}
    return csv_table([{"arm": label, **dict(_columns(arm)), **signatures} for label, arm in comparison.modes.items()])


def to_latex(comparison: ComparisonResult) -> str:
    comment = f"{table.title_of(comparison)}. {comparison.answer or ''}"
    return latex_table(table.rows_of(comparison), comment, table.signature_lines(table.shown_signatures(comparison)))


_TABLES = {".md": table.to_markdown, ".csv": to_csv, ".tex": to_latex}


def suffix_of(output: Path) -> str:
    if (suffix := output.suffix.lower()) not in (*PAGES, *_TABLES, *_IMAGES):
        raise InputError(
            f"The format of --output follows its suffix, and {output.name} has no known suffix. Use .html for the "
            f"page, {', '.join(_TABLES)} for the table, or {', '.join(_IMAGES)} for the main figure."
        )
    return suffix


def table_or_figure(comparison: ComparisonResult, suffix: str) -> str | bytes:
    if suffix in _TABLES:
        return _TABLES[suffix](comparison)
    with drawing():
        if (figure := main_figure(comparison)) is None:
            raise InputError("The figure plots each arm's held-out loss against a baseline, and no arm here has one.")
        return image_of(figure, suffix[1:])
