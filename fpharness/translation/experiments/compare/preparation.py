"""Getting the arms ready: every mistake shows here, before any training, and not in each run's log."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from fpharness.compare.arms import Arm
from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.results.pairing import changes_from
from fpharness.errors import InputError
from fpharness.observer import SILENT, Observer
from fpharness.precision.planning import plan_for
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.checks.missing_characters import count_missing
from fpharness.translation.data.corpus import Corpus, load_corpus
from fpharness.translation.data.tokenizers.base import BaseTokenizer
from fpharness.translation.experiments.records import setup_of
from fpharness.translation.recipe.files import Keys, changed
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.opening import corpus_of, recipe_of
from fpharness.translation.stored.tokenizers import open_tokenizer
from fpharness.translation.training.feed import TrainingData, describe_corpus
from fpharness.translation.training.initial_weights import starting_tokenizer
from fpharness.translation.training.pretrained.loading import model_for

_ORIGIN = ("train.init_from", "model.pretrained", "model.revision")
_SAME_CHARACTERS = (
    ". If only the characters that are added to it differ, start all arms with --init-from, "
    "from a run of one update on all of their text"
)
_SPLIT_NAMES = {"val": "validation", "test": "test"}


@dataclass(frozen=True)
class Prepared:
    recipe: Recipe  # as the arm's runs get it
    data: TrainingData


def as_it_will_run(arm: Arm, base: Recipe) -> Recipe:
    """An arm that starts from a run has that run's model and tokenizer."""
    recipe = arm.applied_to(base)
    if not recipe.train.init_from or not any(key.startswith(("model.", "train.init_from")) for key in arm.keys):
        return recipe
    with arm.blamed():
        theirs = recipe_of(RunFolder.open(recipe.train.init_from))
        if fixed := [key for key in arm.keys if key.startswith("model.") and key != "model.dropout"]:
            raise InputError(f"train.init_from keeps that run's model, so the arm cannot set {fixed[0]}.")
    model = theirs.model.model_copy(update={"dropout": recipe.model.dropout})
    return recipe.model_copy(update={"model": model, "tokenizer": theirs.tokenizer})


def _refuse(what: str, baseline: Recipe, recipe: Recipe, prefixes: tuple[str, ...], remedy: str = "") -> InputError:
    keys = ", ".join(key for key in changes_from(setup_of(baseline), setup_of(recipe)) if key.startswith(prefixes))
    return InputError(
        f"It has another {what} than the baseline (it changes {keys}), so their losses cannot be compared. "
        f"Give all arms the same one, with --set{remedy}."
    )


def _data_beside(baseline: Recipe, theirs: TrainingData, recipe: Recipe) -> TrainingData:
    changes = changes_from(setup_of(baseline), setup_of(recipe))
    if not any(key.startswith(("data.", "tokenizer.", "train.", *_ORIGIN)) and key != "train.nudge" for key in changes):
        return theirs
    if any(key.startswith("tokenizer.") for key in changes):  # refused before one is learnt
        raise _refuse("tokenizer", baseline, recipe, ("tokenizer.",))
    corpus = theirs.corpus if recipe.data == baseline.data else load_corpus(recipe.data, SILENT)
    for split, name in _SPLIT_NAMES.items():
        if corpus.hashes().get(split) != theirs.corpus.hashes().get(split):
            raise _refuse(f"held-out {name} set", baseline, recipe, ("data.",))
    same_origin = corpus is theirs.corpus and not any(key in changes for key in _ORIGIN)
    tokenizer = theirs.tokenizer if same_origin else starting_tokenizer(corpus, recipe, SILENT)
    if tokenizer.identity != theirs.tokenizer.identity:
        remedy = _SAME_CHARACTERS if baseline.model.pretrained else " tokenizer.model=FILE"
        raise _refuse("tokenizer", baseline, recipe, ("data.", *_ORIGIN), remedy)
    return TrainingData(corpus, tokenizer.with_prefix(recipe.data.source_prefix), recipe, SILENT)


def _in_step(recipe: Recipe, data: TrainingData, shortest: int) -> Recipe:
    """Make sure that all arms have an update in common, and keep its losses."""
    keys: Keys = {"validation.sentence_losses_every": shortest}
    precision = recipe.precision
    if (
        recipe.train.epochs
        and precision.plan.scaled
        and (precision.policy == "static" or precision.on_overflow == "skip")
    ):
        # It may lose batches, and its epochs would then end at other updates.
        keys["train.max_updates"] = data.planned_updates
        keys["validation.every"] = recipe.validation.every or len(data.train)
    return changed(recipe, keys)


def _all_begun(recipe: Recipe, plan: ComparisonPlan, folder: ComparisonFolder) -> bool:
    seeds = range(recipe.seed, recipe.seed + plan.seeds)
    return all(folder.run(label, seed).info_path.exists() for label in plan.modes for seed in seeds)


def _refuse_if_incomplete(
    tokenizer: BaseTokenizer, corpus: Corpus, folder: ComparisonFolder, observer: Observer
) -> None:
    """A new run would add the missing characters, and its losses would be over other tokens than the stored runs'."""
    if (missing := count_missing(tokenizer, corpus.train, observer)).counts:
        raise InputError(
            f"{folder.path} began under an earlier release, which trained these characters as unknown: "
            f"{missing.describe()}. New runs learn them, and cannot be compared with those. Choose another --out."
        )


def _corpus(recipe: Recipe, plan: ComparisonPlan, folder: ComparisonFolder, observer: Observer) -> Corpus:
    """If no run is left to begin, it can also be as an earlier release read it."""
    if _all_begun(recipe, plan, folder):
        with suppress(InputError):
            return corpus_of(folder.run(next(iter(plan.modes)), recipe.seed), recipe.data, observer)
    corpus = load_corpus(recipe.data, observer)
    if plan.corpus not in (None, corpus.hashes()):
        raise InputError(f"The data has changed since {folder.path} began. Choose another --out.")
    return corpus


def prepare(
    arms: Sequence[Arm],
    recipes: Mapping[str, Recipe],
    plan: ComparisonPlan,
    folder: ComparisonFolder,
    observer: Observer,
) -> dict[str, Prepared]:
    baseline, data = recipes[arms[0].label], {}
    corpus = _corpus(baseline, plan, folder, observer)
    describe_corpus(corpus, observer)
    if begun := folder.runs_of(arms[0].label):  # stored weights need the tokenizer that they were trained with
        tokenizer = open_tokenizer(begun[0], baseline)
        if baseline.model.pretrained and not _all_begun(baseline, plan, folder):
            _refuse_if_incomplete(tokenizer, corpus, folder, observer)
    else:  # this puts it into the cache, with the token store, where every run finds them
        tokenizer = starting_tokenizer(corpus, baseline, observer)
    first = TrainingData(corpus, tokenizer, baseline, observer)
    for arm in arms:
        with arm.blamed():
            recipe = recipes[arm.label]
            data[arm.label] = _data_beside(baseline, first, recipe)
            plan_for(model_for(recipe, data[arm.label].tokenizer), recipe.precision.plan)
    shortest = min(own.planned_updates for own in data.values())
    return {label: Prepared(_in_step(recipes[label], own, shortest), own) for label, own in data.items()}
