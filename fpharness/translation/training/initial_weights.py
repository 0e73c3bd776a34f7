"""What a run starts from: a new tokenizer and random weights, another run, or a pretrained model."""

from fpharness.observer import Observer
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.checks.missing_characters import with_missing_characters
from fpharness.translation.data.corpus import Corpus
from fpharness.translation.data.tokenizers.base import BaseTokenizer
from fpharness.translation.data.tokenizers.learnt import tokenizer_for
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.checkpoints import Snapshot
from fpharness.translation.stored.opening import kept_initial_model, recipe_of, weights_of
from fpharness.translation.stored.tensor_file import staged
from fpharness.translation.stored.tokenizers import tokenizer_to_train_on
from fpharness.translation.stored.trust import kept_inside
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
