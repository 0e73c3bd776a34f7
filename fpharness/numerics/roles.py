"""How a mode quantizes the operands of its matmuls, and the vocabulary in which that is written.

A linear layer has three matmuls: y = x W^T, dx = dy W and dW = dy^T x. Their operands x, W and dy are the *roles*,
named inputs, weights and gradients. A *definition* is a table that gives each role a format, and says how to scale,
round and rotate. The built-in modes and a user's own are written alike. ``scaling.py`` does the arithmetic.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fpharness.errors import InputError
from fpharness.numerics.formats import BFLOAT16, E2M1, E4M3, INT8, Format, find_format

ROLES = ("inputs", "weights", "gradients")
_BLOCK_SIZES = range(2, 4097)
_CHOICES: dict[str, tuple[Any, ...]] = {  # the first choice is the default
    "scale": ("exact", "power of two", "ocp", "e4m3"),
    "rounding": ("nearest", "stochastic", "eden"),
    **dict.fromkeys(("rotation", "square_weights", "four_over_six", "delayed"), (False, True)),
}
_DEFAULTS = {"block": "tensor"} | {key: choices[0] for key, choices in _CHOICES.items()}

Definition = Mapping[str, Any]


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
    # "stochastic" applies only to dy. "eden" is Quartet II's scheme, and applies to both operands of dx and of dW.
    rounding: Literal["nearest", "stochastic", "eden"] = "nearest"
    rotation: bool = False  # the operands of dW go through a Hadamard transform
    square_weights: bool = False  # quantize W in square blocks, so that y and dx use the same W
    four_over_six: bool = False  # in the forward pass, a block's amax may become 4 instead of 6
    by_row: bool = False  # scale each row of x separately, so that a result does not depend on the rest of the batch

    @property
    def dtype(self) -> str:
        """The smallest dtype that holds every role's elements exactly, with a block's scale multiplied in."""
        formats = self.inputs, self.weights, self.gradients
        spare_bits = BFLOAT16.mantissa_bits - max(each.mantissa_bits for each in formats)
        if not (self.scaling and isinstance(self.scaling.group, int)):
            return "int8" if formats == (INT8,) * 3 else "bfloat16" if spare_bits >= 0 else "float32"
        scale_bits = {"exact": 24, "e4m3": E4M3.mantissa_bits + 1}.get(self.scaling.rule, 0)
        return "bfloat16" if spare_bits >= scale_bits else "float32"


def with_defaults(definition: Definition) -> dict[str, Any]:
    """Return the definition with a value for every key. The other roles have the inputs' format by default."""
    if not isinstance(definition, Mapping) or "inputs" not in definition:
        raise InputError('It must be a table that at least gives the inputs a format, as in inputs = "e4m3".')
    table = dict.fromkeys(ROLES, definition["inputs"]) | _DEFAULTS
    if unknown := [key for key in definition if key not in table]:
        raise InputError(f"It has no key {unknown[0]!r}. The keys are {', '.join(table)}.")
    return table | dict(definition)


def roles_of(definition: Definition) -> Roles:
    table = with_defaults(definition)
    for key, choices in _CHOICES.items():
        if table[key] not in choices:
            raise InputError(f"{key} takes {' or '.join(map(repr, choices)).lower()}, not {table[key]!r}.")
    block = table.pop("block")
    if block not in ("tensor", "axis") and not (isinstance(block, int) and block in _BLOCK_SIZES):
        raise InputError(f"block takes 'tensor', 'axis', or a size from 2 to {_BLOCK_SIZES[-1]}, not {block!r}.")
    scaling = Scaling(block, table.pop("scale"), table.pop("delayed"))
    table |= {role: find_format(table[role]) for role in ROLES}
    roles = Roles(scaling=scaling, **table)
    _check_combination(roles, scaling)
    return roles


def _check_combination(roles: Roles, scaling: Scaling) -> None:
    in_e4m3 = scaling.rule == "e4m3"
    if (in_e4m3 or roles.square_weights) and not isinstance(scaling.group, int):
        key = "scale = 'e4m3'" if in_e4m3 else "square_weights"
        raise InputError(f"{key} needs blocks of a fixed size, such as block = 16.")
    if roles.four_over_six and not (in_e4m3 and roles.inputs == roles.weights == E2M1):
        raise InputError("four_over_six needs scale = 'e4m3', and inputs and weights in e2m1.")
    if roles.rounding == "eden" and (roles.rotation or not in_e4m3):
        raise InputError("rounding = 'eden' needs scale = 'e4m3'. It has its own rotation, so leave that key out.")
    if scaling.delayed and (roles.rotation or (scaling.group, scaling.rule) != ("tensor", "exact")):
        raise InputError("delayed needs block = 'tensor' and scale = 'exact', and no rotation.")
