"""The table of targets: which quantized modes the training libraries support on each GPU."""

from collections.abc import Iterable
from dataclasses import dataclass

from fpharness.errors import InputError
from fpharness.numerics.modes import Mode

# Both sizes of a layer must be a multiple of this. The limits come from torchao, and for INT8 from torch's matmul.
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


@dataclass(frozen=True)
class Target:
    name: str
    modes: tuple[str, ...]  # its quantized modes. Every target supports the other modes

    def check(self, modes: Iterable[Mode]) -> None:
        if lacking := [mode.name for mode in modes if mode.operands and mode.name not in self.modes]:
            raise InputError(
                f"The target {self.name} cannot train in {lacking[0]}. Below 16 bits, it has {', '.join(self.modes)}."
            )


_HOPPER = ("int8", "fp8", "fp8-rowwise", "fp8-delayed", "fp8-blockwise")
TARGETS = {
    target.name: target
    for target in (Target("a100", ("int8",)), Target("h100", _HOPPER), Target("b200", (*_HOPPER, "mxfp8", "nvfp4")))
}


def find_target(name: str) -> Target:
    if isinstance(name, str) and (target := TARGETS.get(name.lower())):
        return target
    raise InputError(f"There is no target {name!r}. The choices are {', '.join(TARGETS)}.")


def fits(shape: tuple[int, int], mode: str) -> bool:
    return not any(size % MULTIPLES[mode] for size in shape)
