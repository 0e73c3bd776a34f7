"""``compare``, ``report`` and ``replay``."""

import shlex
from pathlib import Path
from typing import Any

import click

from fpharness.cli import options
from fpharness.cli.output import console, say, say_json, say_paragraph, say_table
from fpharness.errors import InputError, RunError, abridge

_LABEL_COLUMNS, _MODE_COLUMNS = 25, 17  # of the terminal, for a table that needs no wrapping


@click.command()
@click.argument("recipe", required=False)
@click.option("--precision", "modes", metavar="P,P,...", help="The modes, baseline first [default: fp32,fp16,amp].")
@click.option("--seeds", type=options.COUNT, metavar="N", help="Runs of each mode [default: 3].")
@options.margin
@click.option("--out", type=options.PATH, metavar="DIR", help="The folder. One that holds a comparison is continued.")
@options.common
@options.trust_code
def compare(modes: str | None, seeds: int | None, margin: float | None, **flags: Any) -> None:
    """Train in several precisions, and say whether each is safe and what it costs."""
    from fpharness.cli.display import Display
    from fpharness.experiments.compare import Comparison
    from fpharness.experiments.table import findings_of, rows_of, title_of
    from fpharness.training.request import Request

    request = Request(
        flags["recipe"], options.recipe_changes(flags), flags["out"], False, flags["device"], flags["trust_code"]
    )
    with Display() as display:
        comparison = Comparison(request, display, None if modes is None else modes.split(","), seeds, margin)
        trust = " --trust-code" * comparison.recipe.model.is_users_class
        go_on = f"To go on: fpharness compare --out {shlex.quote(str(comparison.folder))}{trust}"
        try:
            result = comparison.run()
        except (RunError, OSError, KeyboardInterrupt) as error:
            if comparison.started:
                error.add_note(go_on)
            raise
    say(f"\n{title_of(result)}", "bold")
    rows, at_once = rows_of(result), max(1, (console().width - _LABEL_COLUMNS) // _MODE_COLUMNS)
    for start in range(1, len(rows[0]), at_once):
        say_table([[row[0], *row[start : start + at_once]] for row in rows])
        say()
    for mode, figures in findings_of(result):
        say(f"{mode}: {figures.verdict}", "bold")
        for sentence in filter(None, (figures.reason, figures.cost)):
            say_paragraph(sentence, "  ")
    if result.hardware_note:
        say_paragraph(result.hardware_note)
    say(f"\nThe report is {comparison.folder / 'report.html'}")
    if comparison.failed:
        raise RunError(f"Some runs failed, and their logs in {comparison.folder} say why.\n{go_on}")


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=options.PATH)
@click.option("--output", type=options.PATH, default="report.html", metavar="FILE", show_default=True, help="The page.")
@options.margin
def report(runs: tuple[Path, ...], output: Path, margin: float | None) -> None:
    """Write an HTML page about finished or running runs. The first is the baseline."""
    from fpharness.experiments.report import report_on
    from fpharness.storage import write_file

    options.check_output(output)
    write_file(output, report_on(runs, margin))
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
    from fpharness.experiments.replay import replay as replay_attempt
    from fpharness.run.folder import RunFolder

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
