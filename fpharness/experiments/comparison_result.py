"""The fields of ``comparison.json``."""

from fpharness.json_record import JsonRecord, Number
from fpharness.machine.description import Hardware


class Spread(JsonRecord):
    """One figure over the seeds."""

    mean: Number
    sd: float | None  # None with one seed
    values: list[int | Number]


class BatchFigures(JsonRecord):
    """What a mode does to one batch, against FP32. All are None where that was not measured."""

    bytes_per_parameter: float | None
    gradient_error: float | None
    underflow_share: float | None


class Quality(JsonRecord):
    verdict: str  # baseline, equivalent, better, worse, inconclusive or diverged
    reason: str
    difference: float | None  # in BLEU, above the baseline
    interval: tuple[Number, Number] | None


class ModeFigures(BatchFigures, Quality):
    seeds: list[int]
    bleu: Spread | None
    chrf: Spread | None
    tokens_per_second: Spread | None
    seconds_to_baseline_loss: Spread | None
    validation_loss: Spread | None
    peak_memory_bytes: Spread | None
    skipped: Spread | None
    scale_changes: Spread | None
    loss_scale: Spread | None
    cost: str | None  # a sentence on its speed and memory
    runs: list[str]  # their folders, relative to the comparison's


class ComparisonResult(JsonRecord):
    format_version: int
    recipe: str | None
    synthetic: bool
    scored_on: str | None  # test or val
    baseline: str
    margin: Number
    confidence: float
    modes: dict[str, ModeFigures]  # by label, the baseline first
    signatures: dict[str, str] | None
    hardware: Hardware | None
    hardware_note: str | None
