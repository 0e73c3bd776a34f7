"""Telling the analysis what it needs of a run. It cannot read a recipe itself."""

from functools import partial
from pathlib import Path

from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.results.pairing import Setup, script_setup
from fpharness.compare.results.records import RunRecord, Scoring
from fpharness.run.files.folder import RunFolder
from fpharness.settings import Effect
from fpharness.translation.recipe.files import as_stored, effects_of, keys_of, read_keys, validate
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.opening import doubts_about_score, recipe_of
from fpharness.translation.stored.tokenizers import tokenizer_hashes


def setup_of(recipe: Recipe) -> Setup:
    settings = {key: value for key, value in keys_of(recipe).items() if Effect.NONE not in effects_of(key)}
    if "model_class.py:" in recipe.model.arch:  # each run has its own copy
        settings["model.arch"] = Path(recipe.model.arch).name
    return Setup(
        seed=recipe.seed,
        plan=recipe.precision.plan,
        settings=settings,
        unpairing={key for key in settings if Effect.PAIRING in effects_of(key)},
        static_scale=recipe.precision.policy == "static",
        is_control=bool(recipe.train.nudge),
        synthetic=recipe.data.synthetic,
    )


def record_of(run: RunFolder) -> RunRecord:
    if script := (info := run.info()).script:
        return RunRecord(run, script_setup(script, info.name))
    recipe = recipe_of(run)

    def tokenization() -> object:
        return tokenizer_hashes(run), recipe.tokenizer.lowercase, recipe.tokenizer.target_language

    scoring = Scoring(recipe.score.tokenize, tokenization, partial(doubts_about_score, run))
    return RunRecord(run, setup_of(recipe), scoring)


def comparison_recipe(folder: ComparisonFolder, plan: ComparisonPlan) -> Recipe:
    return validate(as_stored(read_keys(folder.recipe_path(plan.name))))
