"""One run of ``fpharness train`` in a comparison, and an estimate of the time and disk space that such jobs take."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import torch

from fpharness.compare.jobs import Job, Outcome
from fpharness.compare.results.pairing import SWITCH_AT
from fpharness.compare.verdicts.held_out import last_loss
from fpharness.durations import rough_time
from fpharness.errors import RunError
from fpharness.machine.launch import start_child
from fpharness.machine.memory import explaining_memory
from fpharness.machine.world import World
from fpharness.observer import SILENT
from fpharness.run.files.events import last_update
from fpharness.run.files.example_losses import FOLDER
from fpharness.run.files.folder import RunFolder
from fpharness.storage import atomically, remove
from fpharness.translation.experiments.records import record_of
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.checkpoints import Checkpoints
from fpharness.translation.training.duration import seconds_per_update
from fpharness.translation.training.feed import TrainingData
from fpharness.translation.training.footprint import disk_bytes, in_gib
from fpharness.translation.training.strategies import DataParallel
from fpharness.translation.training.trainer import Trainer

# The exit statuses of `train`.
_MACHINE_FAILED = 1  # as for a full disk
_DIVERGED = 3


def _branch_off(trunk: RunFolder, branch: RunFolder, update: int) -> None:
    """Make ``branch`` a copy of the finished ``trunk`` as it was at ``update``, if the trunk has that checkpoint.

    Resuming the copy gives exactly the same result as training from the start, in a fifth of the time.
    """
    checkpoint = Checkpoints(trunk, SILENT).by_update().get(update)
    if checkpoint and trunk.summary_path.exists():
        later = trunk.checkpoints_path, trunk.summary_path, trunk.evidence_path, trunk.tensorboard_path
        ignored = shutil.ignore_patterns(*(path.name for path in later), "*.hyp", ".lock", FOLDER)
        with atomically(branch.path) as draft:
            shutil.copytree(
                trunk.path,
                draft,
                ignore=lambda folder, names: ignored(folder, names) if Path(folder) == trunk.path else (),
            )
            shutil.copytree(checkpoint, draft / checkpoint.relative_to(trunk.path))


@dataclass(frozen=True)
class TrainingJob(Job):
    arguments: Sequence[str]
    keeps_weights: bool
    trunk: RunFolder | None = None  # for a forecast's branch, the run whose checkpoint it resumes from

    @property
    def done(self) -> bool:
        return self.run.summary_path.exists()

    @property
    def resumes(self) -> bool:
        return self.run.info_path.exists()

    def start(self, device: str, environment: dict[str, str], log: IO[bytes]) -> subprocess.Popen[bytes]:
        # The child must import from the same place as this process. The working directory could be someone else's
        # comparison folder, with untrusted Python files in it.
        paths = filter(None, (str(Path(sys.path[0]).absolute()), os.environ.get("PYTHONPATH")))
        environment = environment | {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(paths)}
        arguments = ["train", "--out", str(self.run.path.absolute()), "--device", device]
        if self.trunk and not self.run.path.exists():
            _branch_off(self.trunk, self.run, round(SWITCH_AT * self.updates))
        if self.resumes:
            arguments.append("--resume")
        return start_child([*arguments, *self.arguments], environment, log)

    def machine_failed(self, status: int) -> bool:
        return status == _MACHINE_FAILED or super().machine_failed(status)

    def finish(self, status: int) -> Outcome:
        if status == _DIVERGED:
            return Outcome("diverged")
        if status:
            return Outcome(f"failed with exit status {status}", failed=True)
        if not self.keeps_weights:
            remove(self.run.checkpoints_path)
            return Outcome(f"held-out loss {last_loss(record_of(self.run)):.4f}")
        summary = self.run.summary()
        if not (summary and (scores := summary.scores_on(self.run.final_split))):
            return Outcome("not scored")
        before = summary.before_training and summary.before_training.scores
        return Outcome(f"BLEU {scores.bleu:.2f}" + (f", from {before.bleu:.2f} before training" if before else ""))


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
