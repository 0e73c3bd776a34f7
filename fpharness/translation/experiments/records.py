"""Reading the runs of ``fpharness train`` for a verdict or a report. ``compare`` itself cannot read a recipe."""

import shlex
from contextlib import suppress
from functools import partial
from pathlib import Path

from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.plan import ComparisonPlan
from fpharness.compare.report.provenance import Provenance, build_provenance, compare_command
from fpharness.compare.results.metrics import ComparedRuns
from fpharness.compare.results.pairing import Setup
from fpharness.compare.results.records import RunRecord, Scoring
from fpharness.compare.source import RunReader
from fpharness.errors import InputError
from fpharness.keys import set_options, to_toml
from fpharness.run.files.folder import RunFolder
from fpharness.settings import Effect
from fpharness.translation.recipe.files import (
    as_stored,
    differences,
    effects_of,
    keys_of,
    load_recipe,
    read_keys,
    shipped_names,
    validate,
)
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.opening import doubts_about_score, recipe_of
from fpharness.translation.stored.tokenizers import tokenizer_hashes

COMPARE_DEFAULTS = {"precision.on_overflow": "retry"}  # retrying an overflowed batch keeps all arms on the same data


def setup_of(recipe: Recipe) -> Setup:
    settings = {key: value for key, value in keys_of(recipe).items() if Effect.NONE not in effects_of(key)}
    if "model_class.py:" in recipe.model.arch:  # each run has its own copy of that file, so ignore the folder
        settings["model.arch"] = Path(recipe.model.arch).name
    return Setup(
        seed=recipe.seed,
        plan=recipe.precision.plan,
        settings=settings,
        unpairing={key for key in settings if Effect.PAIRING in effects_of(key)},
        synthetic=recipe.data.synthetic,
    )


def record_of(run: RunFolder) -> RunRecord:
    recipe = recipe_of(run)

    def tokenization() -> object:
        return tokenizer_hashes(run), recipe.tokenizer.lowercase, recipe.tokenizer.target_language

    scoring = Scoring(recipe.score.tokenize, tokenization, partial(doubts_about_score, run))
    return RunRecord(run, setup_of(recipe), scoring)


def comparison_recipe(folder: ComparisonFolder, plan: ComparisonPlan) -> Recipe:
    """Return the stored recipe that all of a comparison's arms start from."""
    return validate(as_stored(read_keys(folder.recipe_path(plan.name))))


def provenance_of(compared: ComparedRuns) -> Provenance:
    records, plan = compared.records, compared.plan
    if plan and compared.folder:
        recipe = comparison_recipe(compared.folder, plan)
        commands = [compare_command(plan, compared, before=_recipe_arguments(plan.name, recipe), after=[])]
    else:
        recipe = recipe_of(records[0].run)
        commands = list(map(_train_command, records))
    return build_provenance(compared, plan, commands, to_toml(keys_of(recipe)), records[0].corpus)


def _train_command(record: RunRecord) -> str:
    command = shlex.join(["fpharness", "train", str(record.run.recipe_path)])
    remark = "  # This trains in the last precision throughout, whereas a resume changed it in the run"
    return command + remark if record.precision_history else command


def _recipe_arguments(name: str, recipe: Recipe) -> list[str]:
    """Return a shipped recipe's name and the options that turn it into ``recipe``, or else a recipe file's name."""
    if name in shipped_names():
        with suppress(InputError):
            pretrained = recipe.model.pretrained
            given = COMPARE_DEFAULTS | ({"model.pretrained": pretrained} if pretrained else {})
            shipped = load_recipe(name, given)
            changes = {key: keys_of(recipe).get(key) for key in differences(shipped, recipe)}
            if load_recipe(name, given | changes) == recipe and "data.downloads" not in changes:
                return [name, *(["--pretrained", pretrained] if pretrained else []), *set_options(changes)]
    return [f"{name}.toml"]


READER = RunReader(record_of, provenance_of)
