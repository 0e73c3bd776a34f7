"""How likely a model finds given translations, sentence by sentence."""

import numpy as np
import torch

from fpharness.data.batches import Batch, BatchPlan
from fpharness.numerics.tensors import device_of
from fpharness.translation.engine import Engine

_ROWS_AT_ONCE = 256  # of logits that are widened, so that a half model needs no FP32 copy of them all


@torch.no_grad()
def batch_losses(engine: Engine, plan: BatchPlan, position: int) -> np.ndarray:
    """-log p of each target of a batch. The logits are the engine's precision's, and the softmax is in FP32."""
    model = engine.model
    source, target, positions = Batch.of(plan.store, plan.at(position)).on(device_of(model))
    with engine.compute():
        states = model.decode(model.encode(source), source, target[:, :-1])
        logits = model.classifier(states.flatten(0, 1).index_select(0, positions))
    chunks = zip(logits.split(_ROWS_AT_ONCE), target[:, 1:].flatten()[positions].split(_ROWS_AT_ONCE), strict=True)
    losses = torch.cat([-rows.float().log_softmax(1).gather(1, labels[:, None])[:, 0] for rows, labels in chunks])
    sentences = positions // (target.shape[1] - 1)
    return np.bincount(sentences.cpu().numpy(), losses.cpu().numpy(), len(target))


def in_order(plan: BatchPlan, by_batch: list[np.ndarray]) -> np.ndarray:
    """The values of all of a plan's batches, in the order of its store's pairs."""
    pairs = np.concatenate([plan.at(position) for position in range(len(plan))])
    return np.concatenate(by_batch)[np.argsort(pairs)]


def label_counts(plan: BatchPlan) -> np.ndarray:
    """The tokens that are predicted in each target: all but the start."""
    return plan.store.lengths[:, 1] - 1
