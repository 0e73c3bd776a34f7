"""Measuring how much of a run's arithmetic is in its format, from the FLOPs of a few whole updates."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from fpharness.kernels.counting.counter import FlopCounter
from fpharness.kernels.dispatch.compiling import was_compiled
from fpharness.numerics.modes import FP32, FP64
from fpharness.numerics.plans import Plan
from fpharness.precision.update import Wrapper
from fpharness.run.files.evidence import Coverage
from fpharness.torch_compat import running_eagerly

_MOST_NAMED = 10
UNWRAPPED = "a weight outside the wrapped model"


class Matmuls(NamedTuple):
    format: str
    weight: str | None  # the weight's name, or None if there is no weight or the plan keeps it in high precision


Flops = Mapping[Matmuls, float]


def formats_of(plan: Plan) -> set[str]:
    """Return the formats that a verdict on this plan is about: the quantized ones, or else the lowest precision."""
    lowest = [mode for mode in plan.modes if mode.operands] or [mode for mode in plan.modes if mode.half]
    return {mode.format for mode in lowest or [FP32, FP64]}


class Count:
    """Counts the FLOPs of one update. Compiled code hides its matmuls, so it runs eagerly during the count."""

    def __init__(self, eager: bool = False) -> None:
        self.counter, self._eager = FlopCounter(), eager or was_compiled()
        self._stance = ExitStack()
        if self._eager:
            self._stance.enter_context(running_eagerly())
        self.counter.install()

    def finish(self, plan: Plan, wrappers: Iterable[Wrapper], updates_before: int) -> Flops:
        """Return the FLOPs, or nothing if part of the model turned out to be compiled and so was not counted."""
        self.counter.remove()
        self._stance.close()
        if was_compiled() and not self._eager:
            return {}
        names, kept, flops = dict[int | None, str](), set[str](), Counter[Matmuls]()
        for wrapper in wrappers:
            names |= {id(param): name for name, param in wrapper.named_parameters()}
            kept |= {mode.name for mode in wrapper.whole_plan.modes if mode.format not in formats_of(plan)}
        # In a phase of the plan that does not use the format, everything is in high precision on purpose.
        resting = formats_of(plan).isdisjoint(formats_of(plan.after(updates_before)))
        for (format, site), count in self.counter.flops.items():
            # A frozen model that was not wrapped, such as a teacher, is not part of what is being judged.
            judged = site.weight in names or site.planned is not None or site.learns
            on_purpose = resting or (site.planned is not None and site.planned.name in kept)
            flops[Matmuls(format, names.get(site.weight, UNWRAPPED) if judged and not on_purpose else None)] += count
        return flops


def coverage_of(plan: Plan, counts: Iterable[tuple[Flops, int]]) -> Coverage:
    """Return the mean coverage. Each count of FLOPs is weighted by the number of updates that it stands for."""
    shares, formats = dict[Matmuls, float](), formats_of(plan)
    for flops, updates in counts:
        whole = sum(flops.values()) or 1
        for matmuls, count in flops.items():
            shares[matmuls] = shares.get(matmuls, 0) + updates * count / whole

    def share(wanted: set[str], among: Flops) -> float:
        total = sum(among.values())
        return sum(value for matmuls, value in among.items() if matmuls.format in wanted) / total if total else 0.0

    of_weights = {matmuls: value for matmuls, value in shares.items() if matmuls.weight}
    missed = sorted((each for each in of_weights if each.format not in formats), key=lambda each: -shares[each])
    return Coverage(
        share=share(formats, shares),
        weight_share=share(formats, of_weights),
        formats={format: share({format}, shares) for format in sorted({matmuls.format for matmuls in shares})},
        missed={str(each.weight): each.format for each in missed[:_MOST_NAMED]},
    )
