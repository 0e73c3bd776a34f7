"""A matrix that has been rounded for a product."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fpharness.numerics.formats import Format
from fpharness.numerics.tensors import widen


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
        return widen(self.elements) if self.scales is None else self.elements.float() * self.scales
