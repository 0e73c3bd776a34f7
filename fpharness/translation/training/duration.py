"""Estimating how long a run will take."""

import time

import torch

from fpharness.durations import rough_time
from fpharness.translation.training.trainer import Trainer

_FEWEST_UPDATES = 300  # a shorter run gets no estimate, since its progress bar soon gives one
_PASSES = 4
_OVERHEAD = 1.15  # a factor for the optimizer, validation and checkpoints


def seconds_per_update(trainer: Trainer) -> float:
    """Time the forward and backward passes of the next few batches, without training. Every process must call this."""
    plan, seconds_per_token = trainer.data.train, []
    for position in range(trainer.progress.position, trainer.progress.position + _PASSES):
        work, began = trainer.feed.work(plan.at(position), position), time.perf_counter()
        trainer.dry_run(work)
        if trainer.device.type == "cuda":
            torch.cuda.synchronize(trainer.device)
        seconds_per_token.append((time.perf_counter() - began) / work.tokens)
    tokens = int(plan.store.lengths[plan.pairs].sum()) / len(plan)
    optimizer = trainer.recipe.optimizer
    typical = sorted(seconds_per_token)[1]  # the second fastest, because the first passes include warm-up
    return typical * tokens * _OVERHEAD * (1 + bool(optimizer.sam_rho) / optimizer.sam_interval)


def duration_note(trainer: Trainer) -> str | None:
    """Return a sentence that says how long the rest of the run will take, or None if it is short."""
    updates = trainer.data.planned_updates - trainer.progress.update
    if updates < _FEWEST_UPDATES:
        return None
    may_stop = trainer.recipe.validation.patience and trainer.recipe.train.evaluate
    expected = rough_time(updates * seconds_per_update(trainer))
    return f"Training will take about {expected}{', or less' if may_stop else ''}."
