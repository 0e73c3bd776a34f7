"""Scoring the baseline's early and last checkpoints in each other arm's precision, for that arm's trend."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import torch

from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.results.records import RunRecord
from fpharness.compare.verdicts.statistics import LEAST_SEEDS
from fpharness.errors import InputError, RunError
from fpharness.machine.memory import explaining_memory
from fpharness.observer import SILENT
from fpharness.run.files.format_costs import FormatCost, FormatCosts
from fpharness.translation.experiments.compare.preparation import Prepared
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.likelihood import batch_losses
from fpharness.translation.stored.checkpoints import Checkpoints, Tensors
from fpharness.translation.stored.opening import recipe_of, with_base
from fpharness.translation.stored.translator import build_engine
from fpharness.translation.training.feed import TrainingData

_BATCHES = 8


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
    """Store the costs for the baseline's first few ``records``. The caller must have checked for trust."""
    baseline, plans = next(iter(arms.values())), {label: arm.recipe.precision.plan for label, arm in arms.items()}
    others = {
        label: arm.recipe.in_phase(plans[label].phases.index(plans[label].lowest_phase))
        for label, arm in arms.items()
        if plans[label] != baseline.recipe.precision.plan
    }
    for record in records[:LEAST_SEEDS]:
        checkpoints, known = Checkpoints(record.run, SILENT), record.format_costs(folder).by_arm
        paths, missing = checkpoints.by_update(), {label: others[label] for label in others if label not in known}
        if not (missing and paths and min(paths) <= max(paths) / 2):
            continue
        recipe, costs = recipe_of(record.run), []
        with suppress(InputError, RunError), explaining_memory(""):  # the model may fit only when it is sharded
            for update in (min(paths), max(paths)):
                if snapshot := checkpoints.load(paths[update], "weights"):
                    weights = with_base(record.run, recipe, snapshot.tensors["weights"])
                    costs.append(_costs_at(update, weights, recipe, missing, baseline.data, device))
        if len(costs) == 2:
            (path := folder.format_costs_path(record.run)).parent.mkdir(parents=True, exist_ok=True)
            FormatCosts(by_arm=known | {label: (costs[0][label], costs[1][label]) for label in missing}).write(path)
