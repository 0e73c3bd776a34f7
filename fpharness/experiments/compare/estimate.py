"""What a comparison is going to cost, from a few batches of its baseline."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from fpharness.errors import RunError
from fpharness.experiments.compare.jobs import Job
from fpharness.machine.world import World
from fpharness.memory import explaining_memory
from fpharness.recipe.schema import Recipe
from fpharness.run.events import last_update
from fpharness.training.feed import TrainingData
from fpharness.training.forecast import rough_time, seconds_per_update
from fpharness.training.strategies import DataParallel
from fpharness.training.trainer import Trainer

_CHECKPOINT_BYTES = 12  # for a parameter: its weight and two moments


def expected_cost(recipe: Recipe, data: TrainingData, device: torch.device, jobs: Sequence[Job], devices: int) -> str:
    """Runs on one device are taken to share it evenly."""
    updates = sum(max(0, job.updates - last_update(job.run.events_path)) for job in jobs)
    with suppress(RunError), explaining_memory(""):  # a model may fit only when it is sharded
        trainer = Trainer(recipe, data, DataParallel(World(device)))
        disk = (
            sum(getattr(job, "keeps_weights", True) for job in jobs)
            * recipe.train.keep_checkpoints
            * _CHECKPOINT_BYTES
            * trainer.parameter_count
        )
        expected = rough_time(updates * seconds_per_update(trainer) / devices)
        return (
            f"Expect about {expected} of training, plus each run's start and "
            f"scoring, and about {max(1, disk / 2**20):,.0f} MiB of checkpoints."
        )
    return f"Expect {updates:,} updates in all. Their time will show after the first run."
