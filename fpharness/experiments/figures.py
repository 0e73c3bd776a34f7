"""The content of ``comparison.json``: each mode's figures, its verdict on quality, and a sentence on its cost."""

import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fpharness.experiments.records import RunRecord
from fpharness.experiments.verdict import CONFIDENCE, decide, paired_difference
from fpharness.numerics.modes import MODES

Groups = Mapping[str, Sequence[RunRecord]]
LOSS_TOLERANCE = 1.01  # two equally good runs end a little apart, and one would never reach the other
_LOW_BLEU = 1.0


def _spread(values: Iterable[float | None]) -> dict[str, Any] | None:
    found = [value for value in values if value is not None]
    if not found:
        return None
    return {"mean": statistics.fmean(found), "sd": statistics.stdev(found) if len(found) > 1 else None, "values": found}


def paired(baseline: Sequence[RunRecord], records: Sequence[RunRecord]) -> list[tuple[RunRecord, RunRecord]]:
    by_seed = {record.recipe.seed: record for record in baseline}
    return [(by_seed[record.recipe.seed], record) for record in records if record.recipe.seed in by_seed]


def scored_pairs(baseline: Sequence[RunRecord], records: Sequence[RunRecord]) -> list[tuple[RunRecord, RunRecord]]:
    return [(a, b) for a, b in paired(baseline, records) if a.scores and b.scores and a.text("ref") == b.text("ref")]


def _figures(records: Sequence[RunRecord], baseline: Sequence[RunRecord]) -> dict[str, Any]:
    times = [b.seconds_to(a.loss_curve[-1] * LOSS_TOLERANCE) for a, b in paired(baseline, records) if len(a.loss_curve)]
    return {
        "seeds": [record.recipe.seed for record in records],
        **{name: _spread(r.scores.of(name) for r in records if r.scores) for name in ("bleu", "chrf")},
        "tokens_per_second": _spread(record.tokens_per_second for record in records),
        "seconds_to_baseline_loss": None if None in times else _spread(times),
        "validation_loss": _spread(record.figures.validation_loss for record in records),
        "peak_memory_bytes": _spread(record.summary.peak_memory_bytes for record in records if record.summary),
        "skipped": _spread(record.figures.skipped for record in records),
        "scale_changes": _spread(record.figures.scale_changes for record in records),
        "loss_scale": _spread(record.figures.loss_scale for record in records),
        **dict.fromkeys(("bytes_per_parameter", "gradient_error", "underflow_share")),
    }


def _quality(records: Sequence[RunRecord], baseline: Sequence[RunRecord], margin: float) -> dict[str, Any]:
    if diverged := [r.summary for r in records if r.summary and r.summary.status == "diverged"]:
        reason = f"{len(diverged)} of {len(records)} runs diverged. {diverged[0].error}."
        return {"verdict": "diverged", "reason": reason}
    if records is baseline:
        return {"verdict": "baseline", "reason": "The other modes are measured against this one."}
    if not (pairs := scored_pairs(baseline, records)):
        reason = "No finished run shares its seed and its test set with a finished run of the baseline."
        return {"verdict": "inconclusive", "reason": reason}
    difference = paired_difference(np.stack([a.counts for a, _ in pairs]), np.stack([b.counts for _, b in pairs]))
    verdict, reason = decide(difference, margin)
    if verdict == "equivalent" and max(a.scores.bleu for a, _ in pairs if a.scores) < _LOW_BLEU:
        verdict, reason = (
            "inconclusive",
            "The baseline has learnt next to nothing, so there is nothing to lose. Train for longer.",
        )
    return {"verdict": verdict, "reason": reason, "difference": difference.mean, "interval": difference.interval}


def _underflow_remark(figures: dict[str, Any], records: Sequence[RunRecord]) -> str:
    if figures["verdict"] == "equivalent" or (figures["underflow_share"] or 0) < 0.05:
        return ""
    return (
        f" Its gradients underflow: at a loss scale of {figures['loss_scale']['mean']:.3g}, "
        f"{figures['underflow_share']:.0%} of those that FP32 finds come out as zero. "
        + ("Use a dynamic scale." if records[0].recipe.precision.policy == "static" else "Raise precision.max_scale.")
    )


def _cost(figures: dict[str, Any], baseline: dict[str, Any], name: str) -> str | None:
    ratios = {
        key: figures[key]["mean"] / baseline[key]["mean"]
        for key in ("tokens_per_second", "peak_memory_bytes")
        if figures[key] and baseline[key] and baseline[key]["mean"]
    }
    if "tokens_per_second" not in ratios:
        return None
    memory = f", with {ratios['peak_memory_bytes']:.2f} times its peak memory" if len(ratios) == 2 else ""
    return f"It trained at {ratios['tokens_per_second']:.2f} times the speed of {name}{memory}."


def _hardware_note(records: Sequence[RunRecord]) -> str | None:
    for record in records:
        units = record.summary.hardware.half_units if record.summary else {}
        if units.get(MODES[record.recipe.precision.mode].compute) is False:
            return (
                "This CPU has no half-precision matrix units, so half products are widened and rounded. "
                "The numerics carry over to a GPU. The speed and the peak memory do not."
            )
    return None


def compare_groups(
    groups: Groups, margin: float, folder: Path, measured: Mapping[str, Any], absent: Mapping[str, str]
) -> dict[str, Any]:
    """The first group is the baseline. ``measured`` adds figures by mode, and ``absent`` says why a mode lacks runs."""
    name, baseline = next(iter(groups.items()))
    modes: dict[str, Any] = {}
    for label, records in groups.items():
        figures: dict[str, Any] = _figures(records, baseline) | {
            "difference": None,
            "interval": None,
            **measured.get(label, {}),
        }
        figures |= _quality(records, baseline, margin)
        figures["reason"] += _underflow_remark(figures, records)
        if label in absent and not records:
            figures |= {"verdict": "inconclusive", "reason": f"Not run. {absent[label]}"}
        elif label in absent:
            figures["reason"] += f" Not every seed ran. {absent[label]}"
        figures["cost"] = None if records is baseline else _cost(figures, modes[name], name)
        figures["runs"] = [Path(os.path.relpath(record.run.path, folder)).as_posix() for record in records]
        modes[label] = figures
    everything = [record for records in groups.values() for record in records]
    first = everything[0] if everything else None
    return {
        "format_version": 1,
        "recipe": first and first.run.info().name,
        "synthetic": bool(first and first.recipe.data.synthetic),
        "scored_on": first and first.run.final_split,
        "baseline": name,
        "margin": margin,
        "confidence": CONFIDENCE,
        "modes": modes,
        "signatures": next((record.scores.signatures for record in everything if record.scores), None),
        "hardware": next((r.summary.hardware.model_dump() for r in everything if r.summary), None),
        "hardware_note": _hardware_note(everything),
    }
