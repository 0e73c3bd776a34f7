"""Scoring a pretrained model before its first update, to show what the training gained or lost."""

import gc
import math

from fpharness.machine.memory import trim_heap
from fpharness.observer import SILENT, Observer
from fpharness.run.files.folder import RunFolder
from fpharness.run.files.summary import BeforeTraining
from fpharness.translation.stored.checkpoints import layered
from fpharness.translation.stored.translator import build_engine
from fpharness.translation.training.evaluation import translate_and_score, validation_loss
from fpharness.translation.training.initial_weights import initial_model
from fpharness.translation.training.pretrained.initial_model import InitialModel
from fpharness.translation.training.trainer import Trainer


def score_before_training(
    run: RunFolder, trainer: Trainer, initial: InitialModel | None, trusted: bool, observer: Observer
) -> BeforeTraining:
    """Score the initial model in the same way as the final test will, and store the result in the run folder.

    A new run passes its ``initial`` model, since only the leader's machine may have the folder to read it from.
    """
    world, corpus = trainer.strategy.world, trainer.data.corpus
    if world.on_leader(run.before_training_path.exists):
        return world.on_leader(lambda: BeforeTraining.read(run.before_training_path))
    initial = initial or initial_model(run, trainer.recipe, trusted, SILENT)
    assert initial is not None
    if not (same_tokens := initial.tokenizer.identity == trainer.data.tokenizer.identity):
        observer.note(
            "The untouched model is scored without the added characters. Its BLEU can be compared with later ones, "
            "and its loss, which is over other tokens, cannot."
        )
    trim_heap(afresh=True)
    held = {name: weight for name, weight in trainer.base.items() if weight.shape == initial.weights[name].shape}
    weights = layered(held, initial.weights)
    engine = build_engine(trainer.recipe, initial.tokenizer, weights, trainer.device, share=bool(held))
    loss, _ = validation_loss(trainer, engine, trainer.data.val_for(initial.tokenizer, observer))
    scores, found = None, f"so the model overflows in {engine.precision}."  # training will diverge, and say where
    if math.isfinite(loss):
        _, scores = translate_and_score(trainer, engine, corpus.test or corpus.val, observer)
        found = f"BLEU {scores.bleu:.2f} on the {'test' if corpus.test else 'validation'} set."
    del engine, weights
    gc.collect()  # a wrapped model has reference cycles, and this one may hold its own copy of the weights
    trim_heap(afresh=True)
    observer.note(f"Before training: validation loss {loss:.4f}, {found}")
    result = BeforeTraining(validation_loss=loss, scores=scores, same_tokens=same_tokens)
    world.on_leader(lambda: result.write(run.before_training_path))
    return result
