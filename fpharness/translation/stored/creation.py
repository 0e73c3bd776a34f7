"""Create a run folder, with everything that later commands need except the training pairs."""

from pathlib import Path

from fpharness.observer import SILENT
from fpharness.run.files.folder import RunFolder
from fpharness.run.files.info import RunOrigin
from fpharness.storage import write_file
from fpharness.translation.data.checks.fingerprints import write_fingerprints
from fpharness.translation.data.corpus import Corpus
from fpharness.translation.data.kept_pairs import hash_inputs, keep_pairs
from fpharness.translation.data.tokenizers.base import BaseTokenizer
from fpharness.translation.recipe.files import changed, keys_of, to_toml
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.checkpoints import Checkpoints, Progress, Snapshot
from fpharness.translation.stored.tokenizers import keep_tokenizer
from fpharness.translation.training.pretrained.initial_model import InitialModel


def keep_fingerprints(run: RunFolder, corpus: Corpus) -> None:
    """Write the hashes of the training sources, unless the run already has them."""
    if not run.fingerprints_path.exists():
        write_fingerprints(run.fingerprints_path, (source for source, _ in corpus.training_pairs()))


def write_recipe(run: RunFolder, recipe: Recipe, origin: RunOrigin) -> None:
    keys = keys_of(recipe)
    file, _, name = recipe.model.arch.rpartition(":")
    if file.endswith(".py"):  # copy the model's code, so that the folder can be moved
        write_file(run.model_path, Path(file).read_bytes())
        keys["model.arch"] = f"{run.model_path.name}:{name}"
    write_file(run.recipe_path, to_toml(keys))
    run.write_info(origin, to_toml(keys))


def create_run(
    run: RunFolder,
    recipe: Recipe,
    origin: RunOrigin,
    corpus: Corpus,
    tokenizer: BaseTokenizer,
    initial: InitialModel | None,
) -> None:
    """Write a new run's files. ``initial`` is None for random weights. It is safe to call again after a crash."""
    inputs = hash_inputs(recipe.data, corpus.locator)
    keep_pairs(corpus, inputs)
    origin = origin.model_copy(update={"corpus_inputs": inputs})
    with run.being_made():
        keep_tokenizer(run, tokenizer, recipe)
        keep_fingerprints(run, corpus)
        sources, references = map(list, zip(*(corpus.test or corpus.val), strict=True))
        for kind, lines in (("src", sources), ("ref", references)):
            run.write_text("test" if corpus.test else "val", kind, lines)
        if initial is not None:  # a replay, or a resume without a checkpoint, needs the initial weights
            copy = RunFolder(run.initial_path)
            copy.path.mkdir()
            keep_tokenizer(copy, initial.tokenizer, recipe)
            write_recipe(copy, changed(recipe, {"train.init_from": None}), origin)
            Checkpoints(copy, SILENT).save(Snapshot(Progress(), {}, {"weights": initial.weights}))
        write_recipe(run, recipe, origin)
