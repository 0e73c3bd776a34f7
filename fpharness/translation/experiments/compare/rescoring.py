"""Scoring stored weights on the validation set, for runs that kept no loss of the update that all arms share."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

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


def _checkpoints_of(record: RunRecord) -> dict[int, Path]:
    """By update. Whether they are whole shows when they are loaded."""
    found = {}
    for state in sorted(record.run.checkpoints_path.glob("attempt-*/state.json")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            found[int(json.loads(state.read_bytes())["progress"]["update"])] = state.parent
    return found


class Rescorer:
    """It builds each run's model, so the caller must have consent."""

    def __init__(self, groups: Groups, folder: ComparisonFolder, observer: Observer) -> None:
        self._groups, self._folder, self._observer = groups, folder, observer
        self._checkpoints = {record: _checkpoints_of(record) for records in groups.values() for record in records}

    def in_store(self, record: RunRecord) -> set[int]:
        return record.loss_files(self._folder).keys() | self._checkpoints[record].keys()

    def rescore(self, data: Mapping[str, TrainingData], device: torch.device) -> None:
        """Where something turns out to be damaged, all runs fall back on the shared update before."""
        while (update := shared_update(self._groups, self.in_store)) is not None:
            runs = [(r, data[label]) for label, records in comparable(self._groups).items() for r in records]
            waiting = [(r, own) for r, own in runs if update in self.in_store(r) and not self._has_losses(r, update)]
            if waiting:
                self._observer.note(f"Scoring the stored weights of {len(waiting)} runs, at update {update:,}.")
            if all(self._score(record, update, own, device) for record, own in waiting):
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
        path = self._checkpoints[record].get(update)
        snapshot = Checkpoints(record.run, self._observer).load(path, "weights") if path else None
        if snapshot is None:
            self._checkpoints[record].pop(update, None)
            return False
        recipe = recipe_of(record.run)
        losses = sentence_losses(
            recipe, data, with_base(record.run, recipe, snapshot.tensors["weights"]), World(device)
        )
        losses.keep(self._folder.rescored_path(record.run), update)
        return True
