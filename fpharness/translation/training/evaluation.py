"""Validation and test scores during training. A copy of the model is scored, and each rank takes some sentences."""

import math

import numpy as np
import torch

from fpharness.keys import BACKWARD, LAYERS, NO_SWITCH
from fpharness.machine.world import World
from fpharness.numerics.modes import FP32
from fpharness.observer import SILENT, Observer
from fpharness.run.files.events import Validation
from fpharness.run.files.example_losses import ExampleLosses
from fpharness.run.files.summary import Scores
from fpharness.translation.data.batches import Batch, BatchPlan
from fpharness.translation.data.split import Split
from fpharness.translation.recipe.files import changed
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.engine import Engine
from fpharness.translation.search.likelihood import batch_losses
from fpharness.translation.search.scoring import score
from fpharness.translation.stored.checkpoints import Tensors
from fpharness.translation.stored.translator import build_engine
from fpharness.translation.training.feed import TrainingData
from fpharness.translation.training.trainer import Trainer

ALL_FP32 = {"precision.mode": "fp32"} | dict.fromkeys((BACKWARD, LAYERS, "precision.target")) | NO_SWITCH


def translate_and_score(trainer: Trainer, engine: Engine, split: Split, observer: Observer) -> tuple[list[str], Scores]:
    sources, references = map(list, zip(*split, strict=True))
    hypotheses = trainer.strategy.world.split(lambda lines: engine.translate(lines, observer), sources)
    settings = trainer.recipe.score
    if trainer.recipe.validation.metric == "chrf++":
        settings = settings.model_copy(update={"metrics": (*settings.metrics, "chrf++")})
    return hypotheses, score(hypotheses, references, settings, engine.tags.of_lines(sources))


def sentence_losses(recipe: Recipe, data: TrainingData, weights: Tensors, world: World) -> ExampleLosses:
    """Return the loss of each validation sentence, both in the recipe's precision and with every layer in FP32."""
    plan = data.val

    def losses(recipe: Recipe) -> list[float]:
        engine = build_engine(recipe, data.tokenizer, weights, world.device, share=True)
        by_batch = world.split(lambda own: [batch_losses(engine, plan, p) for p in own], [*range(len(plan))])
        pairs = np.concatenate([plan.at(position) for position in range(len(plan))])
        return np.concatenate(by_batch)[np.argsort(pairs)].tolist()

    own = losses(recipe)
    in_fp32 = own if recipe.precision.plan.modes == [FP32] else losses(changed(recipe, ALL_FP32))
    return ExampleLosses(tokens=(plan.store.lengths[:, 1] - 1).tolist(), own_precision=own, in_fp32=in_fp32)


@torch.no_grad()
def validation_loss(trainer: Trainer, engine: Engine, plan: BatchPlan) -> tuple[float, float]:
    """Return the label-smoothed loss and the negative log-likelihood, each per target token."""

    def sums(positions: list[int]) -> list[list[float]]:
        batches = (Batch.of(plan.store, plan.at(position)) for position in positions)
        return [torch.stack(engine.model(*batch.on(trainer.device))).tolist() for batch in batches]

    labels = int(plan.store.lengths[:, 1].sum()) - len(plan.pairs)
    terms = trainer.strategy.world.split(sums, list(range(len(plan))))
    nll, smoothing = (sum(column) / labels for column in zip(*terms, strict=True))
    return nll + trainer.recipe.train.label_smoothing * (smoothing - nll), nll


def validate(trainer: Trainer) -> Validation:
    """Score the current weights, and record in the trainer's progress whether they are the best so far."""
    engine, progress = trainer.engine_for(trainer.weights()), trainer.progress
    loss, nll = validation_loss(trainer, engine, trainer.data.val)
    metric, scores = trainer.recipe.validation.metric, dict[str, float]()
    if metric != "loss" and math.isfinite(loss):
        found = translate_and_score(trainer, engine, trainer.data.corpus.val, SILENT)[1]
        scores = {name: found.of(name) for name in ("bleu", metric)}
    merit = scores.get(metric, -loss)

    progress.validated.append(progress.attempt)
    best = math.isfinite(loss) and (progress.best_score is None or merit > progress.best_score)
    if best:
        progress.best, progress.best_score = progress.attempt, merit
    return Validation(loss, nll, scores.get("bleu"), best, round(trainer.epoch, 4), scores)
