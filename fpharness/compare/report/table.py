"""A comparison as rows of text, for the terminal, Markdown and HTML. Arms are columns, which keeps the table narrow."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from fpharness.advice.terms import NATS, Terms, percent
from fpharness.compare.report.markup import markdown_table
from fpharness.compare.results.answer import coverage_phrase
from fpharness.compare.results.pairing import CONTROL
from fpharness.compare.results.result import ArmMetrics, ComparisonResult, Forecast, HeldOutLoss, JudgedLoss, Spread
from fpharness.compare.verdicts.speed_and_memory import describe_ratio
from fpharness.markdown import escaped
from fpharness.run.files.summary import metric_name

_MISSING = "-"
_NOT_REACHED = "not reached"
_ABOUT_CONTROL = "This is the baseline with slightly perturbed initial weights. It shows what rounding alone can do."
ABOUT_HORIZON_COMMAND = (
    "In a longer run, the gap can pass the margin. To forecast it, give your real length to --horizon:"
)


def _mean(value: Spread | None, style: str, unit: float = 1, spread: bool = False) -> str:
    if value is None:
        return _MISSING
    deviation = f" ± {value.sd / unit:{style}}" if spread and value.sd is not None else ""
    return f"{value.mean / unit:{style}}{deviation}"


def number_cell(value: float | None, style: str) -> str:
    return _MISSING if value is None else f"{value:{style}}"


def _power(scale: float) -> str:
    mantissa, exponent = math.frexp(scale)
    return f"2^{exponent - 1}" if mantissa == 0.5 and scale != 1 else f"{scale:.3g}"


def _final_scales(metrics: ArmMetrics) -> str:
    values = sorted(set(metrics.loss_scale.values)) if metrics.loss_scale else []
    return " to ".join(_power(value) for value in dict.fromkeys(values[:1] + values[-1:])) or _MISSING


def _time_to_loss(metrics: ArmMetrics) -> str:
    if not (metrics.seconds_to_baseline_loss or metrics.bleu or metrics.updates_per_second):
        return _MISSING
    return _mean(metrics.seconds_to_baseline_loss, ",.1f") if metrics.seconds_to_baseline_loss else _NOT_REACHED


def _difference(metrics: JudgedLoss | Forecast | None, terms: Terms) -> str:
    return _MISSING if metrics is None or metrics.difference is None else terms.number(metrics.difference)


def _bounds(metrics: JudgedLoss | Forecast, terms: Terms) -> str:
    if metrics.low is None or metrics.high is None:
        return _MISSING
    return f"{terms.number(metrics.low)} to {terms.number(metrics.high)}"


def _timed(cell: Callable[[ArmMetrics], str]) -> Callable[[ArmMetrics], str]:
    """Add "(shared)" to a timing's cell if the arm's runs shared the cores."""
    return lambda metrics: cell(metrics) + (" (shared)" if metrics.shared_cores and cell(metrics)[0].isdigit() else "")


def verdict_shown(metrics: ArmMetrics) -> str:
    return "not run" if not metrics.runs else metrics.held_out_loss.verdict if metrics.held_out_loss else _MISSING


def status_of(metrics: ArmMetrics) -> str:
    """Return the verdict that a reader should act on. That is the forecast's, if there is one.

    Besides the verdicts, it can be "withheld", "not run", or "growing" for a ``no_worse`` whose gap is growing.
    """
    if not metrics.runs or not (judged := metrics.forecast or metrics.held_out_loss):
        return verdict_shown(metrics)
    if judged.withheld:
        return "withheld"
    may_not_last = judged.verdict == "no_worse" and metrics.trend == "growing" and not metrics.forecast
    return "growing" if may_not_last else judged.verdict


def _forecast_rows(comparison: ComparisonResult, terms: Terms) -> list[list[str]]:
    cells: dict[str, Callable[[Forecast], str]] = {
        f"Forecast for {comparison.horizon or 0:,} updates": lambda forecast: forecast.verdict,
        "Forecast difference": lambda forecast: _difference(forecast, terms),
        "The forecast's interval": lambda forecast: _bounds(forecast, terms),
        "Break-even speedup": lambda forecast: number_cell(forecast.speedup_needed, ".2f"),
    }
    forecasts = [arm.forecast for arm in comparison.modes.values()]
    return [[label, *(cell(each) if each else _MISSING for each in forecasts)] for label, cell in cells.items()]


def loss_rows(losses: Sequence[HeldOutLoss], terms: Terms = NATS) -> list[list[str]]:
    """Return the rows on the held-out loss, with a cell for each of ``losses``."""
    return [
        ["Held-out loss", *(number_cell(loss.loss, ".4f" if terms.is_nats else ".5g") for loss in losses)],
        ["Loss difference", *(_difference(loss, terms) for loss in losses)],
        ["Its interval", *(_bounds(loss, terms) for loss in losses)],
        ["Perplexity", *(number_cell(loss.perplexity, ".5g") for loss in losses)],
    ]


_ROWS: dict[str, Callable[[ArmMetrics], str]] = {
    "BLEU": lambda arm: _mean(arm.bleu, ".2f", spread=True),
    "BLEU difference": lambda arm: number_cell(arm.difference, "+z.2f"),
    "Its 95% interval": lambda arm: "{:+z.2f} to {:+z.2f}".format(*arm.interval) if arm.interval else _MISSING,
    "By BLEU alone": lambda arm: arm.verdict if arm.interval else _MISSING,
    "chrF": lambda arm: _mean(arm.chrf, ".2f", spread=True),
    "Speed ratio": lambda arm: describe_ratio(arm.speed_ratio) if arm.speed_ratio else _MISSING,
    "Memory ratio": lambda arm: describe_ratio(arm.memory_ratio) if arm.memory_ratio else _MISSING,
    "Tokens per second": _timed(lambda arm: _mean(arm.tokens_per_second, ",.0f", spread=not arm.shared_cores)),
    "Updates per second": _timed(lambda arm: _mean(arm.updates_per_second, ",.1f", spread=not arm.shared_cores)),
    "Seconds to baseline loss": _timed(_time_to_loss),
    "Peak memory (MiB)": lambda arm: _mean(arm.peak_memory_bytes, ",.0f", 2**20),
    "Bytes per parameter": lambda arm: number_cell(arm.bytes_per_parameter, ".3g"),
    "Skips per run": lambda arm: _mean(arm.skipped, ".1f"),
    "Scale changes per run": lambda arm: _mean(arm.scale_changes, ".1f"),
    "Final loss scale": _final_scales,
    "Gradient error": lambda arm: number_cell(arm.gradient_error, ".3%"),
    "Underflow share": lambda arm: number_cell(arm.underflow_share, ".3%"),
}


def _seed_counts(comparison: ComparisonResult) -> list[int]:
    return sorted({len(metrics.seeds) for metrics in comparison.modes.values() if metrics.seeds})


def _verdict_cells(arms: Collection[ArmMetrics]) -> list[str]:
    """Return each arm's verdict. Return no cells if the arms are single runs with BLEU scores and no held-out loss."""
    losses = [arm.held_out_loss for arm in arms if arm.held_out_loss]
    only_scores = all(arm.bleu and len(arm.seeds) == 1 for arm in arms) and all(x.difference is None for x in losses)
    return [] if only_scores else [*map(verdict_shown, arms)]


def rows_of(comparison: ComparisonResult) -> list[list[str]]:
    """Return the table's header, followed by each row that has a value."""
    arms, terms = comparison.modes.values(), comparison.terms
    losses = [arm.held_out_loss for arm in arms if arm.held_out_loss]
    figures = dict.fromkeys(name for arm in arms for name in arm.figures or ())
    rows = [
        *_forecast_rows(comparison, terms),
        ["Verdict on the short runs" if comparison.horizon else "Verdict", *_verdict_cells(arms)],
        *loss_rows(losses, terms),
        ["Trend", _MISSING, *(arm.trend or _MISSING for arm in [*arms][1:])],
        ["Difference, run in FP32", *(_difference(loss.in_fp32, terms) for loss in losses)],
        ["Verdict, run in FP32", *((loss.in_fp32 and loss.in_fp32.verdict) or _MISSING for loss in losses)],
        ["FLOPs in its format", *(_MISSING if arm.coverage is None else percent(arm.coverage) for arm in arms)],
        *([name, *(_mean((arm.figures or {}).get(name), ".4g", spread=True) for arm in arms)] for name in figures),
        *([label, *map(cell, arms)] for label, cell in _ROWS.items()),
    ]
    if len(_seed_counts(comparison)) > 1:
        rows.insert(1, ["Seeds", *(str(len(arm.seeds)) for arm in arms)])
    # Drop the rows that have no value. "not reached" counts as none, since every arm has it if a loop logs no training
    # loss.
    return [["", *comparison.modes], *(row for row in rows if set(row[1:]) - {_MISSING, _NOT_REACHED})]


def sweep_rows(comparison: ComparisonResult) -> list[list[str]]:
    """Return a table of each arm's held-out loss at each value of the sweep, or no rows if there was no sweep."""
    if not (sweep := comparison.sweep) or not sweep.losses:
        return []
    rows = [[sweep.key, *sweep.losses]]
    for value, losses in zip(sweep.values, zip(*sweep.losses.values(), strict=True), strict=True):
        rows.append([value, *(f"{loss:.5g}" if math.isfinite(loss) else "no result" for loss in losses)])
    return [*rows, ["Best", *map(sweep.best, sweep.losses)]]


def headline_of(comparison: ComparisonResult, low_precision: Collection[str]) -> dict[str, list[str]]:
    """Return the phrases that name each verdict's arms, such as "fp8, mxfp8, in 90% of the matmul FLOPs"."""
    found: dict[str, dict[str, list[str]]] = {
        verdict: {} for verdict in ("no_worse", "growing", "inconclusive", "withheld", "worse", "diverged", "not run")
    }
    for label, metrics in comparison.modes.items():
        if (verdict := status_of(metrics)) in found:
            covered = coverage_phrase(metrics.coverage if label in low_precision else None)
            found[verdict].setdefault(covered, []).append(label)
    return {
        verdict: [", ".join(labels) + covered for covered, labels in phrases.items()]
        for verdict, phrases in found.items()
        if phrases
    }


def title_of(comparison: ComparisonResult) -> str:
    counts = _seed_counts(comparison) or [0]
    seeds = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    corpus = " (synthetic corpus)" if comparison.synthetic else ""
    split = "validation" if comparison.scored_on == "val" else "test"
    scores = "" if comparison.script else f", with BLEU and chrF on the {split} set"
    return f"{comparison.recipe}{corpus}, {seeds} seed{'' if seeds == '1' else 's'}{scores}"


@dataclass(frozen=True)
class ArmSummary:
    label: str
    status: str
    sentences: list[str]

    @property
    def heading(self) -> str:
        return {"growing": "no_worse, but still growing", "withheld": "inconclusive"}.get(self.status, self.status)


def summaries_of(comparison: ComparisonResult) -> list[ArmSummary]:
    """Return the verdict on each arm but the baseline, with the sentences that explain it."""
    summaries = []
    for label, metrics in comparison.modes.items():
        if (verdict := verdict_shown(metrics)) == "baseline" or not (loss := metrics.held_out_loss):
            continue
        bleu_adds_news = loss.difference is None or metrics.verdict in {"worse", "better"} - {verdict}
        show_bleu = bleu_adds_news and metrics.difference is not None
        bleu = f"By BLEU alone: {metrics.verdict}. " * bool(metrics.interval) + metrics.reason if show_bleu else None
        reason = f"In the short runs: {loss.reason}" if metrics.forecast and not loss.withheld else loss.reason
        if label == CONTROL:  # it runs in the baseline's mode, so its speed is of no interest
            sentences = [_ABOUT_CONTROL, reason, bleu]
        else:
            sentences = [reason, metrics.unpaired, bleu, metrics.cost]
        if metrics.forecast and not loss.withheld:
            sentences.insert(0, metrics.forecast.reason)
        summaries.append(ArmSummary(label, status_of(metrics), [text for text in sentences if text]))
    return summaries


def notes_of(comparison: ComparisonResult) -> list[str]:
    """Return the notes that follow the arms' summaries."""
    shared = any(metrics.shared_cores for metrics in comparison.modes.values())
    timings = "Timings marked (shared) include runs that did not have the machine to themselves." if shared else ""
    seeds = "The baseline's loss is a mean over all of its seeds, but each difference uses only that arm's seeds."
    notes = (seeds if len(_seed_counts(comparison)) > 1 else "", comparison.hardware_note, timings)
    return [note for note in notes if note]


def shown_signatures(comparison: ComparisonResult) -> dict[str, str]:
    """Return sacrebleu's signatures of the two metrics that the table shows, if it has them."""
    return {metric: text for metric, text in (comparison.signatures or {}).items() if metric in ("bleu", "chrf")}


def signature_lines(signatures: Mapping[str, str]) -> list[str]:
    return [f"{metric_name(metric)}: {text}" for metric, text in signatures.items()]


def markdown_signatures(signatures: Mapping[str, str]) -> str:
    """Return the signatures in a code block, from which they can be copied as they are."""
    return "\n".join(f"    {' '.join(line.split())}" for line in signature_lines(signatures))


def to_markdown(comparison: ComparisonResult) -> str:
    arms = (
        f"- **{escaped(s.label)}**: {s.heading}. {escaped(' '.join(s.sentences))}" for s in summaries_of(comparison)
    )
    parts = (
        f"# {escaped(title_of(comparison))}",
        escaped(f"{comparison.answer or ''} {comparison.scope or ''}"),
        escaped(f"{ABOUT_HORIZON_COMMAND} {comparison.horizon_command}") if comparison.horizon_command else "",
        *(f"**Warning:** {escaped(warning)}" for warning in comparison.warnings or ()),
        markdown_table(rows_of(comparison)),
        markdown_signatures(shown_signatures(comparison)),
        markdown_table(sweep) if (sweep := sweep_rows(comparison)) else "",
        "\n".join(arms),
        *notes_of(comparison),
    )
    return "\n\n".join(filter(None, parts)) + "\n"
