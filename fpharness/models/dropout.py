"""Dropout with cheap masks."""

import torch
from torch import Tensor, nn

from fpharness.numerics.rounding import random_int16


class Dropout(nn.Module):
    """A mask depends on the seed and the shape alone, on any device, so that all precisions see the same one.

    On a CPU it costs about 2 ns a value, where torch's own costs about 10.
    """

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self.p):
            return values
        keep = random_int16(values).ge_(min(round(self.p * 2**16), 2**16 - 1) - 2**15).to(torch.uint8)
        return (values * keep).mul_(1 / (1 - self.p))
