"""Scoring a pretrained model before its first update, to show what the training gained or lost."""

import math

from fpharness.observer import Observer
from fpharness.run.folder import RunFolder
from fpharness.run.summary import Untouched
from fpharness.run.translator import build_engine
from fpharness.training.beginning import initial_weights
from fpharness.training.evaluation import translate_and_score, validation_loss
from fpharness.training.trainer import Trainer


def score_untouched(run: RunFolder, trainer: Trainer, trusted: bool, observer: Observer) -> Untouched:
    """In the run's precision and with its search, as the final test will be. The folder keeps the result."""
    world, corpus = trainer.strategy.world, trainer.data.corpus
    if world.on_leader(run.untouched_path.exists):
        return world.on_leader(lambda: Untouched.read(run.untouched_path))
    weights = (
        trainer.weights() if not trainer.progress.attempt else initial_weights(run, trainer.recipe, trusted, observer)
    )
    assert weights is not None
    engine = build_engine(trainer.recipe, trainer.data.tokenizer, weights, trainer.device)
    loss, _ = validation_loss(trainer, engine)
    scores, found = None, f"so the model overflows in {engine.precision}."  # training will diverge, and say where
    if math.isfinite(loss):
        _, scores = translate_and_score(trainer, engine, corpus.test or corpus.val, observer)
        found = f"BLEU {scores.bleu:.2f} on the {'test' if corpus.test else 'validation'} set."
    observer.note(f"Before training: validation loss {loss:.4f}, {found}")
    untouched = Untouched(validation_loss=loss, scores=scores)
    world.on_leader(lambda: untouched.write(run.untouched_path))
    return untouched
