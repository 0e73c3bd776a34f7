"""``translate`` and ``score``."""

import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fpharness.cli import options
from fpharness.cli.chunks import full_windows, ready_windows
from fpharness.cli.output import inert
from fpharness.errors import InputError
from fpharness.observer import Observer

if TYPE_CHECKING:
    from fpharness.run.files.folder import RunFolder
    from fpharness.translation.recipe.schema import Recipe
    from fpharness.translation.search.engine import Engine
    from fpharness.translation.search.results import Translation


def open_run(flags: dict[str, Any]) -> tuple["RunFolder", "Recipe"]:
    from fpharness.run.files.folder import RunFolder
    from fpharness.translation.recipe.files import changed, parse_assignments
    from fpharness.translation.stored.opening import recipe_of

    run, changes = RunFolder.open(flags["run"]), parse_assignments(flags["assignments"])
    recipe = changed(
        recipe_of(run), {"data.encoding": None} | changes
    )  # the corpus's encoding says nothing of new text
    if other := [key for key in changes if not key.startswith(("data.encoding", "search.", "score."))]:
        raise InputError(
            f"{other[0]} cannot change after training. Here, --set takes data.encoding, search.* and score.*."
        )
    return run, recipe


def load_model(run: "RunFolder", recipe: "Recipe", flags: dict[str, Any], observer: Observer) -> tuple["Engine", str]:
    from fpharness.translation.recipe.files import parse_layers
    from fpharness.translation.stored.translator import load_engine

    names = ("checkpoint", "precision", "device", "beam_size", "batch_size", "split_sentences", "trust_code")
    given = {name: flags[name] for name in (*names, "ensemble") if name in flags}
    return load_engine(run, recipe, observer, layers=parse_layers(flags["layers"]), **given)


def _input_windows(source: str | None, encoding: str | None) -> Iterator[list[str]]:
    from fpharness.translation.data.formats.files import choose_member, lines_of
    from fpharness.translation.data.text import read_lines

    if source in (None, "-"):
        if sys.stdin is None:
            raise InputError("Standard input is closed. Name a file with --input.")
        stream: Any = sys.stdin.buffer
        if stream.seekable():
            return full_windows(read_lines(stream, "Standard input", encoding))
        # A reader of its own, since Python aborts at exit if a thread is waiting on sys.stdin.
        stream = io.BufferedReader(io.FileIO(stream.fileno(), closefd=False))
        return ready_windows(read_lines(stream, "Standard input", encoding))
    lines, path = lines_of(choose_member(str(source)), encoding), Path(str(source))
    if path.is_fifo() or path.is_char_device():
        return ready_windows(lines)
    return full_windows(chain(list(islice(lines, 1)), lines))  # a missing file shows now, before the model loads


def _is_read_from(file: Path, name: str | None) -> bool:
    """``name`` may be an archive's member, or standard input."""
    from fpharness.translation.data.formats.files import split_member

    with suppress(OSError):
        source = os.fstat(sys.stdin.fileno()) if name in (None, "-") else Path(split_member(str(name))[0]).stat()
        return os.path.samestat(file.stat(), source)
    return False


@contextmanager
def _writer(output: Path | None, *inputs: str | None) -> Iterator[Callable[[Iterable[str]], None]]:
    """Gives a function that writes lines. A file appears only once it is whole."""
    from fpharness.storage import atomically

    def write(stream: Any, lines: Iterable[str]) -> None:
        text = "".join(line + "\n" for line in lines)
        stream.write(inert(text) if stream.isatty() else text)
        stream.flush()

    if output is None or str(output) == "-":
        yield lambda lines: write(sys.stdout, lines)
        return
    options.check_output(output)
    for name in inputs if output.is_file() else ():
        if _is_read_from(output, name):
            raise InputError(f"--output would overwrite the input, {name or output}. Name another file.")
    special = output.is_symlink() or (output.exists() and not output.is_file())  # such as /dev/stdout
    with (
        nullcontext(output) if special else atomically(output) as draft,
        draft.open("w", encoding="utf-8", newline="\n") as file,
    ):
        yield lambda lines: write(file, lines)


def _rows(number: int, source: str, found: list["Translation"], n_best: int | None, as_json: bool) -> list[str]:
    best = found[0].text if found else ""
    if as_json:
        record = {"line": number, "source": source, "translation": best, "n_best": [*map(asdict, found)]}
        return [json.dumps(record, ensure_ascii=False)]
    if n_best is None:
        return [best]
    return [f"{number}\t{each.score:.4f}\t{each.log_probability:.4f}\t{each.text}" for each in found]


_output = click.option("--output", type=options.PATH, metavar="FILE", help="By default, standard output.")


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--input", "source", metavar="FILE", help="A sentence to a line. By default, standard input.")
@_output
@click.option(
    "--n-best",
    type=options.COUNT,
    metavar="N",
    help="N translations for each line, as rows of line number, score, log-probability and text.",
)
@click.option("--json", "as_json", is_flag=True, help="A JSON object for each line, with scores and pieces.")
@click.option("--sample", is_flag=True, help="Draw translations at random, in place of the beam search.")
@click.option("--temperature", type=float, metavar="X", help="Below 1, samples are more cautious [default: 1].")
@click.option("--top-k", type=options.COUNT, metavar="N", help="Sample from the N likeliest tokens only.")
@click.option("--seed", type=int, metavar="N", help="The seed of the samples [default: 1].")
@options.decoding
def translate(source: str | None, output: Path | None, n_best: int | None, as_json: bool, **flags: Any) -> None:
    """Translate text with a trained run, one line out for each line in."""
    from fpharness.cli.display import Display
    from fpharness.translation.data.text import clean
    from fpharness.translation.search.settings import Sampling

    sampling = Sampling.chosen(*(flags[name] for name in ("sample", "temperature", "top_k", "seed")))
    if sampling and (flags["beam_size"] or 1) > 1:
        raise InputError("--sample uses no beam. Leave out --beam-size; --n-best N gives N samples for each line.")
    if not sampling and (n_best or 1) > (flags["beam_size"] or n_best or 1):
        raise InputError(f"--n-best {n_best} needs a beam at least as wide. Raise --beam-size, or leave it out.")
    run, recipe = open_run(flags)
    windows = _input_windows(source, recipe.data.encoding)
    with _writer(output, source) as write, Display() as display:
        engine, _ = load_model(run, recipe, flags, display)
        if source in (None, "-") and sys.stdin.isatty():
            display.note("Type a sentence and press Enter. Ctrl-D ends.")
        first = 1
        for window in windows:
            results = zip(window, engine.n_best(window, n_best or 1, display, first, sampling), strict=True)
            write(
                row
                for number, (line, found) in enumerate(results, first)
                for row in _rows(number, clean(line), found, n_best, as_json)
            )
            first += len(window)


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--src", metavar="FILE", required=True, help="Source sentences, one to a line.")
@click.option("--tgt", metavar="FILE", required=True, help="Their translations.")
@_output
@click.option("--json", "as_json", is_flag=True, help="A JSON object for each pair, with its number of tokens.")
@options.inference
def score(src: str, tgt: str, output: Path | None, as_json: bool, **flags: Any) -> None:
    """Give the log-probability of each translation, one line out for each pair in. It serves to filter a corpus."""
    from fpharness.cli.display import Display
    from fpharness.translation.data.formats.readers import read_every_pair
    from fpharness.translation.search.likelihood import log_probabilities

    run, recipe = open_run(flags)
    with _writer(output, src, tgt) as write, Display() as display:
        windows = full_windows(read_every_pair(src, tgt, recipe.data.encoding, display.note))
        head = [*islice(windows, 1)]  # a missing file shows now, before the model loads
        engine, _ = load_model(run, recipe, flags, display)
        first = 1
        for window in chain(head, windows):
            write(
                json.dumps({"line": number, "log_probability": value, "tokens": tokens}) if as_json else f"{value:.6f}"
                for number, (value, tokens) in enumerate(log_probabilities(engine, window, display, first), first)
            )
            first += len(window)
