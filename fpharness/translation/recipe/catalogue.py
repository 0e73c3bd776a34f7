"""List the shipped recipes with their measured results, for ``fpharness recipes``."""

from dataclasses import dataclass

from fpharness.run.files.summary import Summary
from fpharness.translation.recipe.files import SHIPPED, load_recipe, shipped_names
from fpharness.translation.recipe.schema import Expectation


@dataclass(frozen=True)
class CatalogueEntry:
    name: str
    description: str
    expect: Expectation
    summaries: list[Summary]  # one for each seed that we ran


def catalogue() -> list[CatalogueEntry]:
    """Return an entry for each shipped recipe. Its scores come from the run summaries that are stored beside it."""
    entries = []
    for name in shipped_names():
        recipe = load_recipe(name, {})
        kept = [*SHIPPED.glob(f"{name}.summary.json"), *sorted(SHIPPED.glob(f"{name}.seed*.summary.json"))]
        entries.append(CatalogueEntry(name, recipe.description, recipe.expect, [Summary.read(path) for path in kept]))
    return entries
