"""The ``translate`` and ``score`` commands."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fpharness import __version__
from fpharness.cli import options
from fpharness.cli.display import Display
from fpharness.cli.streaming import Work, convert_all, open_lines, open_output, open_pairs
from fpharness.errors import InputError
from fpharness.observer import Observer

if TYPE_CHECKING:
    from fpharness.translation.recipe.schema import Recipe
    from fpharness.translation.search.engine import Engine
    from fpharness.translation.search.results import Translation
    from fpharness.translation.stored.lookup import Model


def load_model(run: "Model", recipe: "Recipe", flags: dict[str, Any], observer: Observer) -> tuple["Engine", str]:
    """Return the model, and a description of the checkpoint that it came from."""
    from fpharness.translation.recipe.files import parse_layers
    from fpharness.translation.stored.translator import load_engine

    names = ("checkpoint", "precision", "device", "beam_size", "batch_size", "split_sentences", "trust_code")
    given = {name: flags[name] for name in (*names, "ensemble") if name in flags}
    return load_engine(run, recipe, observer, layers=parse_layers(flags["layers"]), **given)


def _settings(engine: "Engine", recipe: "Recipe", *choices: object) -> str:
    """Describe everything but the input that a command's output depends on, including its own ``choices``.

    The batch size and the device are left out, so that either can change after a stop. They only affect rounding.
    """
    from fpharness.translation.stored.checkpoints import weights_sha256

    model, tokenizer = engine.model, engine.tokenizer
    weights = weights_sha256(
        {name: each.detach() for name, each in (*model.named_parameters(), *model.named_buffers())}
    )
    text = tokenizer.identity, tokenizer.source_prefix, engine.tags.known
    search = engine.search.model_dump(exclude={"batch_size"})
    return repr((__version__, recipe.model, weights, engine.precision, text, search, choices))


def _output_lines(number: int, source: str, found: list["Translation"], n_best: int | None, as_json: bool) -> list[str]:
    best = found[0].text if found else ""
    if as_json:
        record = {"line": number, "source": source, "translation": best, "n_best": [*map(asdict, found)]}
        return [json.dumps(record, ensure_ascii=False)]
    if n_best is None:
        return [best]
    return [f"{number}\t{each.score:.4f}\t{each.log_probability:.4f}\t{each.text}" for each in found]


_output = click.option(
    "--output",
    type=options.PATH,
    metavar="FILE",
    help="By default, standard output. A name such as out.gz is compressed. After a stop, the same command goes on.",
)


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--input", "source", metavar="FILE", help="The text, one sentence per line. By default, standard input.")
@_output
@click.option(
    "--n-best",
    type=options.COUNT,
    metavar="N",
    help="Print the N best translations of each line, as tab-separated line number, score, log-probability and text.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object per line, with scores and subwords.")
@click.option("--sample", is_flag=True, help="Sample translations instead of using beam search.")
@click.option("--temperature", type=float, metavar="X", help="Lower values give less varied samples [default: 1].")
@click.option("--top-k", type=options.COUNT, metavar="N", help="Sample from the N likeliest tokens only.")
@click.option("--seed", type=int, metavar="N", help="The seed for --sample [default: 1].")
@options.decoding
def translate(source: str | None, output: Path | None, n_best: int | None, as_json: bool, **flags: Any) -> None:
    """Translate text line by line with RUN, which is a run's folder, or a pretrained model's name or folder."""
    from fpharness.translation.data.text import clean
    from fpharness.translation.recipe.files import parse_assignments
    from fpharness.translation.search.settings import Sampling
    from fpharness.translation.stored.lookup import find_model, recipe_for

    sampling = Sampling.chosen(*(flags[name] for name in ("sample", "temperature", "top_k", "seed")))
    if sampling and (flags["beam_size"] or 1) > 1:
        raise InputError("--sample uses no beam. Leave out --beam-size; --n-best N gives N samples for each line.")
    if not sampling and n_best and flags["beam_size"] and n_best > flags["beam_size"]:
        raise InputError(f"--n-best {n_best} needs a beam at least as wide. Raise --beam-size, or leave it out.")
    run = find_model(flags["run"])
    recipe = recipe_for(run, parse_assignments(flags["assignments"]), reading_keys=("data.encoding",))
    with open_output(output, source) as destination, Display() as display:
        lines = open_lines(source, recipe.data.encoding)
        engine, _ = load_model(run, recipe, flags, display)
        if lines.typed:
            display.note("Type a sentence and press Enter. Ctrl-D ends.")

        def convert(chunk: list[str], observer: Observer, first_line: int) -> Iterator[str]:
            results = engine.n_best(chunk, n_best or 1, observer, sampling, first_line)
            for number, (line, translations) in enumerate(zip(chunk, results, strict=True), first_line):
                yield from _output_lines(number, clean(line), translations, n_best, as_json)

        settings = partial(_settings, engine, recipe, "translate", n_best, as_json, sampling)
        convert_all(lines, Work(convert, settings, engine.search.batch_size), destination, display)


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--src", metavar="FILE", required=True, help="The source sentences, one per line.")
@click.option("--tgt", metavar="FILE", required=True, help="Their translations, one per line.")
@_output
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object per pair, with its token count.")
@options.inference
def score(src: str, tgt: str, output: Path | None, as_json: bool, **flags: Any) -> None:
    """Print the log-probability that the model in RUN gives each translation, for example to filter a corpus."""
    from fpharness.translation.recipe.files import parse_assignments
    from fpharness.translation.search.likelihood import log_probabilities
    from fpharness.translation.stored.lookup import find_model, recipe_for

    run = find_model(flags["run"])
    recipe = recipe_for(run, parse_assignments(flags["assignments"]))
    with open_output(output, src, tgt) as destination, Display() as display:
        pairs = open_pairs(src, tgt, recipe.data, display)
        engine, _ = load_model(run, recipe, flags, display)

        def convert(chunk: list[tuple[str, str]], observer: Observer, first_line: int) -> Iterator[str]:
            scores = log_probabilities(engine, chunk, observer, first_line)
            for number, (value, tokens) in enumerate(scores, first_line):
                record = {"line": number, "log_probability": value, "tokens": tokens}
                yield json.dumps(record) if as_json else f"{value:.6f}"

        settings = partial(_settings, engine, recipe, "score", as_json)
        convert_all(pairs, Work(convert, settings, engine.search.batch_size), destination, display)
