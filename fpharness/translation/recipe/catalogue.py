"""The shipped recipes, and our own results with them."""

from dataclasses import dataclass

from fpharness.run.files.summary import Summary
from fpharness.translation.recipe.files import SHIPPED, load_recipe, shipped_names
from fpharness.translation.recipe.schema import Expectation


@dataclass(frozen=True)
class CatalogueEntry:
    name: str
    description: str
    expect: Expectation
    summaries: list[Summary]  # of our own runs, one for each seed


def catalogue() -> list[CatalogueEntry]:
    """The shipped recipes. A score of ours comes from the summary of a finished run, kept beside the recipe."""
    entries = []
    for name in shipped_names():
        recipe = load_recipe(name, {})
        kept = [*SHIPPED.glob(f"{name}.summary.json"), *sorted(SHIPPED.glob(f"{name}.seed*.summary.json"))]
        entries.append(CatalogueEntry(name, recipe.description, recipe.expect, [Summary.read(path) for path in kept]))
    return entries
