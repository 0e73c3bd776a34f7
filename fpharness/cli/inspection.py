"""The ``check`` and ``recipes`` commands, which inspect a corpus or a recipe without training."""

import sys
from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING, Any

import click

from fpharness.cli import options
from fpharness.cli.display import Display
from fpharness.cli.output import say, say_json, say_table
from fpharness.keys import read_toml
from fpharness.observer import Observer

if TYPE_CHECKING:
    from fpharness.translation.data.checks.missing_characters import MissingCharacters
    from fpharness.translation.data.checks.report import CorpusReport
    from fpharness.translation.data.corpus import Corpus
    from fpharness.translation.recipe.schema import Recipe

_SAMPLE_CHARS = 300


@click.command()
@click.argument("recipe", required=False)
@options.pretrained
@options.as_json
@options.recipe_overrides
def check(recipe: str | None, as_json: bool, **flags: Any) -> None:
    """Read a parallel corpus as `train` would, and show sample pairs, dropped pairs and signs of bad data."""
    from fpharness.translation.data.checks.report import report_of
    from fpharness.translation.data.corpus import load_corpus
    from fpharness.translation.recipe.files import load_recipe

    settings = load_recipe(recipe, options.recipe_changes(flags))
    with Display() as display:
        corpus = load_corpus(settings.data, display)
        missing = _missing_characters(settings, corpus, display) if settings.model.pretrained else {}
    report = report_of(corpus, settings.tokenizer.lowercase)
    if as_json:
        say_json(report.model_copy(update={"missing_characters": missing}) if missing else report)
        return
    say_table(list(_table_rows(report)))
    for name, split in report.splits().items():
        say()
        for sample in split.samples[: None if name == "train" else 1]:
            say(f"{name}, line {sample.line} of {sample.file}", "dim")
            for side, text in (("source", sample.source), ("target", sample.target)):
                say(f"  {side}  {text[:_SAMPLE_CHARS]}{'...' if len(text) > _SAMPLE_CHARS else ''}")
    say()
    if corpus.train.synthetic:
        say("This is the synthetic demo corpus.")
    for name, split in report.splits().items():
        drops = [f"Dropped from {name}: {drop}" for drop in corpus.splits()[name].describe_drops()]
        findings = [f"Warning: {each.message}" if each.serious else each.message for each in split.findings.values()]
        for line in (*split.notes, *corpus.splits()[name].describe_corpora(name), *drops, *findings):
            say(line, "bold yellow" if line.startswith("Warning") else "")
    for name, found in missing.items():
        if found.counts:
            say(f"The model's tokenizer lacks these characters of the {name} pairs: {found.describe()}.")
    if any(found.counts for found in missing.values()):
        say("`train` adds the characters of the training pairs to the tokenizer. Any others become the unknown token.")
    say(f"{corpus.overlap:,} test sentences are also training sentences." if corpus.test else "There is no test set.")


def _missing_characters(recipe: "Recipe", corpus: "Corpus", observer: Observer) -> dict[str, "MissingCharacters"]:
    from fpharness.translation.data.checks.missing_characters import count_missing
    from fpharness.translation.training.pretrained.loading import fetch_tokenizer

    tokenizer = fetch_tokenizer(recipe, observer)
    return {name: count_missing(tokenizer, split, observer) for name, split in corpus.splits().items()}


def _table_rows(report: "CorpusReport") -> Iterator[list[str]]:
    from fpharness.translation.data.checks.findings import HARMS

    splits = report.splits().values()
    yield ["", *report.splits()]
    yield ["Pairs read", *(f"{split.pairs:,}" for split in splits)]
    yield ["Kept", *(f"{split.kept:,}" for split in splits)]
    yield ["Dropped", *(f"{split.pairs - split.kept:,}" for split in splits)]
    for side in ("source", "target"):
        lengths = (split.words[side] for split in splits)
        yield [f"{side.title()} words: median, 99%, most", *(f"{n.median}, {n.p99}, {n.max}" for n in lengths)]
    for kind, harm in HARMS.items():
        if any(found := [split.findings.get(kind) for split in splits]):
            yield [harm.title, *(f"{finding.count:,}" if finding else "" for finding in found)]
    yield ["SHA-256 of the kept pairs", *(split.sha256[:12] for split in splits)]


@click.command()
@click.argument("recipe", required=False)
@click.option("--all", "everything", is_flag=True, help="Print every key of RECIPE, including the defaults.")
def recipes(recipe: str | None, everything: bool) -> None:
    """List the built-in recipes, or print RECIPE as TOML to copy and edit.

    A recipe holds every setting of a translation run: its corpus, model, optimizer and so on.
    """
    from fpharness.translation.data.formats.files import lines_of
    from fpharness.translation.recipe.files import FIELDS, find_recipe, keys_of, load_recipe, to_toml

    if recipe is None:
        _say_catalogue()
    elif everything:
        keys = keys_of(load_recipe(recipe, {}))
        unset = "".join(f"#   {key}\n" for key in FIELDS if keys.get(key, ()) == ())
        sys.stdout.write(f"{to_toml(keys)}\n# Not set:\n{unset}")
    else:
        # Parse the file first, because the error messages of lines_of are worded for a corpus.
        read_toml(path := find_recipe(recipe))
        sys.stdout.writelines(line + "\n" for line in lines_of(str(path)))


def _say_catalogue() -> None:
    from fpharness.translation.recipe.files import load_recipe, shipped_names, shipped_summaries
    from fpharness.translation.search.scoring import LABELS

    for name in shipped_names():
        recipe, summaries = load_recipe(name, {}), shipped_summaries(name)
        expect, metric = recipe.expect, LABELS[recipe.expect.metric]
        published = f"{expect.published} {metric}; {expect.published_by}" if expect.published else "none"
        ours = "not run to the end by us" if expect.low is not None else "no single score, since the corpus is yours"
        if scores := [summary.test.of(expect.metric) for summary in summaries if summary.test]:
            seeds = "one seed" if len(scores) == 1 else f"the mean of {len(scores)} seeds"
            ours = f"{fmean(scores):.2f} {metric}, in {summaries[0].precision}; {seeds}"
        say(f"{name}: {recipe.description}", "bold")
        say(f"  size       {expect.size}\n  cost       {expect.cost}\n  published  {published}\n  ours       {ours}\n")
