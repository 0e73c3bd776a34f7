"""Sets up the model that a run starts from (random weights, another run or a pretrained model), and scores it."""

import gc
import math

from fpharness.machine.memory import trim_heap
from fpharness.observer import SILENT, Observer
from fpharness.run.files.folder import RunFolder
from fpharness.run.files.summary import BeforeTraining
from fpharness.translation.data.checks.missing_characters import with_missing_characters
from fpharness.translation.data.corpus import Corpus
from fpharness.translation.data.tokenizers.base import BaseTokenizer
from fpharness.translation.data.tokenizers.learnt import tokenizer_for
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.checkpoints import Snapshot, layered
from fpharness.translation.stored.opening import kept_initial_model, recipe_of, weights_of
from fpharness.translation.stored.tensor_file import staged
from fpharness.translation.stored.tokenizers import tokenizer_to_train_on
from fpharness.translation.stored.translator import build_engine
from fpharness.translation.stored.trust import kept_inside
from fpharness.translation.training.evaluation import translate_and_score, validation_loss
from fpharness.translation.training.pretrained.initial_model import InitialModel
from fpharness.translation.training.pretrained.loading import fetch
from fpharness.translation.training.pretrained.lora import merged
from fpharness.translation.training.trainer import Trainer


def starting_tokenizer(corpus: Corpus, recipe: Recipe, observer: Observer) -> BaseTokenizer:
    if recipe.train.init_from:
        tokenizer = tokenizer_to_train_on(RunFolder.open(recipe.train.init_from), recipe)
        return _with_added_characters(tokenizer, corpus, observer)
    if recipe.model.pretrained:
        return _with_added_characters(fetch(recipe, observer).tokenizer, corpus, observer)
    return tokenizer_for(corpus, recipe.tokenizer, observer).with_prefix(recipe.data.source_prefix)


def starting_point(corpus: Corpus, recipe: Recipe, observer: Observer) -> tuple[BaseTokenizer, InitialModel | None]:
    """Return the run's tokenizer and its initial model. The model is None if the weights are to be random."""
    if recipe.train.init_from:
        initial = _model_of_init_from(recipe, observer)
    elif recipe.model.pretrained:
        revision = f", revision {recipe.model.revision[:12]}" if recipe.model.revision else ""
        observer.note(f"Starting from {recipe.model.pretrained}{revision}.")
        initial = fetch(recipe, observer)
        initial = initial._replace(weights=staged(initial.weights))
    else:
        return starting_tokenizer(corpus, recipe, observer), None
    return _with_added_characters(initial.tokenizer, corpus, observer), initial


def initial_model(run: RunFolder, recipe: Recipe, trusted: bool, observer: Observer) -> InitialModel | None:
    """Return the model that ``run`` started from, or None if it started from random weights."""
    if recipe.train.init_from and not recipe.train.lora:
        return _model_of_init_from(kept_inside(recipe, run, "train.init_from", trusted), observer)
    return kept_initial_model(run, recipe) if recipe.model.pretrained else None


def restore_or_begin(
    trainer: Trainer, run: RunFolder, snapshot: Snapshot | None, trusted: bool, observer: Observer
) -> None:
    """Put a new trainer into the state of a checkpoint of ``run`` or, without one, into the run's initial state."""
    if (snapshot is None or trainer.base) and (initial := initial_model(run, trainer.recipe, trusted, observer)):
        trainer.start_from(initial.weights_for(trainer.data.tokenizer))
    if snapshot is not None:
        trainer.restore(snapshot)


def _model_of_init_from(recipe: Recipe, observer: Observer) -> InitialModel:
    origin = RunFolder.open(str(recipe.train.init_from))
    tokenizer = tokenizer_to_train_on(origin, recipe)
    weights, which = weights_of(origin, None, recipe_of(origin), observer)
    observer.note(f"Starting from {which} of {origin.path}.")
    return InitialModel(tokenizer, merged(weights))


def _with_added_characters(tokenizer: BaseTokenizer, corpus: Corpus, observer: Observer) -> BaseTokenizer:
    if isinstance(tokenizer, PretrainedTokenizer):
        return with_missing_characters(tokenizer, corpus.train, observer)
    return tokenizer


def score_before_training(
    run: RunFolder, trainer: Trainer, initial: InitialModel | None, trusted: bool, observer: Observer
) -> BeforeTraining:
    """Score the initial model in the same way as the final test will, and store the result in the run folder.

    A new run passes in its ``initial`` model, because ranks other than 0 may be unable to read it from the run folder.
    """
    world, corpus = trainer.strategy.world, trainer.data.corpus
    if world.on_leader(run.before_training_path.exists):
        return world.on_leader(lambda: BeforeTraining.read(run.before_training_path))
    initial = initial or initial_model(run, trainer.recipe, trusted, SILENT)
    assert initial is not None
    if not (same_tokens := initial.tokenizer.identity == trainer.data.tokenizer.identity):
        observer.note(
            "The untouched model is scored without the added characters. Its BLEU can be compared with later scores. "
            "Its loss cannot, because it is over different tokens."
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
