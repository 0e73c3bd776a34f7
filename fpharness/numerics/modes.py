"""The table of precision modes. A mode gives each role a format."""

from dataclasses import dataclass
from difflib import get_close_matches

from fpharness.errors import InputError
from fpharness.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format


@dataclass(frozen=True)
class Roles:
    """The formats of a weight product's operands: x, W and dy."""

    inputs: Format
    weights: Format
    gradients: Format


@dataclass(frozen=True)
class Mode:
    name: str
    storage: Format = FLOAT32  # of the model's own weights
    compute: Format = FLOAT32  # of a product's result, and by default of its operands
    operands: Roles | None = None  # where they are narrower than that
    masters: bool = False
    half_moments: bool = False
    tf32: bool = False

    @property
    def roles(self) -> Roles:
        return self.operands or Roles(self.compute, self.compute, self.compute)

    @property
    def autocast(self) -> bool:
        """Whether each operation takes its type from autocast's lists, and not from the weights."""
        return self.storage.name != self.compute.name

    @property
    def half(self) -> bool:
        return self.compute.mantissa_bits < FLOAT32.mantissa_bits

    @property
    def scaled(self) -> bool:
        return self.compute == FLOAT16

    @property
    def masterless(self) -> bool:
        """Whether the optimizer updates half weights directly."""
        return self.half and not self.autocast and not self.masters


MODES = {
    mode.name: mode
    for mode in (
        Mode("fp32"),
        Mode("fp16", FLOAT16, FLOAT16, masters=True),
        Mode("amp", FLOAT32, FLOAT16),
        Mode("tf32", tf32=True),
        Mode("bf16", BFLOAT16, BFLOAT16, masters=True),
        Mode("amp-bf16", FLOAT32, BFLOAT16),
        Mode("fp16-lean", FLOAT16, FLOAT16),
        Mode("fp16-pure", FLOAT16, FLOAT16, half_moments=True),
    )
}
FP32 = MODES["fp32"]
FP64 = Mode("fp64", FLOAT64, FLOAT64)  # not a choice: a float64 model is left as it is
_ALIASES = {"manual_fp16": "fp16"}


def find_mode(name: str) -> Mode:
    if isinstance(name, str) and (mode := MODES.get(_ALIASES.get(name, name))):
        return mode
    hint = "".join(f" Did you mean {match}?" for match in get_close_matches(str(name).lower(), MODES, n=1))
    raise InputError(f"There is no precision {name!r}.{hint} The choices are {', '.join(MODES)}.")
