"""Building each arm's recipe and data before any training, so that a mistake is reported once and at the start."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from fpharness.compare.arms import Arm
from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.results.pairing import SWITCH_AT, changes_from
from fpharness.errors import InputError
from fpharness.keys import Keys
from fpharness.observer import SILENT, Observer
from fpharness.precision.planning import plan_for
from fpharness.run.files.folder import RunFolder
from fpharness.run.files.format_costs import EARLY
from fpharness.translation.data.checks.missing_characters import count_missing
from fpharness.translation.data.corpus import Corpus, load_corpus
from fpharness.translation.data.tokenizers.base import BaseTokenizer
from fpharness.translation.experiments.records import setup_of
from fpharness.translation.recipe.files import changed
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.opening import corpus_of, recipe_of
from fpharness.translation.stored.tokenizers import open_tokenizer, tokenizer_to_train_on
from fpharness.translation.training.feed import TrainingData, check_tags, describe_corpus
from fpharness.translation.training.initial_weights import starting_tokenizer
from fpharness.translation.training.pretrained.loading import model_for

_STARTING_POINT_KEYS = ("train.init_from", "model.pretrained", "model.revision")
_ADDED_CHARACTERS_REMEDY = (
    ". If the arms only add different characters to a pretrained tokenizer, train one update on all of their text, "
    "and start every arm from that run with --init-from"
)
_SPLIT_NAMES = {"val": "validation", "test": "test"}


@dataclass(frozen=True)
class Prepared:
    recipe: Recipe  # as the arm's jobs get it
    data: TrainingData
    trunk: str | None = None


def keys_for_length(recipe: Recipe, updates: int) -> Keys:
    """Return the keys that make the recipe train for this many updates, with a schedule that ends there."""
    keys: Keys = {"train.max_updates": updates, "schedule.updates": None}
    return keys | ({"schedule.warmup": updates // 4} if (recipe.schedule.warmup or 0) > updates // 4 else {})


def apply_arm(arm: Arm, shared: Recipe) -> Recipe:
    with arm.named_in_errors():
        recipe = changed(shared, arm.keys)
        recipe = changed(recipe, keys_for_length(recipe, arm.updates)) if arm.updates else recipe
        if recipe.seed != shared.seed:
            raise InputError("An arm cannot set seed, because all arms share their seeds. Use --seed.")
        if not recipe.train.evaluate:
            raise InputError("compare needs each run's score, so train.evaluate cannot be false.")
    return recipe


def recipe_for_arm(arm: Arm, shared: Recipe) -> Recipe:
    """Return the arm's recipe. If the arm starts from another run, it gets that run's model and tokenizer."""
    recipe = apply_arm(arm, shared)
    if not recipe.train.init_from or not any(key.startswith(("model.", "train.init_from")) for key in arm.keys):
        return recipe
    with arm.named_in_errors():
        origin = recipe_of(RunFolder.open(recipe.train.init_from))
        if fixed := [key for key in arm.keys if key.startswith("model.") and key != "model.dropout"]:
            raise InputError(f"train.init_from keeps that run's model, so the arm cannot set {fixed[0]}.")
    model = origin.model.model_copy(update={"dropout": recipe.model.dropout})
    return recipe.model_copy(update={"model": model, "tokenizer": origin.tokenizer})


def _data_for_arm(recipe: Recipe, baseline: Prepared) -> TrainingData:
    """Return the arm's data, reusing the baseline's where possible.

    Raise an error if the arm's losses could not be compared with the baseline's.
    """
    changes, base = changes_from(setup_of(baseline.recipe), setup_of(recipe)).keys() - {"train.nudge"}, baseline.data

    def changed_under(*prefixes: str) -> str:
        return ", ".join(sorted(key for key in changes if key.startswith(prefixes)))

    def mismatch(what: str, keys: str, remedy: str = "") -> InputError:
        return InputError(
            f"It has another {what} than the baseline (it changes {keys}), so their losses cannot be compared. "
            f"Give all arms the same one, with --set{remedy}."
        )

    if not changed_under("data.", "tokenizer.", "train.", *_STARTING_POINT_KEYS):
        return base
    if keys := changed_under("tokenizer."):  # refuse this before spending time on training a tokenizer
        raise mismatch("tokenizer", keys)
    corpus = base.corpus if recipe.data == baseline.recipe.data else load_corpus(recipe.data, SILENT)
    for split, name in _SPLIT_NAMES.items():
        if corpus.hashes().get(split) != base.corpus.hashes().get(split):
            raise mismatch(f"held-out {name} set", changed_under("data."))
    same_start = corpus is base.corpus and changes.isdisjoint(_STARTING_POINT_KEYS)
    tokenizer = base.tokenizer if same_start else starting_tokenizer(corpus, recipe, SILENT)
    if tokenizer.identity != base.tokenizer.identity:
        remedy = _ADDED_CHARACTERS_REMEDY if baseline.recipe.model.pretrained else " tokenizer.model=FILE"
        raise mismatch("tokenizer", changed_under("data.", *_STARTING_POINT_KEYS), remedy)
    return TrainingData(corpus, tokenizer.with_prefix(recipe.data.source_prefix), recipe, SILENT)


def _with_shared_update(recipe: Recipe, data: TrainingData, update: int) -> Recipe:
    """Return the recipe with keys that make its run reach ``update``, and keep its per-sentence losses there."""
    keys: Keys = {"validation.sentence_losses_every": update}
    precision = recipe.precision
    may_lose_batches = precision.plan.scaled and (precision.policy == "static" or precision.on_overflow == "skip")
    if may_lose_batches and recipe.train.epochs:  # its epochs could end at other updates than the baseline's
        keys["train.max_updates"] = data.planned_updates
        keys["validation.every"] = recipe.validation.every or len(data.train)
    return changed(recipe, keys)


def _all_runs_begun(recipe: Recipe, plan: ComparisonPlan, folder: ComparisonFolder) -> bool:
    seeds = range(recipe.seed, recipe.seed + plan.seeds)
    return all(folder.run(label, seed).info_path.exists() for label in plan.modes for seed in seeds)


def _check_for_missing_characters(
    tokenizer: BaseTokenizer, corpus: Corpus, folder: ComparisonFolder, observer: Observer
) -> None:
    """Raise if new runs would extend the stored runs' tokenizer, because they would be scored on different tokens."""
    if (missing := count_missing(tokenizer, corpus.train, observer)).counts:
        raise InputError(
            f"{folder.path} began under an earlier release, which trained these characters as unknown: "
            f"{missing.describe()}. New runs learn them, and cannot be compared with those. Choose another --out."
        )


def _check_for_frozen_characters(run: RunFolder, recipe: Recipe, folder: ComparisonFolder) -> None:
    if len({getattr(read(run, recipe), "added", 0) for read in (open_tokenizer, tokenizer_to_train_on)}) > 1:
        raise InputError(
            f"{folder.path} began under an earlier release, whose LoRA did not train the embeddings of added "
            "characters. New runs do, and cannot be compared with those. Choose another --out."
        )


def _load_corpus(recipe: Recipe, plan: ComparisonPlan, folder: ComparisonFolder, observer: Observer) -> Corpus:
    """Load the corpus, and raise if it has changed. If every run has begun, return the stored runs' own pairs."""
    if _all_runs_begun(recipe, plan, folder):
        with suppress(InputError):
            return corpus_of(folder.run(next(iter(plan.modes)), recipe.seed), recipe.data, observer)
    corpus = load_corpus(recipe.data, observer)
    if plan.corpus not in (None, corpus.hashes()):
        raise InputError(f"The data has changed since {folder.path} began. Choose another --out.")
    return corpus


def prepare_arms(
    arms: Sequence[Arm],
    recipes: Mapping[str, Recipe],
    plan: ComparisonPlan,
    folder: ComparisonFolder,
    observer: Observer,
) -> dict[str, Prepared]:
    baseline, data = recipes[arms[0].label], {}
    corpus = _load_corpus(baseline, plan, folder, observer)
    describe_corpus(corpus, observer)
    if begun := folder.runs_of(arms[0].label):  # stored weights need the tokenizer that they were trained with
        tokenizer = open_tokenizer(begun[0], baseline)
        if baseline.model.pretrained and not _all_runs_begun(baseline, plan, folder):
            _check_for_missing_characters(tokenizer, corpus, folder, observer)
            if any(recipe.train.lora for recipe in recipes.values()):
                _check_for_frozen_characters(begun[0], baseline, folder)
    else:  # this also puts the tokenizer and the tokenized corpus into the cache, where the jobs find them
        check_tags(corpus, baseline, observer)
        tokenizer = starting_tokenizer(corpus, baseline, observer)
    first = Prepared(baseline, TrainingData(corpus, tokenizer, baseline, observer))
    for arm in arms:
        with arm.named_in_errors():
            recipe = recipes[arm.label]
            data[arm.label] = _data_for_arm(recipe, first)
            plan_for(model_for(recipe, data[arm.label].tokenizer), recipe.precision.plan)  # checks the layer patterns
    shortest = min(data[arm.label].planned_updates for arm in arms if not arm.updates)
    prepared, trunks = {}, {arm.trunk for arm in arms}
    for arm in arms:
        recipe = _with_shared_update(recipes[arm.label], data[arm.label], arm.updates or shortest)
        # The baseline keeps one checkpoint for measuring the trend, and one from which branches can start.
        fractions = (EARLY, SWITCH_AT) if arm is arms[0] else (SWITCH_AT,) if arm.label in trunks else ()
        if kept := sorted({round(fraction * data[arm.label].planned_updates) for fraction in fractions} - {0}):
            recipe = changed(recipe, {"train.keep_updates": [*recipe.train.keep_updates, *kept]})
        prepared[arm.label] = Prepared(recipe, data[arm.label], arm.trunk)
    return prepared
