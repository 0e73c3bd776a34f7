"""The sentences on which ``advise`` measures, and how much measuring a model's size allows."""

from collections.abc import Sequence

import numpy as np
import torch

from fpharness.advice.layers import GROUPS, Group, affordable_work, grouped
from fpharness.errors import InputError
from fpharness.translation.data.batches import Batch
from fpharness.translation.data.store import TokenStore
from fpharness.translation.training.feed import TrainingData

BATCHES = 4
SENTENCES = (16, 192)  # the least and the most in a sample
_LOGITS = 2**27  # the most that a sample keeps
_FIXED_TOKENS = 150  # a batch costs as much as this many more tokens, for rounding the weights and for their gradients


def measurable_pairs(data: TrainingData) -> np.ndarray:
    """The training pairs, in a random order, but for any whose source is in a set that ``compare`` judges by."""
    corpus, pairs = data.corpus, np.unique(data.train.pairs)
    judged = [np.frombuffer(split.source_keys, np.uint32) for split in (corpus.val, corpus.test) if split]
    pairs = pairs[~np.isin(np.frombuffer(corpus.train.source_keys, np.uint32)[pairs], np.concatenate(judged))]
    if len(pairs) < 2 * BATCHES:
        raise InputError(
            f"advise needs {2 * BATCHES} training pairs that are in neither the validation nor the test set, and this "
            f"run has {len(pairs)}. Train on more text, with held-out sets of their own."
        )
    return np.random.default_rng(0).permutation(pairs)


def batches_of(store: TokenStore, pairs: np.ndarray) -> list[Batch]:
    """By length, as in training."""
    by_length = pairs[store.lengths[pairs, 1].argsort(kind="stable")]
    return [Batch.of(store, part) for part in np.array_split(by_length, BATCHES)]


def affordable(
    layers: Sequence[Group], modes: int, length: float, vocab_size: int, device: torch.device
) -> tuple[list[Group], int]:
    """The groups, and the sentences of ``length`` tokens in a sample. A large model gets fewer of both."""
    tokens = affordable_work(device) / sum(layer.work for layer in layers) / modes  # for all groups together
    fixed = BATCHES * _FIXED_TOKENS
    groups = grouped(layers, int(np.clip(tokens / (SENTENCES[0] * length + fixed), *GROUPS)))
    sentences = np.clip((tokens / (len(groups) + 1) - fixed) / length, *SENTENCES)
    return groups, max(BATCHES, int(min(sentences, _LOGITS / vocab_size / length)))
