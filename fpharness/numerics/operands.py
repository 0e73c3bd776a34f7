"""A matrix that has been rounded for a product."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fpharness.numerics.formats import Format
from fpharness.numerics.tensors import upcast


@dataclass
class Operand:
    """Its values are ``elements`` times ``scales``.

    The scales are constant along the summed axis, so they can wait for the product's result. A scale that varies along
    it has so few bits that it is held, exactly, in the elements.
    """

    elements: Tensor
    scales: Tensor | None = None  # FP32, with two axes
    format: Format | None = None  # of the elements, where they hold no scale
    packed: Any = None  # a back end's own copy of them, for many products

    @property
    def T(self) -> "Operand":
        return Operand(self.elements.T, None if self.scales is None else self.scales.T, self.format)

    def values(self) -> Tensor:
        return upcast(self.elements) if self.scales is None else self.elements.float() * self.scales


def with_scales(sums: Tensor, left: Operand, right: Operand) -> Tensor:
    """From the product of their elements, which it may write over, to that of their values."""
    for scales in (left.scales, right.scales):
        sums = sums if scales is None else sums.mul_(scales)
    return sums
