"""What a run begins with: a new tokenizer and random weights, or those of another run or of a pretrained model."""

from fpharness.data.base_tokenizer import BaseTokenizer
from fpharness.data.corpus import Corpus
from fpharness.data.tokenizer import tokenizer_for
from fpharness.errors import InputError
from fpharness.observer import SILENT, Observer
from fpharness.recipe.schema import Recipe
from fpharness.run.checkpoints import Checkpoints, Tensors
from fpharness.run.folder import RunFolder
from fpharness.run.pretrained import fetch
from fpharness.run.tokenizers import open_tokenizer
from fpharness.run.trust import kept_inside


def starting_tokenizer(corpus: Corpus, recipe: Recipe, observer: Observer) -> BaseTokenizer:
    if recipe.train.init_from:
        return open_tokenizer(RunFolder.open(recipe.train.init_from), recipe)
    if recipe.model.pretrained:
        return fetch(recipe, observer)[0]
    return tokenizer_for(corpus, recipe.tokenizer, observer).with_prefix(recipe.data.source_prefix)


def starting_point(corpus: Corpus, recipe: Recipe, observer: Observer) -> tuple[BaseTokenizer, Tensors | None]:
    """The tokenizer, and the weights unless they are to be drawn."""
    if recipe.model.pretrained and not recipe.train.init_from:
        revision = f", revision {recipe.model.revision[:12]}" if recipe.model.revision else ""
        observer.note(f"Starting from {recipe.model.pretrained}{revision}.")
        return fetch(recipe, observer)
    tokenizer = starting_tokenizer(corpus, recipe, observer)
    return tokenizer, _origin_weights(recipe, observer) if recipe.train.init_from else None


def initial_weights(run: RunFolder, recipe: Recipe, trusted: bool, observer: Observer) -> Tensors | None:
    """Those that ``run`` began with, unless they were drawn."""
    if recipe.train.init_from:
        return _origin_weights(kept_inside(recipe, run, "train.init_from", trusted), observer)
    if not recipe.model.pretrained:
        return None
    if not run.initial_path.exists():
        raise InputError(f"{run.initial_path} is missing. Copy the run folder again, or start a new run.")
    return Checkpoints(RunFolder.open(run.initial_path), SILENT).weights("last", recipe)[0]


def _origin_weights(recipe: Recipe, observer: Observer) -> Tensors:
    origin = RunFolder.open(str(recipe.train.init_from))
    weights, which = Checkpoints(origin, observer).weights(None, origin.recipe())
    observer.note(f"Starting from {which} of {origin.path}.")
    return weights
