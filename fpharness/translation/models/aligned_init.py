"""An initialization that lets a pre-norm Transformer learn from a small corpus in few updates.

From the usual random weights, a Transformer spends its first epochs finding out that the source matters. Here the
cross-attention works from the first update: it looks at source tokens with a similar position and embedding, and passes
them on to the output layer. This follows mimetic initialization (Trockman and Kolter, 2023), which does the same for
self-attention. Only the initial values change, so the model exports like any other.
"""

import math
from typing import Any

import torch
from torch import Tensor

_EMBEDDING_GAIN = 0.5  # makes the positions stand out from the untrained embeddings
_BRANCH_GAIN = 0.2  # keeps the untrained layers from drowning out the positions and embeddings
_QUERY_GAIN = 1.2


def _random_rotation(size: int) -> Tensor:
    """Return a random orthogonal matrix, which is a Hartley matrix with random signs.

    A QR decomposition would give a result that depends on the number of threads.
    """
    steps = torch.arange(size)
    angles = steps * (2 * math.pi / size)
    hartley = (angles.cos() + angles.sin())[steps.outer(steps) % size] / size**0.5
    return hartley * (2 * torch.randint(2, (size,)) - 1)


@torch.no_grad()
def align(transformer: Any) -> None:
    size = transformer.embedding.embedding_dim
    transformer.embedding.weight.mul_(_EMBEDDING_GAIN)
    # With tied embeddings, the decoder would begin by predicting its own input. Flipping half of the signs stops that.
    signs = transformer.decoder_norm.weight
    signs[1::2] = -1
    for layer in (*transformer.encoder, *transformer.decoder):
        layer.attention.output.weight.mul_(_BRANCH_GAIN)
        layer.contract.weight.mul_(_BRANCH_GAIN)
    for cross in (layer.cross for layer in transformer.decoder):
        cross.query.weight.copy_(_QUERY_GAIN * _random_rotation(size))
        cross.key.weight.copy_(cross.query.weight)
        cross.value.weight.copy_(_random_rotation(size))
        # The output projection undoes the rotation of the values, and cancels the flipped signs of the final norm.
        cross.output.weight.copy_(signs[:, None] * cross.value.weight.T)
