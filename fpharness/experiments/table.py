"""A comparison as rows of text, for the terminal, Markdown and HTML alike. Modes are columns, so it stays narrow."""

import math
from collections.abc import Callable

from fpharness.experiments.comparison_result import ComparisonResult, ModeFigures, Spread

MISSING = "-"


def _mean(figure: Spread | None, style: str, unit: float = 1, spread: bool = False) -> str:
    if figure is None:
        return MISSING
    deviation = f" ± {figure.sd / unit:{style}}" if spread and figure.sd is not None else ""
    return f"{figure.mean / unit:{style}}{deviation}"


def _plain(figure: float | None, style: str) -> str:
    return MISSING if figure is None else f"{figure:{style}}"


def _power(scale: float) -> str:
    mantissa, exponent = math.frexp(scale)
    return f"2^{exponent - 1}" if mantissa == 0.5 and scale != 1 else f"{scale:.3g}"


def _final_scales(figures: ModeFigures) -> str:
    values = sorted(set(figures.loss_scale.values)) if figures.loss_scale else []
    return " to ".join(_power(value) for value in dict.fromkeys(values[:1] + values[-1:])) or MISSING


def _time_to_loss(figures: ModeFigures) -> str:
    reached = figures.seconds_to_baseline_loss or not figures.bleu
    return _mean(figures.seconds_to_baseline_loss, ",.1f") if reached else "not reached"


_ROWS: dict[str, Callable[[ModeFigures], str]] = {
    "Verdict": lambda f: f.verdict if f.runs else "not run",
    "BLEU": lambda f: _mean(f.bleu, ".2f", spread=True),
    "Difference": lambda f: _plain(f.difference, "+.2f"),
    "95% interval": lambda f: "{:+.2f} to {:+.2f}".format(*f.interval) if f.interval else MISSING,
    "chrF": lambda f: _mean(f.chrf, ".2f", spread=True),
    "Validation loss": lambda f: _mean(f.validation_loss, ".4f"),
    "Tokens per second": lambda f: _mean(f.tokens_per_second, ",.0f", spread=True),
    "Seconds to baseline loss": _time_to_loss,
    "Peak memory (MiB)": lambda f: _mean(f.peak_memory_bytes, ",.0f", 2**20),
    "Bytes per parameter": lambda f: _plain(f.bytes_per_parameter, ".3g"),
    "Skips per run": lambda f: _mean(f.skipped, ".1f"),
    "Scale changes per run": lambda f: _mean(f.scale_changes, ".1f"),
    "Final loss scale": _final_scales,
    "Gradient error": lambda f: _plain(f.gradient_error, ".3%"),
    "Underflow share": lambda f: _plain(f.underflow_share, ".3%"),
}


def rows_of(comparison: ComparisonResult) -> list[list[str]]:
    """The header, then each row that has any figure."""
    rows = [[label, *map(cell, comparison.modes.values())] for label, cell in _ROWS.items()]
    return [["", *comparison.modes], *(row for row in rows if set(row[1:]) != {MISSING})]


def title_of(comparison: ComparisonResult) -> str:
    seeds = max(len(figures.seeds) for figures in comparison.modes.values())
    corpus = " (synthetic corpus)" if comparison.synthetic else ""
    split = "validation" if comparison.scored_on == "val" else "test"
    return f"{comparison.recipe}{corpus}, {seeds} seed{'s' * (seeds != 1)}, scored on the {split} set"


def findings_of(comparison: ComparisonResult) -> list[tuple[str, ModeFigures]]:
    return [(mode, figures) for mode, figures in comparison.modes.items() if figures.verdict != "baseline"]


def to_markdown(comparison: ComparisonResult) -> str:
    def escaped(text: str) -> str:
        return "".join(f"\\{char}" if char in "\\|<>[]*`&" else char for char in " ".join(text.split()))

    header, *rows = rows_of(comparison)
    lines = [f"| {' | '.join(map(escaped, row))} |" for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows)]
    findings = [
        f"- **{escaped(mode)}**: {f.verdict}. {escaped(f.reason)} {escaped(f.cost or '')}".rstrip()
        for mode, f in findings_of(comparison)
    ]
    parts = (f"# {escaped(title_of(comparison))}", "\n".join(lines), "\n".join(findings), comparison.hardware_note)
    return "\n\n".join(filter(None, parts)) + "\n"
