"""What a comparison is going to cost, from a few batches of its baseline."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from fpharness.compare.jobs import Job
from fpharness.errors import RunError
from fpharness.machine.memory import explaining_memory
from fpharness.machine.world import World
from fpharness.run.files.events import last_update
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.training.feed import TrainingData
from fpharness.translation.training.footprint import disk_bytes, in_gib
from fpharness.translation.training.forecast import rough_time, seconds_per_update
from fpharness.translation.training.strategies import DataParallel
from fpharness.translation.training.trainer import Trainer


def expected_cost(recipe: Recipe, data: TrainingData, device: torch.device, jobs: Sequence[Job], devices: int) -> str:
    """Runs on one device are taken to share it evenly."""
    updates = sum(max(0, job.updates - last_update(job.run.events_path)) for job in jobs)
    with suppress(RunError), explaining_memory(""):  # a model may fit only when it is sharded
        trainer = Trainer(recipe, data, DataParallel(World(device)))
        disk = sum(getattr(job, "keeps_weights", True) for job in jobs) * disk_bytes(recipe, trainer.sizes)
        for param in trainer.wrapper.parameters() if recipe.model.pretrained else ():
            param.detach().zero_()  # whatever lay in that memory could be slow to multiply
        expected = rough_time(updates * seconds_per_update(trainer) / devices)
        return (
            f"Expect about {expected} of training, plus each run's start and "
            f"scoring, and up to {in_gib(disk)} of checkpoints."
        )
    return f"Expect {updates:,} updates in all. Their time will show after the first run."
