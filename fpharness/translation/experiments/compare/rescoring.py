"""Scores a comparison's checkpoints after its runs have ended, for two purposes.

- A verdict needs every run's per-sentence losses at one update that all the runs reached. A run lacks these losses if
  its loss file is damaged, or if an earlier release made the run and did not save them.
- An arm's trend needs the baseline's early and last weights, scored in that arm's precision.

Both build a run's model, which can run code from the folder. So the caller must check for trust first.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.results.records import Groups, RunRecord
from fpharness.compare.verdicts.held_out import comparable, shared_update
from fpharness.compare.verdicts.statistics import LEAST_SEEDS
from fpharness.errors import InputError, RunError
from fpharness.machine.memory import explaining_memory
from fpharness.machine.world import World
from fpharness.observer import SILENT, Observer
from fpharness.run.files.example_losses import ExampleLosses
from fpharness.run.files.folder import RunFolder
from fpharness.run.files.format_costs import FormatCost, FormatCosts
from fpharness.translation.experiments.compare.preparation import Prepared
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.likelihood import batch_losses
from fpharness.translation.stored.checkpoints import Checkpoints, Tensors
from fpharness.translation.stored.opening import recipe_of, with_base
from fpharness.translation.stored.translator import build_engine
from fpharness.translation.training.evaluation import sentence_losses
from fpharness.translation.training.feed import TrainingData

_BATCHES = 8


def _weights_in(checkpoint: Path, run: RunFolder, observer: Observer) -> Tensors | None:
    """Return the whole model's weights, or None if the checkpoint is damaged."""
    snapshot = Checkpoints(run, observer).load(checkpoint, "weights")
    return with_base(run, recipe_of(run), snapshot.tensors["weights"]) if snapshot else None


class Rescorer:
    def __init__(self, groups: Groups, folder: ComparisonFolder, observer: Observer) -> None:
        self._groups, self._folder, self._observer = groups, folder, observer
        records = (record for arm in groups.values() for record in arm)
        self._checkpoints = {record: Checkpoints(record.run, observer).by_update() for record in records}

    def scorable_updates(self, record: RunRecord) -> set[int]:
        """Return the updates for which the run has losses or a checkpoint."""
        return record.loss_files(self._folder).keys() | self._checkpoints[record].keys()

    def rescore(self, data: Mapping[str, TrainingData], device: torch.device) -> None:
        """Compute the missing losses at the last update that all runs share.

        If a checkpoint at that update is damaged, try the shared update before it.
        """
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
        if path is None or (weights := _weights_in(path, record.run, self._observer)) is None:
            self._checkpoints[record].pop(update, None)
            return False
        losses = sentence_losses(recipe_of(record.run), data, weights, World(device))
        losses.keep(self._folder.rescored_path(record.run), update)
        return True


def _costs_at(
    update: int,
    weights: Tensors,
    recipe: Recipe,
    others: Mapping[str, Recipe],
    data: TrainingData,
    device: torch.device,
) -> dict[str, FormatCost]:
    positions = np.unique(np.linspace(0, len(data.val) - 1, _BATCHES).round().astype(int))
    tokens = sum(int((data.val.store.lengths[data.val.at(position), 1] - 1).sum()) for position in positions)

    def losses(of: Recipe) -> list[float]:
        in_its_precision = recipe.model_copy(update={"precision": of.precision})
        engine = build_engine(in_its_precision, data.tokenizer, weights, device, share=True)
        return np.concatenate([batch_losses(engine, data.val, position) for position in positions]).tolist()

    own = losses(recipe)
    return {label: FormatCost.between(own, losses(other), tokens, update) for label, other in others.items()}


def measure_format_costs(
    records: Sequence[RunRecord], arms: Mapping[str, Prepared], folder: ComparisonFolder, device: torch.device
) -> None:
    """Store how much each arm's precision raises the loss of the baseline's weights.

    This is measured at the early and the last checkpoint of the baseline's first few runs.
    """
    baseline, plans = next(iter(arms.values())), {label: arm.recipe.precision.plan for label, arm in arms.items()}
    others = {
        label: arm.recipe.in_phase(plans[label].phases.index(plans[label].lowest_phase))
        for label, arm in arms.items()
        if plans[label] != baseline.recipe.precision.plan
    }
    for record in records[:LEAST_SEEDS]:
        paths, known = Checkpoints(record.run, SILENT).by_update(), record.format_costs(folder).by_arm
        missing = {label: others[label] for label in others if label not in known}
        if not (missing and paths and min(paths) <= max(paths) / 2):
            continue
        recipe, costs = recipe_of(record.run), []
        with suppress(InputError, RunError), explaining_memory(""):  # the model may fit only when it is sharded
            for update in (min(paths), max(paths)):
                if weights := _weights_in(paths[update], record.run, SILENT):
                    costs.append(_costs_at(update, weights, recipe, missing, baseline.data, device))
        if len(costs) == 2:
            (path := folder.format_costs_path(record.run)).parent.mkdir(parents=True, exist_ok=True)
            FormatCosts(by_arm=known | {label: (costs[0][label], costs[1][label]) for label in missing}).write(path)
