"""Renders a comparison's table or main figure in the file format that a suffix names."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from fpharness.compare.report.main_figure import main_figure
from fpharness.compare.report.plots import drawing, image_of
from fpharness.compare.report.table import rows_of, title_of, to_markdown, verdict_shown
from fpharness.compare.results.result import ArmMetrics, ComparisonResult
from fpharness.errors import InputError

PAGES = (".html", ".htm")
_IMAGES = (".svg", ".pdf", ".png")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "×": r"$\times$", "[": "{[}", "*": "{*}"}
_LATEX |= {char: f"\\{char}" for char in "&%$#_{}"}


def _columns(metrics: ArmMetrics) -> Iterator[tuple[str, str | float | None]]:
    yield "verdict", verdict_shown(metrics)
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
    """Return a row of plain numbers for each arm. A label that looks like a formula gets a leading apostrophe."""
    rows = [
        {"arm": f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label}
        | {name: value for name, value in _columns(metrics) if value is not None}
        for label, metrics in comparison.modes.items()
    ]
    columns = dict.fromkeys(name for row in sorted(rows, key=len)[::-1] for name in row)  # in the fullest row's order
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def to_latex(comparison: ComparisonResult) -> str:
    """Return a ``tabular`` that needs no LaTeX package."""

    def escaped(text: str) -> str:
        return "".join(_LATEX.get(char, char) for char in " ".join(text.split()))

    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in rows_of(comparison))
    opening = rf"\begin{{tabular}}{{l{'r' * len(comparison.modes)}}}"
    lines = [f"% {escaped(title_of(comparison))}", opening, r"\hline", header, r"\hline", *rows, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])


_TABLES = {".md": to_markdown, ".csv": to_csv, ".tex": to_latex}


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
