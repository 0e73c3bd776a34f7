"""The report's tables of numerical health: each layer's gradients, and each run's skips and spikes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from fpharness.compare.results.pairing import CONTROL
from fpharness.compare.results.records import Groups, RunRecord, baseline_of
from fpharness.errors import abridge
from fpharness.numerics.histogram import Rounding
from fpharness.run.files.events import Skip

_TIGHT_HEADROOM = 2  # headroom is the number of doublings left before a gradient overflows
_MUCH_UNDERFLOW = 0.05


@dataclass(frozen=True)
class Layer:
    name: str
    headroom: float | None  # the lowest in any probe of any seed
    # This and the next two fields are shares of the layer's gradient values, at each seed's last probe.
    subnormal: float
    zero: float
    baseline_zero: float | None

    @property
    def tight(self) -> bool:
        return self.headroom is not None and self.headroom < _TIGHT_HEADROOM

    @property
    def underflows(self) -> bool:
        return self.baseline_zero is not None and self.zero - self.baseline_zero > _MUCH_UNDERFLOW


def _subnormal_and_zero(records: Sequence[RunRecord], name: str) -> tuple[float, float] | None:
    layers = (record.probed_layers.get(name) for record in records)
    histograms = [histogram for layer in layers if layer for histogram in layer.histograms()]
    if not (total := sum(h.values for h in histograms)):
        return None
    return sum(h.subnormal * h.values for h in histograms) / total, sum(h.zero * h.values for h in histograms) / total


def _layers(records: Sequence[RunRecord], baseline: Sequence[RunRecord]) -> Iterator[Layer]:
    for name in dict.fromkeys(name for record in records for name in record.probed_layers):
        if shares := _subnormal_and_zero(records, name):
            headroom = min((r.least_headroom[name] for r in records if name in r.least_headroom), default=None)
            theirs = None if records is baseline else _subnormal_and_zero(baseline, name)
            yield Layer(name, headroom, *shares, theirs[1] if theirs else None)


def layers_of(groups: Groups) -> dict[str, list[Layer]]:
    """Return the layers of each arm that computes in FP16, whose small range can overflow or underflow."""
    baseline, arms = baseline_of(groups), {label: rs for label, rs in groups.items() if rs and label != CONTROL}
    scaled = {label: records for label, records in arms.items() if records[0].setup.plan.scaled}
    tables = {label: list(_layers(records, baseline)) for label, records in scaled.items()}
    return {label: layers for label, layers in tables.items() if layers}


def rounding_of(groups: Groups) -> dict[str, dict[str, dict[str, Rounding]]]:
    """Return the quantization statistics from the first seed's last probe, by arm, layer and operand."""
    tables = {
        label: {name: layer.rounding for name, layer in records[0].probed_layers.items() if layer.rounding}
        for label, records in groups.items()
        if records
    }
    return {label: table for label, table in tables.items() if table}


def describe_spans(numbers: Sequence[int]) -> str:
    """Return ascending numbers as text, with consecutive ones joined, as in "3; 7 to 9"."""
    spans = ([number for _, number in span] for _, span in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return "; ".join(f"{span[0]:,}" + (f" to {span[-1]:,}" if len(span) > 1 else "") for span in spans)


def describe_skip(skip: Skip) -> str:
    where = f" in {abridge(skip.parameters, 2)}" if skip.parameters else ""
    outcome = "retried" if skip.retry else "dropped"
    return f"Attempt {skip.attempt:,}: {skip.reason} overflow{where}, at a scale of {skip.loss_scale:,.10g}; {outcome}."
