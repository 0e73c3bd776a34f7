"""Checking that a score is a loss. A loss rises when noise is added to the trained weights, and an accuracy falls."""

import math
from collections.abc import Callable, Collection
from typing import Literal

import torch
from torch import Tensor

from fpharness.numerics.tensors import local

# These are the relative sizes of the noise. We try them in turn until the score clearly reacts, since a LoRA adapter
# whose weights are still small needs a lot of noise.
_SIZES = (1.0, 4.0, 16.0)
_DRAWS = 4


def _perturb(values: Tensor, original: Tensor, size: float, generator: torch.Generator) -> None:
    """Scale each value by 1 + size or 1 - size, at random.

    The signs are the outer product of a random row and a random column, which is cheap for a large matrix.
    """
    rows, columns = (
        torch.randint(2, shape, generator=generator, device="cpu").to(values) * 2 - 1
        for shape in ((*values.shape[:1], *[1] * (values.dim() - 1)), values.shape[1:])
    )
    torch.mul(original, rows * size, out=values).mul_(columns).add_(original)


def perturbed_score(score: Callable[[], float], weights: Collection[Tensor]) -> Literal["rises", "falls", "unmoved"]:
    """Return whether ``score`` consistently rises or falls under the noise. The weights are restored exactly."""
    before, generator = score(), torch.Generator().manual_seed(0)
    originals = [(values := local(weight.data), values.clone()) for weight in weights]
    fell = False
    try:
        for size in _SIZES:
            scores = []
            for _ in range(_DRAWS):
                for values, original in originals:
                    _perturb(values, original, size, generator)
                scores.append(score())
            if all(after > before or (math.isnan(after) and not fell) for after in scores):  # NaN means an overflow
                return "rises"
            fell |= all(after < before for after in scores)
    finally:
        for values, original in originals:
            values.copy_(original)
    return "falls" if fell else "unmoved"
