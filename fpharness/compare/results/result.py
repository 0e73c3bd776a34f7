"""The fields of ``comparison.json``."""

from typing import Any

from fpharness.advice.terms import NATS, OWN_UNIT, Terms
from fpharness.compare.sweep import Sweep
from fpharness.json_record import JsonRecord, Number
from fpharness.machine.hardware import Hardware


class Spread(JsonRecord):
    """The mean and the standard deviation of one metric over an arm's seeds."""

    mean: Number
    sd: float | None  # None with one seed
    values: list[int | Number]


class BatchMetrics(JsonRecord):
    """An arm's memory and gradients on one batch, compared with FP32. All are None if they were not measured."""

    bytes_per_parameter: float | None
    gradient_error: float | None
    underflow_share: float | None


class Quality(JsonRecord):
    """The verdict by BLEU."""

    verdict: str  # baseline, equivalent, better, worse, inconclusive or diverged
    reason: str
    difference: float | None  # the arm's BLEU minus the baseline's
    interval: tuple[Number, Number] | None


class JudgedLoss(JsonRecord):
    """A held-out loss, in nats per token or in a script's own unit."""

    loss: float | None
    difference: float | None  # the arm's loss minus the baseline's
    low: float | None  # the ends of the difference's interval
    high: float | None
    verdict: str | None = None  # no_worse, worse or inconclusive


class HeldOutLoss(JudgedLoss):
    """The main verdict, from the loss in the arm's own precision."""

    verdict: str  # baseline, no_worse, worse, inconclusive or diverged
    reason: str
    level: float | None  # the one-sided confidence of each end of the interval
    perplexity: float | None
    perplexity_ratio: float | None  # the arm's perplexity over the baseline's
    seeds_needed: int | None = None  # how many seeds would give a verdict, if the mean and the spread stay the same
    by_seed: list[Number] | None = None  # each seed's difference
    in_fp32: JudgedLoss | None = None  # the same comparison, with both arms' trained weights run in FP32
    withheld: str | None = None  # why the runs cannot support a verdict, as a clause


class GapAt(JsonRecord):
    """An arm's held-out loss minus the baseline's, in runs of one length."""

    updates: int
    difference: float | None
    low: float | None = None
    high: float | None = None


class Forecast(GapAt):
    """The gap at the horizon."""

    verdict: str  # no_worse, worse, inconclusive or diverged
    reason: str
    withheld: str | None = None  # why the runs cannot support a verdict, as a clause
    from_branches: bool | None = None  # False if it was forecast from runs that used the arm's precision throughout
    measured: list[GapAt] | None = None  # the gaps from which it was forecast
    path: list[GapAt] | None = None  # the forecast at lengths up to the horizon
    extra_updates: int | None = None  # the further updates needed to reach the baseline's loss; None if it never will
    speedup_needed: float | None = None  # the speedup that would just make up for those extra updates


class Ratio(JsonRecord):
    """The geometric mean over seeds of an arm's value divided by the baseline's, with a 95% interval."""

    ratio: float
    low: float | None  # None with one seed
    high: float | None
    seeds: list[int]


class ArmMetrics(BatchMetrics, Quality):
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
    held_out_loss: HeldOutLoss | None = None
    updates_per_second: Spread | None = None  # for runs that do not count tokens
    figures: dict[str, Spread | None] | None = None  # the values given to run.log
    speed_ratio: Ratio | None = None
    memory_ratio: Ratio | None = None
    shared_cores: list[int] | None = None  # the seeds whose runs did not have the machine to themselves
    coverage: float | None = None  # the share of its matmul FLOPs that ran in its format
    trend: str | None = None  # growing, flat or unknown
    forecast: Forecast | None = None
    emulated: bool | None = None
    changes: dict[str, Any] | None = None  # the recipe keys in which it differs from the baseline
    unpaired: str | None = None  # why its runs do not share the baseline's weights, batches and masks


class ComparisonResult(JsonRecord):
    format_version: int
    recipe: str | None
    synthetic: bool
    scored_on: str | None  # test or val
    baseline: str
    margin: Number  # in BLEU
    confidence: float  # the confidence level of the intervals for BLEU, speed and memory
    modes: dict[str, ArmMetrics]  # by label, the baseline first
    signatures: dict[str, str] | None
    hardware: Hardware | None
    hardware_note: str | None
    script: bool = False  # if True, the runs are a script's, and `recipe` is the script's name
    loss_margin: Number | None = None
    scored_update: int | None = None  # the update at which every arm's held-out loss was measured
    answer: str | None = None
    scope: str | None = None  # what the answer covers
    horizon: int | None = None  # the length that was forecast
    horizon_command: str | None = None  # the command for a forecast, if a no_worse may not hold in a longer run
    warnings: list[str] | None = None
    sweep: Sweep | None = None

    @property
    def terms(self) -> Terms:
        return OWN_UNIT if self.script else NATS
