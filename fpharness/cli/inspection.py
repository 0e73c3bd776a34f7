"""``check`` and ``recipes``, which look at data and recipes without training."""

import sys
from typing import Any

import click

from fpharness.cli import options
from fpharness.cli.output import say, say_json, say_table


@click.command()
@click.argument("recipe", required=False)
@options.as_json
@options.common
def check(recipe: str | None, as_json: bool, **flags: Any) -> None:
    """Read a corpus as train would, and report what is kept and dropped."""
    from fpharness.cli.display import Display
    from fpharness.data.corpus import load_corpus
    from fpharness.recipe.files import load_recipe

    with Display() as display:
        corpus = load_corpus(load_recipe(recipe, options.recipe_changes(flags)).data, display)
    report, splits = corpus.report(), corpus.splits()
    if as_json:
        say_json(report)
        return
    columns = [report[name] for name in splits]
    rows = [
        ["", *splits],
        ["Pairs read", *(f"{c['pairs']:,}" for c in columns)],
        ["Kept", *(f"{c['kept']:,}" for c in columns)],
    ]
    rows.append(["Dropped", *(f"{c['pairs'] - c['kept']:,}" for c in columns)])
    for side in ("source", "target"):
        rows.append(
            [
                f"{side.title()} words: median, 99%, most",
                *("{median}, {p99}, {max}".format(**c["words"][side]) for c in columns),
            ]
        )
    say_table([*rows, ["SHA-256 of the kept pairs", *(c["sha256"][:12] for c in columns)]])
    say()
    if corpus.train.files[0].startswith("synthetic"):
        say("This is the synthetic demo corpus.")
    for name, split in splits.items():
        for line in (*split.notes, *(f"Dropped from {name}: {drop}" for drop in split.describe_drops())):
            say(line)
    say(f"{corpus.overlap:,} test sentences are also training sentences." if corpus.test else "There is no test set.")


@click.command()
@click.argument("recipe", required=False)
@click.option("--all", "everything", is_flag=True, help="With RECIPE: show every key, with the defaults filled in.")
def recipes(recipe: str | None, everything: bool) -> None:
    """List the shipped recipes, or print one as TOML to copy and edit."""
    from fpharness.data.files import lines_of
    from fpharness.experiments.reproduce import catalogue
    from fpharness.recipe.files import FIELDS, find_recipe, keys_of, load_recipe, to_toml
    from fpharness.translation.scoring import LABELS

    if recipe is not None and everything:
        keys = keys_of(load_recipe(recipe, {}))
        sys.stdout.write(
            to_toml(keys) + "\n# Not set:\n" + "".join(f"#   {k}\n" for k in FIELDS if keys.get(k, ()) == ())
        )
    elif recipe is not None:
        sys.stdout.writelines(line + "\n" for line in lines_of(str(find_recipe(recipe)), remedy=""))
    for entry in catalogue() if recipe is None else ():
        expect, summary = entry.expect, entry.summary
        ours = "not run to the end by us"
        if summary and summary.test:
            score = summary.test.of(expect.metric)
            ours = f"{score:.2f} {LABELS[expect.metric]}, in {summary.precision}, run to the end"
        say(f"{entry.name}: {entry.description}", "bold")
        say(f"  size       {expect.size}\n  cost       {expect.cost}")
        say(
            "  published  "
            + (f"{expect.published} {LABELS[expect.metric]}; {expect.published_by}" if expect.published else "none")
        )
        say(f"  ours       {ours}\n")
