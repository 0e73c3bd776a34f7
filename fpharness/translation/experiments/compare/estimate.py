"""Estimating a comparison's time and disk space, from a few batches of its baseline."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from fpharness.compare.jobs import Job
from fpharness.compare.results.pairing import SWITCH_AT
from fpharness.durations import rough_time
from fpharness.errors import RunError
from fpharness.machine.memory import explaining_memory
from fpharness.machine.world import World
from fpharness.run.files.events import last_update
from fpharness.translation.experiments.compare.job import TrainingJob
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.training.duration import seconds_per_update
from fpharness.translation.training.feed import TrainingData
from fpharness.translation.training.footprint import disk_bytes, in_gib
from fpharness.translation.training.strategies import DataParallel
from fpharness.translation.training.trainer import Trainer


def _updates_left(job: Job) -> int:
    shared = round(SWITCH_AT * job.updates) if isinstance(job, TrainingJob) and job.trunk else 0
    return max(0, job.updates - max(shared, last_update(job.run.events_path)))


def expected_cost(recipe: Recipe, data: TrainingData, device: torch.device, jobs: Sequence[Job], devices: int) -> str:
    """Return a sentence on the cost of the jobs, assuming that they share the ``devices`` evenly."""
    updates = sum(map(_updates_left, jobs))
    with suppress(RunError), explaining_memory(""):  # a model that needs sharding does not fit into this process
        trainer = Trainer(recipe, data, DataParallel(World(device)))
        with_weights = sum(isinstance(job, TrainingJob) and job.keeps_weights for job in jobs)
        disk = with_weights * disk_bytes(recipe, trainer.sizes)
        if recipe.model.pretrained:  # its weights are not loaded, and uninitialized memory may hold slow subnormals
            for param in trainer.wrapper.parameters():
                param.detach().zero_()
        expected = rough_time(updates * seconds_per_update(trainer) / devices)
        return (
            f"Expect about {expected} of training, plus each run's start and "
            f"scoring, and up to {in_gib(disk)} of checkpoints."
        )
    return f"Expect {updates:,} updates in all. Their time will show after the first run."
