"""Checks a run's test score against the range that its recipe expects."""

from fpharness.errors import InputError
from fpharness.json_record import JsonRecord
from fpharness.run.files.folder import RunFolder
from fpharness.translation.recipe.files import Keys, keys_of, load_recipe
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.opening import recipe_of


class Reproduction(JsonRecord):
    """The fields of ``reproduction.json``."""

    recipe: str
    metric: str
    score: float
    signature: str
    low: float | None
    high: float | None
    published: float | None
    published_by: str | None
    passed: bool
    overrides: Keys


def check_reproducible(name: str, recipe: Recipe) -> None:
    """Refuse, before any training, a request that could not end in a pass or a fail."""
    expect = load_recipe(name, {}).expect
    if expect.low is None and expect.high is None:
        raise InputError(
            f"{name} has no range of expected scores to reproduce. Use `fpharness train`, or add expect.low to it."
        )
    if recipe.expect != expect:
        raise InputError(
            "reproduce checks the recipe's own expected range, so expect.* and other training or test files cannot be "
            "set here. Use `fpharness train`, or --data-dir for a copy of the recipe's files."
        )
    if not (recipe.train.evaluate and recipe.train.final_test):
        raise InputError("reproduce needs the test score, so train.evaluate and train.final_test must be true.")


def judge(name: str, run: RunFolder) -> Reproduction:
    """Return whether a finished run's score is in the expected range, and write that to its folder."""
    base, summary = load_recipe(name, {}), run.summary()
    expect, before, after = base.expect, keys_of(base), keys_of(recipe_of(run))
    scores = summary.scores_on(run.final_split) if summary else None
    assert scores is not None  # check_reproducible made sure that the run was scored
    score = scores.of(expect.metric)
    # The data's location and its download hashes do not change the experiment, so they are not listed as overrides.
    compared = (key for key in before | after if key not in ("data.dir", "data.downloads"))
    result = Reproduction(
        recipe=name,
        score=score,
        signature=scores.signatures[expect.metric],
        **expect.model_dump(include={"metric", "low", "high", "published", "published_by"}),
        passed=(expect.low or 0) <= round(score, 2) <= (100 if expect.high is None else expect.high),
        overrides={key: after.get(key) for key in compared if before.get(key) != after.get(key)},
    )
    result.write(run.path / "reproduction.json")
    return result
