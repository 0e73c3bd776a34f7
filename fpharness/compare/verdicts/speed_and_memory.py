"""An arm's speed and peak memory as ratios to the baseline's, and whether those measurements can be trusted."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fpharness.compare.results.records import Groups, Pairs, RunRecord, paired
from fpharness.compare.results.result import Ratio
from fpharness.compare.verdicts.statistics import half_width

_MAX_OTHER_WORK = 0.05  # a run's timing is not trusted if other programs used more than this share of the cores


def shared_cores(record: RunRecord) -> bool:
    return record.side_by_side or (record.other_work or 0) > _MAX_OTHER_WORK


def _emulated_formats(record: RunRecord) -> set[str]:
    native_modes = record.summary.hardware.narrow_units if record.summary else []
    native_half = record.summary.hardware.half_units if record.summary else {}
    modes = record.setup.plan.modes
    quantized = {mode.name for mode in modes if mode.operands and mode.name not in native_modes}
    return quantized | {mode.compute.name for mode in modes if native_half.get(mode.compute.name) is False}


def is_emulated(record: RunRecord) -> bool:
    """Return True if some matmul's operands were rounded in software, and multiplied in a more precise format."""
    return bool(_emulated_formats(record))


def hardware_note(groups: Groups) -> str | None:
    """Return a note that names the arms whose format is emulated, or None if there are none."""
    if not (labels := [label for label, records in groups.items() if any(map(is_emulated, records))]):
        return None
    records = [record for label in labels for record in groups[label]]
    formats = sorted({name for record in records for name in _emulated_formats(record)})
    return (
        f"Matmuls in {', '.join(formats)} are emulated here, by rounding their operands in software. "
        f"So the speed and the memory of {', '.join(labels)} say nothing about hardware with those formats."
    )


def _ratio(pairs: Pairs, measure: Callable[[RunRecord], float | None]) -> Ratio | None:
    """Return the geometric mean of the arm's value over the baseline's, with a t interval on the log ratios.

    On a log scale, twice as fast and half as fast are equally far from no change.
    """
    logs = {b.setup.seed: math.log(y / x) for a, b in pairs if (x := measure(a)) and (y := measure(b))}
    if not logs:
        return None
    mean, low, high = statistics.fmean(logs.values()), None, None
    if len(logs) > 1:
        half = half_width(statistics.stdev(logs.values()), len(logs))
        low, high = math.exp(mean - half), math.exp(mean + half)
    return Ratio(ratio=math.exp(mean), low=low, high=high, seeds=list(logs))


def describe_ratio(ratio: Ratio) -> str:
    return f"{ratio.ratio:.2f}" + ("" if ratio.low is None else f" ({ratio.low:.2f} to {ratio.high:.2f})")


def _faster_or_slower(ratio: Ratio) -> str:
    if ratio.low is None or ratio.high is None:
        return "one seed gives no interval"
    return "faster" if ratio.low > 1 else "slower" if ratio.high < 1 else "no clear difference"


@dataclass(frozen=True)
class Cost:
    speed: Ratio | None = None  # only from seeds whose runs had the machine to themselves
    memory: Ratio | None = None
    sentence: str | None = None


def _why_untimed(pairs: Pairs) -> str:
    records = [record for pair in pairs for record in pair]
    if any(record.side_by_side for record in records):
        return "the runs shared the cores or a GPU with each other (--jobs)"
    if (most := max(record.other_work or 0 for record in records)) > _MAX_OTHER_WORK:
        return f"the runs shared the cores with other work, which took up to {most:.0%} of them"
    return "the runs had different hardware, or different numbers of threads or processes"


def cost_of(baseline: Sequence[RunRecord], records: Sequence[RunRecord], name: str) -> Cost:
    """Return the arm's speed and memory against those of the baseline, which is called ``name``."""
    pairs = [(a, b) for a, b in paired(baseline, records) if not (a.diverged or b.diverged)]
    alike = [(a, b) for a, b in pairs if not (a.summary and b.summary) or a.summary.hardware == b.summary.hardware]
    alone = [pair for pair in alike if not any(map(shared_cores, pair))]
    speed = _ratio(alone, lambda record: record.speed)
    memory = _ratio(alike, lambda record: record.summary.peak_memory_bytes if record.summary else None)
    if not pairs or (speed is None and alone == pairs):
        return Cost()
    if any(is_emulated(record) for pair in pairs for record in pair):
        return Cost(speed, memory)  # no sentence, since these ratios say nothing about real hardware

    if speed is None:
        sentences = [f"Its speed is not known, because {_why_untimed(pairs)}."]
    else:
        sentences = [f"It trained at {describe_ratio(speed)} times the speed of {name}: {_faster_or_slower(speed)}."]
        if left_out := [pair for pair in pairs if pair not in alone]:
            sentences += [f"That leaves out {len(left_out)} of {len(pairs)} seeds, in which {_why_untimed(left_out)}."]
        elif any(record.other_work is None for pair in alone for record in pair):
            sentences += ["Whether other work shared the machine was not recorded."]
    if memory:
        sentences += [f"Its peak memory was {describe_ratio(memory)} times that of {name}."]
    return Cost(speed, memory, " ".join(sentences))
