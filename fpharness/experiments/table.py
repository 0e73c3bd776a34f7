"""A comparison as rows of text, for the terminal, Markdown and HTML alike. Modes are columns, so it stays narrow."""

import math
from collections.abc import Callable
from typing import Any

MISSING = "-"


def _mean(key: str, style: str, unit: float = 1, spread: bool = False) -> Callable[[dict[str, Any]], str]:
    def cell(figures: dict[str, Any]) -> str:
        if (figure := figures[key]) is None:
            return MISSING
        deviation = f" ± {figure['sd'] / unit:{style}}" if spread and figure["sd"] is not None else ""
        return f"{figure['mean'] / unit:{style}}{deviation}"

    return cell


def _plain(key: str, style: str) -> Callable[[dict[str, Any]], str]:
    return lambda figures: MISSING if figures[key] is None else f"{figures[key]:{style}}"


def _power(scale: float) -> str:
    mantissa, exponent = math.frexp(scale)
    return f"2^{exponent - 1}" if mantissa == 0.5 and scale != 1 else f"{scale:.3g}"


def _final_scales(figures: dict[str, Any]) -> str:
    values = sorted(set(figures["loss_scale"]["values"])) if figures["loss_scale"] else []
    return " to ".join(_power(value) for value in dict.fromkeys(values[:1] + values[-1:])) or MISSING


def _time_to_loss(figures: dict[str, Any]) -> str:
    reached = figures["seconds_to_baseline_loss"] or not figures["bleu"]
    return _mean("seconds_to_baseline_loss", ",.1f")(figures) if reached else "not reached"


_ROWS: dict[str, Callable[[dict[str, Any]], str]] = {
    "Verdict": lambda figures: figures["verdict"] if figures["runs"] else "not run",
    "BLEU": _mean("bleu", ".2f", spread=True),
    "Difference": _plain("difference", "+.2f"),
    "95% interval": lambda f: "{:+.2f} to {:+.2f}".format(*f["interval"]) if f["interval"] else MISSING,
    "chrF": _mean("chrf", ".2f", spread=True),
    "Validation loss": _mean("validation_loss", ".4f"),
    "Tokens per second": _mean("tokens_per_second", ",.0f", spread=True),
    "Seconds to baseline loss": _time_to_loss,
    "Peak memory (MiB)": _mean("peak_memory_bytes", ",.0f", 2**20),
    "Bytes per parameter": _plain("bytes_per_parameter", ".3g"),
    "Skips per run": _mean("skipped", ".1f"),
    "Scale changes per run": _mean("scale_changes", ".1f"),
    "Final loss scale": _final_scales,
    "Gradient error": _plain("gradient_error", ".3%"),
    "Underflow share": _plain("underflow_share", ".3%"),
}


def rows_of(comparison: dict[str, Any]) -> list[list[str]]:
    """The header, then each row that has any figure."""
    rows = [[label, *map(cell, comparison["modes"].values())] for label, cell in _ROWS.items()]
    return [["", *comparison["modes"]], *(row for row in rows if set(row[1:]) != {MISSING})]


def title_of(comparison: dict[str, Any]) -> str:
    seeds = max(len(figures["seeds"]) for figures in comparison["modes"].values())
    corpus = " (synthetic corpus)" if comparison["synthetic"] else ""
    split = "validation" if comparison["scored_on"] == "val" else "test"
    return f"{comparison['recipe']}{corpus}, {seeds} seed{'s' * (seeds != 1)}, scored on the {split} set"


def findings_of(comparison: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return [(mode, figures) for mode, figures in comparison["modes"].items() if figures["verdict"] != "baseline"]


def to_markdown(comparison: dict[str, Any]) -> str:
    def escaped(text: str) -> str:
        return "".join(f"\\{char}" if char in "\\|<>[]*`&" else char for char in " ".join(text.split()))

    header, *rows = rows_of(comparison)
    lines = [f"| {' | '.join(map(escaped, row))} |" for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows)]
    findings = [
        f"- **{escaped(mode)}**: {f['verdict']}. {escaped(f['reason'])} {escaped(f['cost'] or '')}".rstrip()
        for mode, f in findings_of(comparison)
    ]
    parts = (f"# {escaped(title_of(comparison))}", "\n".join(lines), "\n".join(findings), comparison["hardware_note"])
    return "\n\n".join(filter(None, parts)) + "\n"
