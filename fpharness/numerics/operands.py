"""A matrix that has been rounded or quantized for a matmul."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fpharness.numerics.formats import Format
from fpharness.numerics.tensors import upcast


@dataclass
class Operand:
    """A matrix whose values are ``elements * scales``.

    ``scales`` is constant along the summed axis, so it can be applied after the matmul. Block scales vary along that
    axis, so they are multiplied into the elements. ``Roles.dtype`` has enough bits to hold an element times its block
    scale exactly.
    """

    elements: Tensor
    scales: Tensor | None = None  # FP32: [1, 1], [rows, 1] or [1, columns]
    format: Format | None = None  # the elements' format, unless block scales are multiplied into them
    packed: Any = None  # a back end's prepacked copy of the elements

    @property
    def T(self) -> "Operand":
        return Operand(self.elements.T, None if self.scales is None else self.scales.T, self.format)

    def values(self) -> Tensor:
        return upcast(self.elements) if self.scales is None else self.elements.float() * self.scales


def apply_scales(sums: Tensor, left: Operand, right: Operand, bias: Tensor | None) -> Tensor:
    """Multiply ``sums``, which is ``left.elements @ right.elements``, by both scales and add the bias, in place."""
    for scales in (left.scales, right.scales):
        sums = sums if scales is None else sums.mul_(scales)
    return sums if bias is None else sums.add_(bias)
