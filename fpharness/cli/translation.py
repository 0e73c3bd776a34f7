"""``translate``."""

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fpharness.cli import options
from fpharness.cli.output import inert
from fpharness.cli.windows import full_windows, ready_windows
from fpharness.errors import InputError
from fpharness.observer import Observer

if TYPE_CHECKING:
    from fpharness.recipe.schema import Recipe
    from fpharness.run.folder import RunFolder
    from fpharness.translation.engine import Engine


def open_run(flags: dict[str, Any]) -> tuple["RunFolder", "Recipe"]:
    from fpharness.recipe.files import changed, parse_assignments
    from fpharness.run.folder import RunFolder

    run, changes = RunFolder.open(flags["run"]), parse_assignments(flags["assignments"])
    recipe = changed(run.recipe(), {"data.encoding": None} | changes)  # the corpus's encoding says nothing of new text
    if other := [key for key in changes if not key.startswith(("data.encoding", "search.", "score."))]:
        raise InputError(
            f"{other[0]} cannot change after training. Here, --set takes data.encoding, search.* and score.*."
        )
    return run, recipe


def load_model(run: "RunFolder", recipe: "Recipe", flags: dict[str, Any], observer: Observer) -> tuple["Engine", str]:
    from fpharness.recipe.files import parse_layers
    from fpharness.run.translator import load_engine

    names = ("checkpoint", "precision", "device", "beam_size", "batch_size", "split_sentences", "trust_code")
    return load_engine(
        run, recipe, observer, layers=parse_layers(flags["layers"]), **{name: flags[name] for name in names}
    )


def _input_windows(source: str | None, encoding: str | None) -> Iterator[list[str]]:
    from fpharness.data.files import choose_member, lines_of
    from fpharness.data.text import read_lines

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


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--input", "source", metavar="FILE", help="A sentence to a line. By default, standard input.")
@click.option("--output", type=options.PATH, metavar="FILE", help="By default, standard output.")
@options.decoding
def translate(source: str | None, output: Path | None, **flags: Any) -> None:
    """Translate text with a trained run, one line out for each line in."""
    from fpharness.cli.display import Display
    from fpharness.storage import atomically

    run, recipe = open_run(flags)
    windows = _input_windows(source, recipe.data.encoding)
    with ExitStack() as stack:
        stream: Any = sys.stdout
        if output is not None and str(output) != "-":
            options.check_output(output)
            if source and output.exists() and Path(source).exists() and output.samefile(source):
                raise InputError(f"--output would overwrite the input, {source}. Name another file.")
            special = output.is_symlink() or (output.exists() and not output.is_file())  # such as /dev/stdout
            draft = output if special else stack.enter_context(atomically(output))
            stream = stack.enter_context(draft.open("w", encoding="utf-8", newline="\n"))
        display = stack.enter_context(Display())
        engine, _ = load_model(run, recipe, flags, display)
        if source in (None, "-") and sys.stdin.isatty():
            display.note("Type a sentence and press Enter. Ctrl-D ends.")
        done = 0
        for window in windows:
            text = "".join(line + "\n" for line in engine.translate(window, display, done + 1))
            stream.write(inert(text) if stream.isatty() else text)
            stream.flush()
            done += len(window)
