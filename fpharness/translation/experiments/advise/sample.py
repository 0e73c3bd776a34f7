"""Chooses the sentences that ``advise`` measures on, and how many of them a model of its size can afford."""

from collections.abc import Sequence

import numpy as np
import torch

from fpharness.advice.layers import GROUPS, Group, affordable_work, grouped
from fpharness.errors import InputError
from fpharness.translation.data.batches import Batch
from fpharness.translation.data.store import TokenStore
from fpharness.translation.training.feed import TrainingData

BATCHES = 4
SENTENCES = (16, 192)  # the smallest and the largest size of a sample
_MAX_LOGITS = 2**27  # in a sample, which bounds its memory
_FIXED_TOKENS = 150  # a batch's fixed cost, in tokens: quantizing the weights and handling their gradients


def measurable_pairs(data: TrainingData) -> np.ndarray:
    """Return the training pairs, shuffled, without those whose source is also in the validation or the test set."""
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
    """Split the pairs into batches of similar length, as training does."""
    by_length = pairs[store.lengths[pairs, 1].argsort(kind="stable")]
    return [Batch.of(store, part) for part in np.array_split(by_length, BATCHES)]


def affordable(
    layers: Sequence[Group], modes: int, length: float, vocab_size: int, device: torch.device
) -> tuple[list[Group], int]:
    """Return the groups to measure, and the number of sentences in a sample. A large model gets fewer of both."""
    tokens = affordable_work(device) / sum(layer.work for layer in layers) / modes  # for all groups together
    fixed = BATCHES * _FIXED_TOKENS
    groups = grouped(layers, int(np.clip(tokens / (SENTENCES[0] * length + fixed), *GROUPS)))
    sentences = np.clip((tokens / (len(groups) + 1) - fixed) / length, *SENTENCES)
    return groups, max(BATCHES, int(min(sentences, _MAX_LOGITS / vocab_size / length)))
