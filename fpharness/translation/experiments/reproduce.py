"""Holding a recipe's result against the range that the recipe expects."""

from fpharness.errors import InputError
from fpharness.json_record import JsonRecord
from fpharness.run.files.folder import RunFolder
from fpharness.translation.recipe.files import Keys, keys_of, load_recipe
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.opening import recipe_of


class Reproduction(JsonRecord):
    """``reproduction.json``."""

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
            f"{name} expects no range, so there is nothing to reproduce. Use `fpharness train`, or add expect.low."
        )
    if recipe.expect != expect:
        raise InputError("Overrides leave the expected range as it is, so expect.* cannot be set here.")
    if not (recipe.train.evaluate and recipe.train.final_test):
        raise InputError("reproduce needs the test score, so train.evaluate cannot be false, nor train.final_test.")


def judge(name: str, run: RunFolder) -> Reproduction:
    """The verdict on a finished run, which is also written into its folder."""
    base, summary = load_recipe(name, {}), run.summary()
    expect, before, after = base.expect, keys_of(base), keys_of(recipe_of(run))
    scores = summary.scores_on(run.final_split) if summary else None
    assert scores is not None  # check_reproducible has seen to that
    score = scores.of(expect.metric)
    # Where the files lie, and the hashes recorded on first download, do not change the experiment.
    compared = (key for key in before | after if key not in ("data.dir", "data.downloads"))
    result = Reproduction(
        recipe=name,
        metric=expect.metric,
        score=score,
        signature=scores.signatures[expect.metric],
        low=expect.low,
        high=expect.high,
        published=expect.published,
        published_by=expect.published_by,
        passed=(expect.low or 0) <= round(score, 2) <= (100 if expect.high is None else expect.high),
        overrides={key: after.get(key) for key in compared if before.get(key) != after.get(key)},
    )
    result.write(run.path / "reproduction.json")
    return result
