"""The ``compare``, ``report`` and ``replay`` commands. This is where a script is told apart from a recipe."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fpharness.advice import limits
from fpharness.cli import options
from fpharness.cli.display import Display
from fpharness.cli.output import complain, say, say_columns, say_json, say_paragraph, say_table
from fpharness.compare.draft import Options
from fpharness.compare.folder import ComparisonFolder
from fpharness.errors import InputError, RunError, abridge
from fpharness.keys import merge
from fpharness.observer import Observer
from fpharness.run.files.folder import RunFolder
from fpharness.storage import write_file

if TYPE_CHECKING:
    from fpharness.compare.results.result import ComparisonResult
    from fpharness.compare.source import JobSource, RunReader

_SHARED_OPTIONS = ("seeds", "loss_margin", "settle", "sweep", "jobs", "updates", "horizon")
_SCRIPT_FLAGS = {*_SHARED_OPTIONS, "out", "seed", "target", "layers", "assignments"}


class _WithCommand(click.Command):
    """A click command whose ``command`` argument is everything after ``--``, or None if there is no ``--``."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:cut])
        ctx.params["command"] = args[cut + 1 :] if cut < len(args) else None
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "[RECIPE | -- COMMAND...]"]


@click.command(cls=_WithCommand)
@click.argument("recipe", required=False)
@click.option(
    "--precision",
    "modes",
    metavar="ARM,ARM,...",
    help="The settings to compare, called arms, with the baseline first. Each is a precision, a TOML file of keys, or "
    "control, which repeats the baseline with slightly nudged weights [default: fp32,fp16,amp].",
)
@click.option("--seeds", type=int, metavar="N", help=f"Runs of each arm, at most {limits.MOST_SEEDS} [default: 3].")
@click.option("--settle", type=float, metavar="MINUTES", help="Add seeds to inconclusive arms for up to this long.")
@click.option(
    "--sweep",
    metavar="KEY=V1,V2,...",
    help="Try every arm at every value, and judge each at its best. KEY is a recipe key, or {KEY} in the command.",
)
@click.option(
    "--updates",
    type=int,
    metavar="M",
    help="The length of the longest run. It replaces {updates} in a command [default: the recipe's own length].",
)
@click.option(
    "--horizon",
    type=int,
    metavar="N",
    help="Forecast each arm's gap in a run of N updates, from runs of at most --updates. An eighth of N is enough.",
)
@options.loss_margin
@options.margin
@click.option("--out", type=options.PATH, metavar="DIR", help="The folder. Give an existing one to continue it.")
@click.option(
    "--jobs",
    type=int,
    default=1,
    metavar="N",
    help=f"Concurrent runs, at most {limits.MOST_JOBS}. They spread over the GPUs. On a CPU, they distort the timings.",
)
@click.option("--nproc", type=int, metavar="N", help=f"Processes for each run, at most {limits.MOST_PROCESSES}.")
@options.pretrained
@options.lora
@options.as_json
@options.common
@options.trust_code
def compare(modes: str | None, command: list[str] | None, as_json: bool, trust_code: bool, **flags: Any) -> None:
    """Train a recipe or your own script in several precisions, and say whether each is safe and what it costs.

    For a script, put its command after --. It must use fpharness.Run.
    """
    from fpharness.compare.comparison import Comparison

    settings = {name: flags[name] for name in (*_SHARED_OPTIONS, "margin", "nproc")}
    chosen = Options(None if modes is None else modes.split(","), **settings)
    stored = ComparisonFolder(flags["out"]).plan() if flags["out"] else None
    with Display() as display:
        if command is not None or (stored and stored.script):
            source = _script_source(command, flags, chosen, trust_code)
        else:
            source = _recipe_source(flags, chosen, trust_code, display)
        comparison, folder = Comparison(source, display), source.draft.folder
        try:
            result = comparison.run()
        except (RunError, OSError, KeyboardInterrupt) as error:
            if comparison.started:
                error.add_note(_how_to_go_on(folder.path, chosen, source.needs_trust))
            raise
    if as_json:
        say_json(result)
    else:
        _say_comparison(result)
    (complain if as_json else say)(f"\nThe report is {folder.report_path}")
    if comparison.failed:
        remedy = _how_to_go_on(folder.path, chosen, source.needs_trust)
        raise RunError(f"Some runs failed, and their logs in {folder.path} say why.\n{remedy}")
    if comparison.refusal:
        raise InputError(comparison.refusal)


def _recipe_source(flags: dict[str, Any], chosen: Options, trust_code: bool, observer: Observer) -> "JobSource":
    from fpharness.translation.experiments.compare.source import RecipeSource
    from fpharness.translation.training.request import Request

    changes = options.recipe_changes(flags)
    request = Request(flags["recipe"], changes, flags["out"], device=flags["device"], trust_code=trust_code)
    return RecipeSource(request, chosen, observer)


def _script_source(command: list[str] | None, flags: dict[str, Any], chosen: Options, trust_code: bool) -> "JobSource":
    from fpharness.compare.script.settings import parse_assignments
    from fpharness.compare.script.source import ScriptSource
    from fpharness.precision.settings import parse_layers

    for name, value in flags.items():
        if name not in _SCRIPT_FLAGS and value not in (None, ()):
            given = "A recipe" if name == "recipe" else f"--{name.replace('_', '-')}"
            raise InputError(f"{given} does not go with a script. Put the script's own options after its name.")
    shorthands = {"seed": flags["seed"], "precision.target": flags["target"]}
    assignments = [*flags["assignments"], *(f"{key}={value}" for key, value in shorthands.items() if value is not None)]
    changes = merge(parse_assignments(assignments), parse_layers(flags["layers"]))
    return ScriptSource(command, changes, flags["out"], chosen, trust_code)


def _how_to_go_on(folder: Path, chosen: Options, needs_trust: bool) -> str:
    """Return the command that continues a comparison, with the options that its folder does not store."""
    words = ["fpharness", "compare", "--out", str(folder)]
    words += ["--jobs", str(chosen.jobs)] if chosen.jobs > 1 else []
    words += ["--settle", f"{chosen.settle:g}"] if chosen.settle else []
    words += ["--trust-code"] if needs_trust else []
    return f"To go on: {shlex.join(words)}"


def _say_comparison(result: "ComparisonResult") -> None:
    from fpharness.compare.report.table import (
        ABOUT_HORIZON_COMMAND,
        notes_of,
        rows_of,
        summaries_of,
        sweep_rows,
        title_of,
    )

    if swept := sweep_rows(result):
        say("\nHeld-out loss in the sweep", "bold")
        say_table(swept)
    say(f"\n{title_of(result)}", "bold")
    say_columns(rows_of(result))
    for finding in summaries_of(result):
        say(f"{finding.label}: {finding.heading}", "bold")
        for sentence in finding.sentences:
            say_paragraph(sentence, "  ")
    for note in notes_of(result):
        say_paragraph(note)
    say()
    for text in (result.answer, result.scope, *(f"Warning: {warning}" for warning in result.warnings or ())):
        if text:
            say_paragraph(text)
    if result.horizon_command:
        say(f"{ABOUT_HORIZON_COMMAND}\n  {result.horizon_command}")


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--output",
    type=options.PATH,
    default="report.html",
    metavar="FILE",
    show_default=True,
    help="The page (.html), the table (.md, .csv, .tex) or the main figure (.svg, .pdf, .png).",
)
@options.loss_margin
@options.margin
def report(runs: tuple[Path, ...], output: Path, margin: float | None, loss_margin: float | None) -> None:
    """Write a report on a comparison, or on runs that have finished or are still going. The first is the baseline."""
    from fpharness.compare.report.formats import suffix_of
    from fpharness.compare.report.of_folders import report_on

    options.check_output(output)
    suffix = suffix_of(output)
    write_file(output, report_on(runs, _reader_for(runs), suffix, margin, loss_margin))
    say(f"The report is {output}")


def _reader_for(paths: tuple[Path, ...]) -> "RunReader":
    scripts = [(ComparisonFolder(path).plan() or RunFolder.open_any(path).info()).script for path in paths]
    if all(scripts):
        from fpharness.compare.script.records import READER
    elif any(scripts):
        raise InputError("Some of these runs are a script's, and some are of `fpharness train`. Name one kind.")
    else:
        from fpharness.translation.experiments.records import READER
    return READER


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--attempt", type=options.COUNT, metavar="N", help="By default, the one that diverged, or the last skip.")
@options.as_json
@options.device
@options.data
@options.trust_code
def replay(run: Path, attempt: int | None, as_json: bool, **flags: Any) -> None:
    """Repeat one training step in the run's precision and in FP32, and explain why it overflowed.

    A step is called an attempt, since it ends as an update or a skip. If the corpus has moved, name its new place.
    """
    from fpharness.translation.experiments.replay import replay as replay_attempt

    folder, changes = RunFolder.open(run), options.data_changes(flags, "A replay repeats the run as it was")
    with Display() as display:
        found = replay_attempt(folder, display, attempt, changes, flags["device"], flags["trust_code"])
    if as_json:
        say_json(found)
        return
    say(f"Attempt {found.attempt}, in {found.precision}: {found.cause}", "bold")
    say_paragraph(found.explanation)
    if found.cause == "none" and found.skipped_in_run:
        say_paragraph(
            "The run did skip this attempt, so its settings, processes or hardware differed from this replay's."
        )
    for name, lines in found.lines.items():
        say(f"The batch: {name}, lines {abridge(lines, 8)}")
    if found.resume_with:
        say(f"To go on: {folder.resume_command()} {found.resume_with}")
