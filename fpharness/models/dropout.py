"""Dropout with cheap masks."""

import torch.nn.functional as F
from torch import Tensor, nn

from fpharness.optim.rounding import random_int16


class Dropout(nn.Module):
    """On a CPU, torch's own masks cost about 10 ns a value, and these about 2. Neither depends on the precision."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self.p):
            return values
        if not values.is_cpu:
            return F.dropout(values.contiguous(), self.p)
        keep = random_int16(values).ge_(min(round(self.p * 2**16), 2**16 - 1) - 2**15).to(values.dtype)
        return (values * keep).mul_(1 / (1 - self.p))
