"""``compare``, ``report`` and ``replay``."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fpharness.advice import limits
from fpharness.cli import options
from fpharness.cli.output import complain, console, say, say_json, say_paragraph, say_table
from fpharness.errors import InputError, RunError, abridge

if TYPE_CHECKING:
    from fpharness.compare.comparison import Comparison, Options
    from fpharness.compare.results.result import ComparisonResult

loss_margin = click.option(
    "--loss-margin",
    type=float,
    metavar="X",
    help=f"The rise in loss that matters: in nats a token, or a script's unit [default: {limits.DEFAULT_LOSS_MARGIN}].",
)


class _WithCommand(click.Command):
    """What follows ``--`` is a command of the user's."""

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
    help="The arms, baseline first. Each is a mode, control, or a TOML file of recipe keys [default: fp32,fp16,amp].",
)
@click.option("--seeds", type=int, metavar="N", help=f"Runs of each arm, at most {limits.MOST_SEEDS} [default: 3].")
@click.option("--settle", type=float, metavar="MINUTES", help="Add seeds to the unsettled arms, for at most that long.")
@click.option(
    "--sweep",
    metavar="KEY=V1,V2,...",
    help="Try every arm at every value, and judge each at its best. KEY is a recipe key, or {KEY} in the command.",
)
@loss_margin
@options.margin
@click.option("--out", type=options.PATH, metavar="DIR", help="The folder. One that holds a comparison is continued.")
@click.option(
    "--jobs",
    type=int,
    default=1,
    metavar="N",
    help=f"Runs side by side, at most {limits.MOST_JOBS}. They spread over the GPUs; on a CPU they spoil the timings.",
)
@click.option("--nproc", type=int, metavar="N", help=f"Processes for each run, at most {limits.MOST_PROCESSES}.")
@options.pretrained
@options.lora
@options.as_json
@options.common
@options.trust_code
def compare(modes: str | None, command: list[str] | None, as_json: bool, **flags: Any) -> None:
    """Train in several precisions, and say whether each is safe and what it costs.

    \b
    A recipe:     fpharness compare multi30k-quick --precision fp32,control,fp16,amp
    Your script:  fpharness compare --precision fp32,bf16,fp8 -- python train.py
    """
    from fpharness.cli.display import Display
    from fpharness.compare.comparison import Options
    from fpharness.compare.script.source import comparison_for
    from fpharness.translation.training.request import Request

    request = Request(
        flags["recipe"], options.recipe_changes(flags), flags["out"], False, flags["device"], flags["trust_code"]
    )
    settings = {name: flags[name] for name in ("seeds", "margin", "loss_margin", "jobs", "nproc", "settle", "sweep")}
    with Display() as display:
        chosen = Options(None if modes is None else modes.split(","), **settings)
        comparison = comparison_for(request, command, chosen, display)
        try:
            result = comparison.run()
        except (RunError, OSError, KeyboardInterrupt) as error:
            if comparison.started:
                error.add_note(_how_to_go_on(comparison, chosen))
            raise
    if as_json:
        say_json(result)
    else:
        _say_comparison(result)
    (complain if as_json else say)(f"\nThe report is {comparison.folder / 'report.html'}")
    if comparison.failed:
        raise RunError(
            f"Some runs failed, and their logs in {comparison.folder} say why.\n{_how_to_go_on(comparison, chosen)}"
        )
    if comparison.refusal:
        raise InputError(comparison.refusal)


def _how_to_go_on(comparison: "Comparison", chosen: "Options") -> str:
    words = ["fpharness", "compare", "--out", str(comparison.folder)]
    words += ["--jobs", str(chosen.jobs)] if chosen.jobs > 1 else []
    words += ["--settle", f"{chosen.settle:g}"] if chosen.settle else []
    words += ["--trust-code"] if comparison.needs_trust else []
    return f"To go on: {shlex.join(words)}"


def say_columns(rows: list[list[str]]) -> None:
    """A table with a column for each arm, in as many parts as a terminal needs."""
    first, *widths = (max(map(len, column)) + 2 for column in zip(*rows, strict=True))
    at_once = max(1, (console().width - first) // max(widths)) if console().is_terminal else len(widths)
    for start in range(1, len(rows[0]), at_once):
        say_table([[row[0], *row[start : start + at_once]] for row in rows])
        say()


def _say_comparison(result: "ComparisonResult") -> None:
    from fpharness.compare.report.table import notes_of, rows_of, summaries_of, sweep_rows, title_of

    if swept := sweep_rows(result):
        say("\nHeld-out loss in the sweep", "bold")
        say_table(swept)
    say(f"\n{title_of(result)}", "bold")
    say_columns(rows_of(result))
    for finding in summaries_of(result):
        say(f"{finding.label}: {finding.verdict}", "bold")
        for sentence in finding.sentences:
            say_paragraph(sentence, "  ")
    for note in notes_of(result):
        say_paragraph(note)
    say()
    for text in (result.answer, result.scope, *(f"Warning: {warning}" for warning in result.warnings or ())):
        if text:
            say_paragraph(text)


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
@loss_margin
@options.margin
def report(runs: tuple[Path, ...], output: Path, margin: float | None, loss_margin: float | None) -> None:
    """Write a report on a comparison, or on finished or running runs. The first is the baseline."""
    from fpharness.compare.report.formats import suffix_of
    from fpharness.compare.report.of_folders import report_on
    from fpharness.storage import write_file

    options.check_output(output)
    write_file(output, report_on(runs, suffix_of(output), margin, loss_margin))
    say(f"The report is {output}")


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--attempt", type=options.COUNT, metavar="N", help="By default, the one that diverged, or the last skip.")
@options.as_json
@options.device
@options.data
@options.trust_code
def replay(run: Path, attempt: int | None, as_json: bool, **flags: Any) -> None:
    """Repeat an attempt in the run's precision and in FP32, and say why it overflowed.

    The data options say where the corpus is, if it has moved.
    """
    from fpharness.cli.display import Display
    from fpharness.run.files.folder import RunFolder
    from fpharness.translation.experiments.replay import replay as replay_attempt

    folder, changes = RunFolder.open(run), options.recipe_changes(flags)
    if other := [key for key in changes if not key.startswith("data.")]:
        raise InputError(
            f"A replay repeats the run as it was, so it cannot set {other[0]}. Here, --set takes data.* only."
        )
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
