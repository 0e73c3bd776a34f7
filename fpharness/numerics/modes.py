"""The table of precision modes.

A mode gives a format to the weights and to each matmul. A *quantized* mode is ``amp-bf16`` with the operands of its
matmuls quantized. Its *definition* says how they are quantized (see ``roles.py``). A user's own modes are not added to
this table. Each caller passes their definitions along with their names, so two plans can use one name for different
modes.

A *pair* such as ``mxfp8+nvfp4`` behaves like its first mode, except that the backward matmuls, dx and dW, run in the
second. A pair is an ordinary ``Mode``, which ``find_mode`` rebuilds from its name. So plans, switches and logs need no
field for a backward mode.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

from fpharness.errors import InputError
from fpharness.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format
from fpharness.numerics.roles import Definition, Roles, roles_of, with_defaults

OwnModes = Mapping[str, Definition]  # the user's definitions, by the mode's name


@dataclass(frozen=True)
class Mode:
    name: str
    storage: Format = FLOAT32  # the format of the weights in the forward and backward passes
    compute: Format = FLOAT32  # the format of a matmul's result, and by default of its operands
    operands: Roles | None = None  # set only in quantized modes and in pairs
    masters: bool = False  # the optimizer updates FP32 master weights, and the passes use half-precision copies
    half_moments: bool = False  # Adam's moments are FP16
    tf32: bool = False
    # True if the mode imitates model.to(dtype). Buffers and inputs are cast too, and updates are rounded to nearest.
    cast: bool = False
    pair: tuple["Mode", "Mode"] | None = None  # the modes of the forward and the backward matmuls, if they differ
    definition: Definition | None = field(default=None, compare=False)  # set only in a user's own mode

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
        """The name under which the forward matmul's FLOPs are counted.

        It is the forward mode's name if that mode is quantized, and the name of the compute dtype otherwise.
        """
        return self.forward.name if self.forward.operands else self.compute.name

    def with_backward(self, backward: "Mode") -> "Mode":
        """Return the mode that has this forward pass, and runs dx and dW in ``backward``."""
        forward = self.forward
        if backward.pair:
            raise InputError(f"The backward pass takes one mode, not the pair {backward.name}.")
        if (forward.format, forward.tf32) == (backward.format, backward.tf32):
            return forward
        if whole := next((each for each in (forward, backward) if each.tf32 or each.cast), None):
            raise InputError(f"{whole.name} applies to both passes, so it cannot be paired. Use fp32 or amp-bf16.")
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
        """Return True if none of this mode's formats has fewer mantissa bits or a smaller range than in ``other``."""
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


def _quantized(name: str, **definition: Any) -> Mode:
    return Mode(name, FLOAT32, BFLOAT16, roles_of(definition))


_MX = {"mxfp8": "e4m3", "mxfp6": "e3m2", "mxfp4": "e2m1"}
_NVFP4 = {"inputs": "e2m1", "block": 16, "scale": "e4m3"}
_NVIDIA = _NVFP4 | {"square_weights": True, "rounding": "stochastic", "rotation": True}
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
        _quantized("fp8", inputs="e4m3", gradients="e5m2"),  # Micikevicius et al. (2022)
        _quantized("fp8-rowwise", inputs="e4m3", block="axis", scale="power of two"),
        _quantized("fp8-delayed", inputs="e4m3", gradients="e5m2", delayed=True),
        _quantized("fp8-blockwise", inputs="e4m3", block=128, scale="power of two", square_weights=True),
        *(_quantized(name, inputs=element, block=32, scale="power of two") for name, element in _MX.items()),
        *(_quantized(f"{name}-ocp", inputs=element, block=32, scale="ocp") for name, element in _MX.items()),
        _quantized("nvfp4", **_NVIDIA),  # NVIDIA (2025), arXiv 2509.25149
        _quantized("nvfp4-4over6", **_NVIDIA, four_over_six=True),
        _quantized("nvfp4-quartet2", **_NVFP4, four_over_six=True, rounding="eden"),  # arXiv 2601.22813
        _quantized("int8", inputs="int8", block="axis"),
    )
}
FP32 = MODES["fp32"]
UNQUANTIZED = MODES["amp-bf16"]  # what a quantized mode does outside its matmuls
FP64 = Mode("fp64", FLOAT64, FLOAT64)  # users cannot choose it: it is for models that are already float64
_ALIASES = {"manual_fp16": "fp16"}
# These words already mean something where a mode's name appears: in options, labels and counts of FLOPs.
_RESERVED = {*MODES, *_ALIASES, "fp64", "none", "control", "branch", "float16", "bfloat16", "float32", "float64"}


def own_modes(modes: OwnModes | None) -> dict[str, Mode]:
    """Check the user's definitions, and return their modes by name."""
    if not isinstance(modes, Mapping | None):
        raise InputError(f'modes maps names to definitions, as in {{"mine": {{"inputs": "e3m4"}}}}, not {modes!r}.')
    found = {}
    for name, definition in (modes or {}).items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", name)):
            raise InputError(f"A mode cannot be named {name!r}. Use up to 40 letters, digits, - and _.")
        if name.lower() in _RESERVED:
            raise InputError(f"The name {name} is taken, so a mode of your own cannot have it. Choose another.")
        try:
            found[name] = Mode(name, FLOAT32, BFLOAT16, roles_of(definition), definition=with_defaults(definition))
        except InputError as error:
            raise InputError(f"The mode {name} is not valid. {error}") from None
    return found


def find_mode(name: str, modes: OwnModes | None = None, forward: Mode | None = None) -> Mode:
    """Return the mode or the pair of this name.

    A pair's name may leave out its first mode, as in ``+nvfp4``. The pair then takes that mode from ``forward``.
    """
    if isinstance(name, str) and "+" in name:
        first, _, second = name.partition("+")
        return (forward if forward and not first else find_mode(first, modes)).with_backward(find_mode(second, modes))
    known = MODES | own_modes(modes)
    if isinstance(name, str) and (mode := known.get(_ALIASES.get(name, name))):
        return mode
    hint = "".join(f" Did you mean {match}?" for match in get_close_matches(str(name).lower(), known, n=1))
    raise InputError(f"There is no precision {name!r}.{hint} The choices are {', '.join(known)}.")


def is_mode(name: str, modes: OwnModes) -> bool:
    return all(part in MODES or part in modes for part in name.split("+"))
