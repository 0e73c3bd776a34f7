"""What a comparison is going to cost, from a few updates of its baseline."""

import time
from collections.abc import Sequence
from contextlib import suppress

import torch

from fpharness.errors import DivergenceError, RunError
from fpharness.experiments.compare.jobs import Job
from fpharness.machine.world import World
from fpharness.memory import explaining_memory
from fpharness.recipe.files import changed
from fpharness.recipe.schema import Recipe
from fpharness.run.events import Skip, Step, last_update
from fpharness.training.feed import TrainingData
from fpharness.training.forecast import rough_time
from fpharness.training.strategies import DataParallel
from fpharness.training.trainer import Trainer

_MOST_ATTEMPTS, _MOST_SECONDS = 10, 3
_CHECKPOINT_BYTES = 12  # for a parameter: its weight and two moments


def _pace(trainer: Trainer) -> float:
    """Seconds for an update of the mean size. The first attempt sets up caches and kernels, and does not count."""
    plan, began, seconds, tokens = trainer.data.train, time.monotonic(), 0.0, 0
    for number in range(_MOST_ATTEMPTS):
        size = trainer.feed.at(trainer.progress.position).tokens
        spent = sum(event.seconds for event in trainer.attempt() if isinstance(event, Step | Skip))
        seconds, tokens = (seconds + spent, tokens + size) if number > 1 else (spent, size)
        if number and time.monotonic() - began > _MOST_SECONDS:
            break
    return seconds / tokens * int(plan.store.lengths[plan.pairs].sum()) / len(plan)


def expected_cost(recipe: Recipe, data: TrainingData, device: torch.device, jobs: Sequence[Job], devices: int) -> str:
    """Runs on one device are taken to share it evenly."""
    updates = sum(max(0, job.updates - last_update(job.run.events_path)) for job in jobs)
    with suppress(RunError, DivergenceError), explaining_memory(""):  # a model may fit only when it is sharded
        trainer = Trainer(changed(recipe, {"train.probe_every": 0}), data, DataParallel(World(device)))
        disk = len(jobs) * recipe.train.keep_checkpoints * _CHECKPOINT_BYTES * trainer.parameter_count
        return (
            f"Expect about {rough_time(updates * _pace(trainer) / devices)} of training, plus each run's start and "
            f"scoring, and about {max(1, disk / 2**20):,.0f} MiB of checkpoints."
        )
    return f"Expect {updates:,} updates in all. Their time will show after the first run."
