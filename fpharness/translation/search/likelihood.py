"""Computes the likelihood that a model gives to each of a list of translations."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch

from fpharness.numerics.tensors import device_of
from fpharness.observer import Observer
from fpharness.translation.data.batches import Batch, BatchPlan
from fpharness.translation.data.store import TokenStore
from fpharness.translation.data.text import clean
from fpharness.translation.search.engine import Engine

_BATCH_TOKENS = 2048
_ROWS_AT_ONCE = 256  # logits are upcast in chunks, so that a half-precision model needs no FP32 copy of them all


@torch.no_grad()
def batch_losses(engine: Engine, plan: BatchPlan, position: int) -> np.ndarray:
    """Return -log p of each target in a batch. The model runs in the engine's precision, and the softmax in FP32."""
    model = engine.model
    source, target, positions = Batch.of(plan.store, plan.at(position)).on(device_of(model))
    with engine.compute():
        states = model.decode(model.encode(source), source, target[:, :-1])
        logits = model.classifier(states.flatten(0, 1).index_select(0, positions))
    chunks = zip(logits.split(_ROWS_AT_ONCE), target[:, 1:].flatten()[positions].split(_ROWS_AT_ONCE), strict=True)
    losses = torch.cat([-rows.float().log_softmax(1).gather(1, labels[:, None])[:, 0] for rows, labels in chunks])
    sentences = positions // (target.shape[1] - 1)
    return np.bincount(sentences.cpu().numpy(), losses.cpu().numpy(), len(target))


def encode_pairs(
    engine: Engine, pairs: Sequence[tuple[str, str]], observer: Observer, first_line: int = 1
) -> list[tuple[list[int], list[int]]]:
    """Return the token ids of each source and target. Truncate any that is too long, and warn ``observer``."""
    tokenizer, numbers = engine.tokenizer, range(first_line, first_line + len(pairs))
    engine.check_tags(lines := [clean(source) for source, _ in pairs], first_line)
    spaced = (" ".join(engine.tags.split(line)).strip() for line in lines)  # as in training, a space follows the tag
    sources = engine.encode_sources(spaced, numbers, observer)
    engine.note_missing_characters((clean(target) for _, target in pairs), numbers, observer, target=True)
    limit = max(engine.search.max_source_length, engine.search.max_length)
    limit = min(limit, tokenizer.longest - 2) if tokenizer.longest else limit
    targets = tokenizer.encode(clean(target) for _, target in pairs)
    if cut := [line for line, ids in zip(numbers, targets, strict=True) if len(ids) - 2 > limit]:
        observer.note_lines(
            cut, f"only the target's first {limit} tokens are scored. To score more, raise search.max_length."
        )
    return [(source, tokenizer.shortened_target(ids, limit)) for source, ids in zip(sources, targets, strict=True)]


def pair_losses(
    engine: Engine, pairs: Sequence[tuple[str, str]], observer: Observer, first_line: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return -log p of each pair's target, and its number of predicted tokens, which is all but the start token."""
    if not pairs:
        return np.zeros(0), np.zeros(0, np.int32)
    store = TokenStore.of([*chain(*encode_pairs(engine, pairs, observer, first_line))], engine.tokenizer.vocabulary.pad)
    plan, losses = BatchPlan(store, np.arange(len(pairs)), 0, None, _BATCH_TOKENS), np.zeros(len(pairs))
    for position in range(len(plan)):
        losses[plan.at(position)] = batch_losses(engine, plan, position)
        observer.progress("Scoring", position + 1, len(plan))
    return losses, store.lengths[:, 1] - 1


def log_probabilities(
    engine: Engine, pairs: Sequence[tuple[str, str]], observer: Observer, first_line: int = 1
) -> list[tuple[float, int]]:
    """Return log p of each pair's target, and the number of tokens in that sum, which includes the end token."""
    losses, tokens = pair_losses(engine, pairs, observer, first_line)
    if not np.isfinite(losses).all():
        raise engine.not_finite()
    return [*zip((-losses).tolist(), tokens.tolist(), strict=True)]
