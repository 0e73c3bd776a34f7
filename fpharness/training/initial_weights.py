"""What a run begins with: a new tokenizer and random weights, or those of another run or of a pretrained model."""

from fpharness.data.checks.missing_characters import with_missing_characters
from fpharness.data.corpus import Corpus
from fpharness.data.tokenizers.base import BaseTokenizer
from fpharness.data.tokenizers.learnt import tokenizer_for
from fpharness.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.errors import InputError
from fpharness.observer import SILENT, Observer
from fpharness.recipe.schema import Recipe
from fpharness.run.folder import RunFolder
from fpharness.training.pretrained.initial_model import InitialModel
from fpharness.training.pretrained.loading import fetch
from fpharness.training.stored.opening import recipe_of, weights_of
from fpharness.training.stored.tokenizers import open_tokenizer
from fpharness.training.stored.trust import kept_inside


def starting_tokenizer(corpus: Corpus, recipe: Recipe, observer: Observer) -> BaseTokenizer:
    if recipe.train.init_from:
        return _fitted(open_tokenizer(RunFolder.open(recipe.train.init_from), recipe), corpus, observer)
    if recipe.model.pretrained:
        return _fitted(fetch(recipe, observer).tokenizer, corpus, observer)
    return tokenizer_for(corpus, recipe.tokenizer, observer).with_prefix(recipe.data.source_prefix)


def starting_point(corpus: Corpus, recipe: Recipe, observer: Observer) -> tuple[BaseTokenizer, InitialModel | None]:
    """The run's tokenizer, and the model that it begins with unless its weights are to be drawn."""
    if recipe.train.init_from:
        initial = _origin(recipe, observer)
    elif recipe.model.pretrained:
        revision = f", revision {recipe.model.revision[:12]}" if recipe.model.revision else ""
        observer.note(f"Starting from {recipe.model.pretrained}{revision}.")
        initial = fetch(recipe, observer)
    else:
        return starting_tokenizer(corpus, recipe, observer), None
    return _fitted(initial.tokenizer, corpus, observer), initial


def initial_model(run: RunFolder, recipe: Recipe, trusted: bool, observer: Observer) -> InitialModel | None:
    """The one that ``run`` began with, unless its weights were drawn."""
    if recipe.train.init_from:
        return _origin(kept_inside(recipe, run, "train.init_from", trusted), observer)
    if not recipe.model.pretrained:
        return None
    if not run.initial_path.exists():
        raise InputError(f"{run.initial_path} is missing. Copy the run folder again, or start a new run.")
    copy = RunFolder.open(run.initial_path)
    return InitialModel(open_tokenizer(copy, recipe), weights_of(copy, "last", recipe, SILENT)[0])


def _origin(recipe: Recipe, observer: Observer) -> InitialModel:
    origin = RunFolder.open(str(recipe.train.init_from))
    tokenizer = open_tokenizer(origin, recipe)
    weights, which = weights_of(origin, None, recipe_of(origin), observer)
    observer.note(f"Starting from {which} of {origin.path}.")
    return InitialModel(tokenizer, weights)


def _fitted(tokenizer: BaseTokenizer, corpus: Corpus, observer: Observer) -> BaseTokenizer:
    if isinstance(tokenizer, PretrainedTokenizer):
        return with_missing_characters(tokenizer, corpus.train, observer)
    return tokenizer
