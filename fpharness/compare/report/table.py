"""A comparison as rows of text, for the terminal, Markdown and HTML alike. Modes are columns, so it stays narrow."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from fpharness.advice.terms import NATS, Terms
from fpharness.compare.results.answer import coverage_phrase
from fpharness.compare.results.pairing import CONTROL
from fpharness.compare.results.result import (
    ArmMetrics,
    ComparisonResult,
    HeldOutLoss,
    LossMetrics,
    Ratio,
    Spread,
)
from fpharness.compare.verdicts.speed_and_memory import describe_ratio
from fpharness.compare.verdicts.wording import percent, terms_for

MISSING = "-"
_NOT_REACHED = "not reached"
_MARKUP = re.compile(r"[\\|<>\[\]*`&~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is plain text


def _mean(figure: Spread | None, style: str, unit: float = 1, spread: bool = False) -> str:
    if figure is None:
        return MISSING
    deviation = f" ± {figure.sd / unit:{style}}" if spread and figure.sd is not None else ""
    return f"{figure.mean / unit:{style}}{deviation}"


def number_cell(figure: float | None, style: str) -> str:
    return MISSING if figure is None else f"{figure:{style}}"


def _power(scale: float) -> str:
    mantissa, exponent = math.frexp(scale)
    return f"2^{exponent - 1}" if mantissa == 0.5 and scale != 1 else f"{scale:.3g}"


def _final_scales(metrics: ArmMetrics) -> str:
    values = sorted(set(metrics.loss_scale.values)) if metrics.loss_scale else []
    return " to ".join(_power(value) for value in dict.fromkeys(values[:1] + values[-1:])) or MISSING


def _time_to_loss(metrics: ArmMetrics) -> str:
    if not (metrics.seconds_to_baseline_loss or metrics.bleu or metrics.updates_per_second):
        return MISSING
    return _mean(metrics.seconds_to_baseline_loss, ",.1f") if metrics.seconds_to_baseline_loss else _NOT_REACHED


def _held_out_cell(cell: Callable[[HeldOutLoss], str]) -> Callable[[Any], str]:
    return lambda metrics: cell(metrics.held_out_loss) if metrics.held_out_loss else MISSING


def _difference(metrics: LossMetrics | None, terms: Terms) -> str:
    return MISSING if metrics is None or metrics.difference is None else terms.number(metrics.difference)


def _bounds(metrics: LossMetrics | None, terms: Terms) -> str:
    if metrics is None or metrics.low is None or metrics.high is None:
        return MISSING
    return f"{terms.number(metrics.low)} to {terms.number(metrics.high)}"


def _timed(cell: Callable[[ArmMetrics], str]) -> Callable[[ArmMetrics], str]:
    return lambda metrics: cell(metrics) + (" (shared)" if metrics.shared_cores and cell(metrics)[0].isdigit() else "")


def _ratio(ratio: Ratio | None) -> str:
    return describe_ratio(ratio) if ratio else MISSING


def verdict_shown(metrics: ArmMetrics) -> str:
    return "not run" if not metrics.runs else metrics.held_out_loss.verdict if metrics.held_out_loss else MISSING


def loss_rows(terms: Terms = NATS) -> dict[str, Callable[[Any], str]]:
    cells: dict[str, Callable[[HeldOutLoss], str]] = {
        "Held-out loss": lambda loss: number_cell(loss.loss, ".4f" if terms.is_nats else ".5g"),
        "Loss difference": lambda loss: _difference(loss, terms),
        "Its interval": lambda loss: _bounds(loss, terms),
        "Perplexity": lambda loss: number_cell(loss.perplexity, ".5g"),
        "Difference, run in FP32": lambda loss: _difference(loss.in_fp32, terms),
    }
    return {label: _held_out_cell(cell) for label, cell in cells.items()}


def _figure_cell(name: str) -> Callable[[ArmMetrics], str]:
    return lambda metrics: _mean((metrics.figures or {}).get(name), ".4g", spread=True)


_ROWS: dict[str, Callable[[ArmMetrics], str]] = {
    "BLEU": lambda f: _mean(f.bleu, ".2f", spread=True),
    "BLEU difference": lambda f: number_cell(f.difference, "+z.2f"),
    "Its 95% interval": lambda f: "{:+z.2f} to {:+z.2f}".format(*f.interval) if f.interval else MISSING,
    "By BLEU alone": lambda f: f.verdict if f.difference is not None else MISSING,
    "chrF": lambda f: _mean(f.chrf, ".2f", spread=True),
    "Speed ratio": lambda f: _ratio(f.speed_ratio),
    "Memory ratio": lambda f: _ratio(f.memory_ratio),
    "Tokens per second": _timed(lambda f: _mean(f.tokens_per_second, ",.0f", spread=not f.shared_cores)),
    "Updates per second": _timed(lambda f: _mean(f.updates_per_second, ",.1f", spread=not f.shared_cores)),
    "Seconds to baseline loss": _timed(_time_to_loss),
    "Peak memory (MiB)": lambda f: _mean(f.peak_memory_bytes, ",.0f", 2**20),
    "Bytes per parameter": lambda f: number_cell(f.bytes_per_parameter, ".3g"),
    "Skips per run": lambda f: _mean(f.skipped, ".1f"),
    "Scale changes per run": lambda f: _mean(f.scale_changes, ".1f"),
    "Final loss scale": _final_scales,
    "Gradient error": lambda f: number_cell(f.gradient_error, ".3%"),
    "Underflow share": lambda f: number_cell(f.underflow_share, ".3%"),
}


def _seeds_differ(comparison: ComparisonResult) -> bool:
    return len({len(metrics.seeds) for metrics in comparison.modes.values() if metrics.seeds}) > 1


def rows_of(comparison: ComparisonResult) -> list[list[str]]:
    """The header, then each row that has any figure."""
    figures = {name: _figure_cell(name) for metrics in comparison.modes.values() for name in metrics.figures or ()}
    cells = [
        ("Verdict", verdict_shown),
        *loss_rows(terms_for(comparison.script)).items(),
        ("FLOPs in its format", lambda metrics: MISSING if metrics.coverage is None else percent(metrics.coverage)),
        *figures.items(),
        *_ROWS.items(),
    ]
    if _seeds_differ(comparison):
        cells.insert(1, ("Seeds", lambda metrics: str(len(metrics.seeds))))
    rows = [[label, *map(cell, comparison.modes.values())] for label, cell in cells]
    # A loop that logs no training loss has no time to a loss, not even in its baseline.
    return [["", *comparison.modes], *(row for row in rows if set(row[1:]) - {MISSING, _NOT_REACHED})]


def sweep_rows(comparison: ComparisonResult) -> list[list[str]]:
    """The held-out loss of each arm at each value, on the seed that chose."""
    if not (sweep := comparison.sweep) or not sweep.losses:
        return []
    rows = [[sweep.key, *sweep.losses]]
    for value, losses in zip(sweep.values, zip(*sweep.losses.values(), strict=True), strict=True):
        rows.append([value, *(f"{loss:.5g}" if math.isfinite(loss) else "no result" for loss in losses)])
    return [*rows, ["Best", *map(sweep.best, sweep.losses)]]


def headline_of(comparison: ComparisonResult, low_precision: Collection[str]) -> dict[str, list[str]]:
    """Return the arms by verdict. Those that have the same coverage share a phrase."""
    found: dict[str, dict[str, list[str]]] = {
        verdict: {} for verdict in ("no_worse", "inconclusive", "withheld", "worse", "diverged", "not run")
    }
    for label, metrics in comparison.modes.items():
        withheld = metrics.runs and metrics.held_out_loss and metrics.held_out_loss.withheld
        if (verdict := "withheld" if withheld else verdict_shown(metrics)) in found:
            covered = coverage_phrase(metrics.coverage if label in low_precision else None)
            found[verdict].setdefault(covered, []).append(label)
    return {
        verdict: [", ".join(labels) + covered for covered, labels in phrases.items()]
        for verdict, phrases in found.items()
        if phrases
    }


def title_of(comparison: ComparisonResult) -> str:
    counts = sorted({len(metrics.seeds) for metrics in comparison.modes.values() if metrics.seeds}) or [0]
    seeds = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    corpus = " (synthetic corpus)" if comparison.synthetic else ""
    split = "validation" if comparison.scored_on == "val" else "test"
    scores = "" if comparison.script else f", with BLEU and chrF on the {split} set"
    return f"{comparison.recipe}{corpus}, {seeds} seed{'' if seeds == '1' else 's'}{scores}"


@dataclass(frozen=True)
class ArmSummary:
    label: str
    verdict: str
    sentences: list[str]
    withheld: bool


def summaries_of(comparison: ComparisonResult) -> list[ArmSummary]:
    findings = []
    for label, metrics in comparison.modes.items():
        if (verdict := verdict_shown(metrics)) == "baseline" or not (loss := metrics.held_out_loss):
            continue
        by_bleu = loss.difference is None or metrics.verdict in {"worse", "better"} - {verdict}  # else it adds nothing
        bleu = (
            f"By BLEU alone: {metrics.verdict}. {metrics.reason}" if by_bleu and metrics.difference is not None else ""
        )
        if label == CONTROL:  # its speed is the baseline's
            sentences = ["It is the baseline with its initial weights nudged, so it shows what rounding alone does."]
            sentences += [loss.reason, bleu]
        else:
            sentences = [loss.reason, metrics.unpaired or "", bleu, metrics.cost or ""]
        findings.append(
            ArmSummary(label, verdict, [sentence for sentence in sentences if sentence], bool(loss.withheld))
        )
    return findings


def notes_of(comparison: ComparisonResult) -> list[str]:
    """What goes under the findings."""
    shared = any(metrics.shared_cores for metrics in comparison.modes.values())
    timings = "Timings marked (shared) include runs that did not have the machine to themselves." if shared else ""
    seeds = "The baseline's loss is a mean over all of its seeds, and each difference is over that arm's own."
    return [note for note in (_seeds_differ(comparison) and seeds, comparison.hardware_note, timings) if note]


def to_markdown(comparison: ComparisonResult) -> str:
    def escaped(text: str) -> str:
        return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))

    def table(header: list[str], *rows: list[str]) -> str:
        rule = ["---", *["---:"] * (len(header) - 1)]
        return "\n".join(f"| {' | '.join(map(escaped, row))} |" for row in (header, rule, *rows))

    findings = [
        f"- **{escaped(f.label)}**: {f.verdict}. {escaped(' '.join(f.sentences))}" for f in summaries_of(comparison)
    ]
    parts = (
        f"# {escaped(title_of(comparison))}",
        escaped(f"{comparison.answer or ''} {comparison.scope or ''}"),
        *(f"**Warning:** {escaped(warning)}" for warning in comparison.warnings or ()),
        *(table(*rows) for rows in (rows_of(comparison), sweep_rows(comparison)) if rows),
        "\n".join(findings),
        *notes_of(comparison),
    )
    return "\n\n".join(filter(None, parts)) + "\n"
