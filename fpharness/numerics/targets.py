"""The table of target GPUs, with their peak FLOP/s and the quantized modes that training libraries support on them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from fpharness.errors import InputError
from fpharness.numerics.formats import E2M1, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, INT8
from fpharness.numerics.modes import Mode

# To be quantized in a mode, a layer's input and output sizes must both be multiples of that mode's number. The numbers
# come from torchao, except that INT8's comes from torch's matmul.
MULTIPLES = {
    "int8": 8,
    "fp8": 16,
    "fp8-rowwise": 16,
    "fp8-delayed": 16,
    "fp8-blockwise": 128,
    "mxfp8": 32,
    "nvfp4": 128,
}
# torchao finds rowwise FP8 no faster on an H100 unless a layer has more outputs and more inputs than this.
SMALL_LAYER = (2048, 1024)
_FNUZ = {E4M3: E4M3_FNUZ, E5M2: E5M2_FNUZ}


class Rates(NamedTuple):
    """A GPU's peak matmul rates in TFLOP/s, as its vendor publishes them: dense, and accumulating in 32 bits."""

    fp32: float
    bf16: float  # FP16 has the same rate
    int8: float
    fp8: float | None = None
    fp4: float | None = None


@dataclass(frozen=True)
class Target:
    name: str
    modes: tuple[str, ...]  # its quantized modes. Every target supports the other modes
    rates: Rates
    fnuz: bool = False  # its FP8 formats are the FNUZ variants

    def check(self, modes: Iterable[Mode]) -> None:
        if lacking := [mode.name for mode in modes if mode.operands and mode.name not in self.modes]:
            raise InputError(
                f"The target {self.name} cannot train in {lacking[0]}. Below 16 bits, it has {', '.join(self.modes)}."
            )

    def variant_of(self, mode: Mode) -> Mode:
        """Return the mode with this GPU's variants of the FP8 formats. The mode's name does not change."""
        if not (self.fnuz and (roles := mode.operands)):
            return mode
        inputs, weights, gradients = (_FNUZ.get(each, each) for each in (roles.inputs, roles.weights, roles.gradients))
        pair = mode.pair and (self.variant_of(mode.forward), self.variant_of(mode.backward))
        return replace(mode, operands=replace(roles, inputs=inputs, weights=weights, gradients=gradients), pair=pair)

    def rate(self, mode: Mode) -> float:
        """Return the published TFLOP/s of a matmul in the mode. TF32 counts as FP32."""
        self.check([mode])
        rates = self.rates
        if mode.operands is None:
            return rates.bf16 if mode.half else rates.fp32
        rate = {INT8: rates.int8, E2M1: rates.fp4}.get(mode.operands.inputs, rates.fp8)
        assert rate is not None
        return rate


_FP8 = ("fp8", "fp8-rowwise", "fp8-delayed")
_ADA = ("int8", *_FP8)
_HOPPER = (*_ADA, "fp8-blockwise")
TARGETS = {
    target.name: target
    for target in (
        Target("a100", ("int8",), Rates(19.5, 312, 624)),
        Target("h100", _HOPPER, Rates(67, 989.4, 1978.9, 1978.9)),  # the SXM card
        Target("b200", (*_HOPPER, "mxfp8", "nvfp4"), Rates(75, 2250, 4500, 4500, 9000)),  # in an HGX system
        Target("rtx4090", _ADA, Rates(82.6, 165.2, 660.6, 330.3)),  # FP32 accumulation halves its BF16 and FP8 rates
        Target("l40s", _ADA, Rates(91.6, 362.05, 733, 733)),
        Target("mi300x", _FP8, Rates(163.4, 1307.4, 2614.9, 2614.9), fnuz=True),
    )
}


def find_target(name: str) -> Target:
    if isinstance(name, str) and (target := TARGETS.get(name.lower())):
        return target
    raise InputError(f"There is no target {name!r}. The choices are {', '.join(TARGETS)}.")


def fits(shape: tuple[int, int], mode: str) -> bool:
    return not any(size % MULTIPLES[mode] for size in shape)
