"""Computing validation losses from checkpoints, for runs that did not keep them.

A verdict needs every run's per-sentence losses at one update that all the runs reached. A run lacks those if its loss
file is damaged, or if it comes from a release that kept none.
"""

from collections.abc import Mapping

import torch

from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.results.records import Groups, RunRecord
from fpharness.compare.verdicts.held_out import comparable, shared_update
from fpharness.errors import InputError
from fpharness.machine.world import World
from fpharness.observer import Observer
from fpharness.run.files.example_losses import ExampleLosses
from fpharness.translation.stored.checkpoints import Checkpoints
from fpharness.translation.stored.opening import recipe_of, with_base
from fpharness.translation.training.evaluation import sentence_losses
from fpharness.translation.training.feed import TrainingData


class Rescorer:
    """Rescoring builds each run's model, which can run code from the folder. The caller must check for trust first."""

    def __init__(self, groups: Groups, folder: ComparisonFolder, observer: Observer) -> None:
        self._groups, self._folder, self._observer = groups, folder, observer
        records = (record for arm in groups.values() for record in arm)
        self._checkpoints = {record: Checkpoints(record.run, observer).by_update() for record in records}

    def scorable_updates(self, record: RunRecord) -> set[int]:
        """Return the updates for which the run has losses or a checkpoint."""
        return record.loss_files(self._folder).keys() | self._checkpoints[record].keys()

    def rescore(self, data: Mapping[str, TrainingData], device: torch.device) -> None:
        """Compute the missing losses at the last shared update. If a checkpoint is damaged, try the one before."""
        while (update := shared_update(self._groups, self.scorable_updates)) is not None:
            waiting = [
                (record, data[label])
                for label, records in comparable(self._groups).items()
                for record in records
                if update in self.scorable_updates(record) and not self._has_losses(record, update)
            ]
            if waiting:
                self._observer.note(f"Scoring the stored weights of {len(waiting)} runs, at update {update:,}.")
            if all(self._score(record, update, its_data, device) for record, its_data in waiting):
                return

    def _has_losses(self, record: RunRecord, update: int) -> bool:
        if (path := record.loss_files(self._folder).get(update)) is None:
            return False
        try:
            ExampleLosses.read(path)
        except InputError:
            self._observer.note(f"{path} is damaged, and is set aside.")
            path.replace(path.with_suffix(".damaged"))
            return False
        return True

    def _score(self, record: RunRecord, update: int, data: TrainingData, device: torch.device) -> bool:
        """Compute and store the run's losses at ``update``. Return False if its checkpoint is missing or damaged."""
        path = self._checkpoints[record].get(update)
        snapshot = Checkpoints(record.run, self._observer).load(path, "weights") if path else None
        if snapshot is None:
            self._checkpoints[record].pop(update, None)
            return False
        recipe = recipe_of(record.run)
        weights = with_base(record.run, recipe, snapshot.tensors["weights"])
        losses = sentence_losses(recipe, data, weights, World(device))
        losses.keep(self._folder.rescored_path(record.run), update)
        return True
