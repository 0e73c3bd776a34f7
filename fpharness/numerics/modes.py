"""The table of precision modes.

A linear layer has three matmuls: y = x W^T, dx = dy W and dW = dy^T x. Their operands x, W and dy are the *roles*,
named inputs, weights and gradients. A mode gives each role a format. A *quantized* mode is one below 16 bits. It is
``amp-bf16`` with those operands quantized. ``scaling.py`` explains how.

A *pair* such as ``mxfp8+nvfp4`` is its first mode, except that dx and dW run in the second. It is a mode like any
other, and its name finds it again, so plans, switches and logs need nothing more to hold a separate backward mode.
"""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Literal

from fpharness.errors import InputError
from fpharness.numerics.formats import BFLOAT16, E2M1, E3M2, E4M3, E5M2, FLOAT16, FLOAT32, FLOAT64, INT8, Format


@dataclass(frozen=True)
class Scaling:
    """Which values share a scale, and how the scale follows from their amax and the format's largest value L.

    ``exact`` is amax / L, and ``power of two`` rounds that up. ``ocp`` is 2^(floor(log2 amax) - floor(log2 L)).
    ``e4m3`` stores amax / L in E4M3, relative to a second scale for the whole tensor.
    """

    group: Literal["tensor", "axis"] | int  # "axis" is the whole summed axis, and a number is a block along it
    rule: Literal["exact", "power of two", "ocp", "e4m3"]
    delayed: bool = False  # take the amax from earlier updates


@dataclass(frozen=True)
class Roles:
    """The formats of x, W and dy, and how they are quantized."""

    inputs: Format
    weights: Format
    gradients: Format
    scaling: Scaling | None = None
    square_weights: bool = False  # quantize W in square blocks, so that y and dx use the same W
    stochastic_gradients: bool = False
    rotated: bool = False  # the operands of dW go through a Hadamard transform
    by_row: bool = False  # scale each row of x separately, so that a result does not depend on the rest of the batch


@dataclass(frozen=True)
class Mode:
    name: str
    storage: Format = FLOAT32  # the format of the weights in the forward and backward passes
    compute: Format = FLOAT32  # the format of a matmul's result, and by default of its operands
    operands: Roles | None = None  # set only in quantized modes and in pairs
    masters: bool = False  # the optimizer updates FP32 master weights, and the passes use half-precision copies
    half_moments: bool = False  # Adam's moments are FP16
    tf32: bool = False
    cast: bool = False  # as after model.to(dtype): buffers and inputs are cast too, and updates round to the nearest
    pair: tuple["Mode", "Mode"] | None = None  # the modes of the forward and the backward matmuls, if they differ

    @property
    def forward(self) -> "Mode":
        return self.pair[0] if self.pair else self

    @property
    def backward(self) -> "Mode":
        return self.pair[1] if self.pair else self

    @property
    def passes(self) -> tuple["Mode", ...]:
        return self.pair or (self,)

    @property
    def quantized(self) -> bool:
        """Return True if either pass quantizes."""
        return any(each.operands for each in self.passes)

    @property
    def format(self) -> str:
        """The name under which the forward matmul's FLOPs are counted: the mode's if it quantizes, or else a dtype."""
        return self.forward.name if self.forward.operands else self.compute.name

    def with_backward(self, backward: "Mode") -> "Mode":
        """Return the mode that has this forward pass, and runs dx and dW in ``backward``."""
        forward = self.forward
        if backward.pair:
            raise InputError(f"The backward pass takes one mode, not the pair {backward.name}.")
        if (forward.format, forward.tf32) == (backward.format, backward.tf32):
            return forward
        if whole := next((each for each in (forward, backward) if each.tf32 or each.cast), None):
            raise InputError(f"{whole.name} holds for both passes, so it cannot be paired. Use fp32 or amp-bf16.")
        if backward.scaled:
            raise InputError(
                f"A backward pass in {backward.name} needs a loss scale, which {forward.name} lacks. Use amp-bf16."
            )
        return replace(
            forward, name=f"{forward.name}+{backward.name}", operands=forward.roles, pair=(forward, backward)
        )

    @property
    def roles(self) -> Roles:
        return self.operands or Roles(self.compute, self.compute, self.compute)

    def for_inference(self) -> "Mode":
        operands = self.forward.operands
        return replace(self, operands=operands and replace(operands, by_row=True))

    def is_as_precise_as(self, other: "Mode") -> bool:
        """Return True if none of its formats has fewer bits or a smaller range than the other mode's."""
        if self.pair or other.pair:
            return self.forward.is_as_precise_as(other.forward) and self.backward.is_as_precise_as(other.backward)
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
        """Return True if each operation takes its dtype from autocast's lists, and not from the weights."""
        return self.storage.name != self.compute.name

    @property
    def half(self) -> bool:
        return self.compute.mantissa_bits < FLOAT32.mantissa_bits

    @property
    def needs_scope(self) -> bool:
        """Return True if torch's calls must be intercepted, even when the whole model has this mode."""
        return self.half or self.pair is not None

    @property
    def scaled(self) -> bool:
        """Return True if the mode needs a loss scale."""
        return self.compute == FLOAT16

    @property
    def delayed(self) -> bool:
        """Return True if the mode uses delayed scaling, which it never does for inference."""
        return not self.roles.by_row and any(each.roles.scaling and each.roles.scaling.delayed for each in self.passes)

    @property
    def half_weights(self) -> bool:
        """Return True if the forward and backward passes use half-precision weights."""
        return self.half and not self.autocast

    @property
    def masterless(self) -> bool:
        """Return True if the optimizer updates half-precision weights directly."""
        return self.half_weights and not self.masters

    @property
    def with_masters(self) -> "Mode":
        """Return the mode that has the same weight format plus master weights, such as fp16 for fp16-lean."""
        return next((mode for mode in MODES.values() if mode.masters and mode.storage == self.storage), self)


def _quantized(name: str, operands: Roles) -> Mode:
    return Mode(name, FLOAT32, BFLOAT16, operands)


def _all_roles(element: Format, scaling: Scaling) -> Roles:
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
        _quantized("fp8", Roles(E4M3, E4M3, E5M2, Scaling("tensor", "exact"))),  # Micikevicius et al. (2022)
        _quantized("fp8-rowwise", _all_roles(E4M3, Scaling("axis", "power of two"))),
        _quantized("fp8-delayed", Roles(E4M3, E4M3, E5M2, Scaling("tensor", "exact", delayed=True))),
        _quantized("fp8-blockwise", Roles(E4M3, E4M3, E4M3, Scaling(128, "power of two"), square_weights=True)),
        *(_quantized(name, _all_roles(element, Scaling(32, "power of two"))) for name, element in _MX.items()),
        *(_quantized(f"{name}-ocp", _all_roles(element, Scaling(32, "ocp"))) for name, element in _MX.items()),
        _quantized(  # NVIDIA (2025), arXiv 2509.25149
            "nvfp4",
            Roles(E2M1, E2M1, E2M1, Scaling(16, "e4m3"), square_weights=True, stochastic_gradients=True, rotated=True),
        ),
        _quantized("int8", _all_roles(INT8, Scaling("axis", "exact"))),
    )
}
FP32 = MODES["fp32"]
UNQUANTIZED = MODES["amp-bf16"]  # what a quantized mode does outside its matmuls
FP64 = Mode("fp64", FLOAT64, FLOAT64)  # users cannot choose it: it is for models that are already float64
_ALIASES = {"manual_fp16": "fp16"}


def find_mode(name: str, forward: Mode | None = None) -> Mode:
    """Return the mode or the pair of this name. Given ``forward``, a name such as ``+nvfp4`` is a pair with that."""
    if isinstance(name, str) and "+" in name:
        first, _, second = name.partition("+")
        return (forward if forward and not first else find_mode(first)).with_backward(find_mode(second))
    if isinstance(name, str) and (mode := MODES.get(_ALIASES.get(name, name))):
        return mode
    hint = "".join(f" Did you mean {match}?" for match in get_close_matches(str(name).lower(), MODES, n=1))
    raise InputError(f"There is no precision {name!r}.{hint} The choices are {', '.join(MODES)}.")
