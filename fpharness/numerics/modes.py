"""The table of precision modes. A mode gives each role a format."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Literal

from fpharness.errors import InputError
from fpharness.numerics.formats import BFLOAT16, E2M1, E3M2, E4M3, E5M2, FLOAT16, FLOAT32, FLOAT64, INT8, Format


@dataclass(frozen=True)
class Scaling:
    """Which values share a scale, and how it follows from their largest magnitude a and the format's largest L."""

    group: Literal["tensor", "axis"] | int  # all, all along the summed axis, or that many along it
    # a / L in FP32; that rounded up; 2^(floor(log2 a) - floor(log2 L)); or a / L in E4M3, under a scale for the tensor
    rule: Literal["exact", "power of two", "ocp", "e4m3"]
    delayed: bool = False  # a is the largest of the last updates


@dataclass(frozen=True)
class Roles:
    """The formats of a weight product's operands: x, W and dy."""

    inputs: Format
    weights: Format
    gradients: Format
    scaling: Scaling | None = None
    square_weights: bool = False  # W's groups span both axes, so that y and dx see the same W
    stochastic_gradients: bool = False
    rotated: bool = False  # the operands of dW go through a Hadamard transform
    by_row: bool = False  # no scale spans two rows of x, so that no sentence depends on its batch


@dataclass(frozen=True)
class Mode:
    name: str
    storage: Format = FLOAT32  # of the weights that the passes use
    compute: Format = FLOAT32  # of a product's result, and by default of its operands
    operands: Roles | None = None  # where they are narrower than that
    masters: bool = False
    half_moments: bool = False
    tf32: bool = False
    cast: bool = False  # as after model.to(dtype): buffers and inputs are cast too, and updates round to the nearest

    @property
    def roles(self) -> Roles:
        return self.operands or Roles(self.compute, self.compute, self.compute)

    def for_inference(self) -> "Mode":
        return self if self.operands is None else replace(self, operands=replace(self.operands, by_row=True))

    def is_as_precise_as(self, other: "Mode") -> bool:
        """Return True if none of its formats has fewer bits or a smaller range than the other mode's."""
        ours, theirs = ((m.compute, m.roles.inputs, m.roles.weights, m.roles.gradients) for m in (self, other))
        return bool(other.operands and not self.operands) or (
            all(
                a.mantissa_bits >= b.mantissa_bits and a.largest_exponent >= b.largest_exponent
                for a, b in zip(ours, theirs, strict=True)
            )
            and (self.masterless, self.cast) <= (other.masterless, other.cast)
            and (self.tf32 <= other.tf32 or other.half)
        )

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
    def delayed(self) -> bool:
        """Whether its scales have a history. Inference has none."""
        return self.roles.scaling is not None and self.roles.scaling.delayed and not self.roles.by_row

    @property
    def half_weights(self) -> bool:
        """Whether the passes see the weights in half precision."""
        return self.half and not self.autocast

    @property
    def masterless(self) -> bool:
        """Whether the optimizer updates half weights directly."""
        return self.half_weights and not self.masters

    @property
    def with_masters(self) -> "Mode":
        """The mode of the same passes that has them."""
        return next((mode for mode in MODES.values() if mode.masters and mode.storage == self.storage), self)


def _narrow(name: str, operands: Roles) -> Mode:
    """amp-bf16, but for the operands of its weight products."""
    return Mode(name, FLOAT32, BFLOAT16, operands)


def _alike(element: Format, scaling: Scaling) -> Roles:
    return Roles(element, element, element, scaling)


_MX = {"mxfp8": E4M3, "mxfp6": E3M2, "mxfp4": E2M1}
MODES = {
    mode.name: mode
    for mode in (
        Mode("fp32"),
        Mode("fp16", FLOAT16, FLOAT16, masters=True),
        Mode("amp", FLOAT32, FLOAT16),
        Mode("tf32", tf32=True),
        Mode("bf16", BFLOAT16, BFLOAT16, masters=True),
        Mode("amp-bf16", FLOAT32, BFLOAT16),
        Mode("bf16-cast", BFLOAT16, BFLOAT16, cast=True),
        Mode("fp16-lean", FLOAT16, FLOAT16),
        Mode("fp16-pure", FLOAT16, FLOAT16, half_moments=True),
        Mode("bf16-lean", BFLOAT16, BFLOAT16),
        _narrow("fp8", Roles(E4M3, E4M3, E5M2, Scaling("tensor", "exact"))),  # Micikevicius et al. (2022)
        _narrow("fp8-rowwise", _alike(E4M3, Scaling("axis", "power of two"))),
        _narrow("fp8-delayed", Roles(E4M3, E4M3, E5M2, Scaling("tensor", "exact", delayed=True))),
        _narrow("fp8-blockwise", Roles(E4M3, E4M3, E4M3, Scaling(128, "power of two"), square_weights=True)),
        *(_narrow(name, _alike(element, Scaling(32, "power of two"))) for name, element in _MX.items()),
        *(_narrow(f"{name}-ocp", _alike(element, Scaling(32, "ocp"))) for name, element in _MX.items()),
        _narrow(  # NVIDIA (2025), arXiv 2509.25149
            "nvfp4",
            Roles(E2M1, E2M1, E2M1, Scaling(16, "e4m3"), square_weights=True, stochastic_gradients=True, rotated=True),
        ),
        _narrow("int8", _alike(INT8, Scaling("axis", "exact"))),
    )
}
FP32 = MODES["fp32"]
UNQUANTIZED = MODES["amp-bf16"]  # what a narrow mode is, but for its products
FP64 = Mode("fp64", FLOAT64, FLOAT64)  # not a choice: a float64 model is left as it is
_ALIASES = {"manual_fp16": "fp16"}


def find_mode(name: str) -> Mode:
    if isinstance(name, str) and (mode := MODES.get(_ALIASES.get(name, name))):
        return mode
    hint = "".join(f" Did you mean {match}?" for match in get_close_matches(str(name).lower(), MODES, n=1))
    raise InputError(f"There is no precision {name!r}.{hint} The choices are {', '.join(MODES)}.")
