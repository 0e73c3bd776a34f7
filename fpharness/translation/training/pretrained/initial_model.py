"""The model that a fine-tuning run starts from, and the embeddings that it gains for added characters."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpharness.translation.data.tokenizers.base import BaseTokenizer
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.data.tokenizers.vocabulary_files import first_new_id
from fpharness.translation.models.pretrained import blank_model
from fpharness.translation.stored.checkpoints import Tensors, layered

_SAMPLE_ROWS = 4096


class InitialModel(NamedTuple):
    """A pretrained model, or another run's model, before any change."""

    tokenizer: BaseTokenizer
    weights: Tensors

    def weights_for(self, tokenizer: BaseTokenizer) -> Tensors:
        """Return the weights, with an embedding row and an output row for each character that the tokenizer adds."""
        original = self.tokenizer
        if not isinstance(original, PretrainedTokenizer) or tokenizer.identity == original.identity:
            return self.weights
        assert isinstance(tokenizer, PretrainedTokenizer)
        with torch.device("meta"):
            wanted = blank_model(tokenizer.config, tokenizer.ties).state_dict()
        first = first_new_id(original)
        short = [name for name, weight in self.weights.items() if weight.shape != wanted[name].shape]
        return layered({name: _grown(self.weights[name], wanted[name].shape, first) for name in short}, self.weights)


def _grown(weight: Tensor, shape: torch.Size, first: int) -> Tensor:
    """Insert random rows with the mean and standard deviation of the old rows, independently of the run's seed.

    If all new rows started at the mean, they would take long to separate at a fine-tuning learning rate.
    """
    axis = next(axis for axis, size in enumerate(shape) if size != weight.shape[axis])
    rows = weight.movedim(axis, 0)
    sample = rows[:: 1 + len(rows) // _SAMPLE_ROWS].double().numpy()
    noise = np.random.RandomState(0).standard_normal((shape[axis] - len(rows), *rows.shape[1:]))
    new = torch.from_numpy(sample.mean(0) + sample.std(0) * noise).to(weight.dtype)
    return torch.cat([rows[:first], new, rows[first:]]).movedim(0, axis).contiguous()
