"""Validation and the final test. Both use a copy of the model, and divide the sentences among the processes."""

import math

import torch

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
from fpharness.translation.search.likelihood import batch_losses, in_order, label_counts
from fpharness.translation.search.scoring import score
from fpharness.translation.stored.checkpoints import Tensors, layered
from fpharness.translation.stored.translator import build_engine
from fpharness.translation.training.feed import TrainingData
from fpharness.translation.training.trainer import Trainer

ALL_FP32 = {"precision.mode": "fp32", "precision.layers": None, "precision.target": None}


def _engine(trainer: Trainer, weights: Tensors) -> Engine:
    """Build an engine for these weights. Under LoRA, it shares the trainer's frozen base."""
    return build_engine(trainer.recipe, trainer.data.tokenizer, layered(trainer.base, weights), trainer.device, True)


def translate_and_score(trainer: Trainer, engine: Engine, split: Split, observer: Observer) -> tuple[list[str], Scores]:
    sources, references = map(list, zip(*split, strict=True))
    hypotheses = trainer.strategy.world.split(lambda lines: engine.translate(lines, observer), sources)
    return hypotheses, score(hypotheses, references, trainer.recipe.score)


def final_test(trainer: Trainer, weights: Tensors, observer: Observer) -> tuple[list[str], Scores]:
    corpus = trainer.data.corpus
    return translate_and_score(trainer, _engine(trainer, weights), corpus.test or corpus.val, observer)


def sentence_losses(recipe: Recipe, data: TrainingData, weights: Tensors, world: World) -> ExampleLosses:
    """Return the loss of each validation sentence, both in the recipe's precision and with every layer in FP32."""

    def losses(recipe: Recipe) -> list[float]:
        engine = build_engine(recipe, data.tokenizer, weights, world.device, share=True)
        by_batch = world.split(lambda own: [batch_losses(engine, data.val, p) for p in own], [*range(len(data.val))])
        return in_order(data.val, by_batch).tolist()

    own = losses(recipe)
    in_fp32 = own if recipe.precision.plan.modes == [FP32] else losses(changed(recipe, ALL_FP32))
    return ExampleLosses(tokens=label_counts(data.val).tolist(), own_precision=own, in_fp32=in_fp32)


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
    """Score the present weights, and note in the trainer's progress whether they are the best so far."""
    engine, progress = _engine(trainer, trainer.weights()), trainer.progress
    loss, nll = validation_loss(trainer, engine, trainer.data.val)
    bleu, merit = None, -loss
    if trainer.recipe.validation.metric == "bleu" and math.isfinite(loss):
        bleu = merit = translate_and_score(trainer, engine, trainer.data.corpus.val, SILENT)[1].bleu

    progress.validated.append(progress.attempt)
    best = math.isfinite(loss) and (progress.best_score is None or merit > progress.best_score)
    if best:
        progress.best, progress.best_score = progress.attempt, merit
    return Validation(loss, nll, bleu, best, round(trainer.epoch, 4))
