"""The ``advise`` command."""

from pathlib import Path
from typing import Any

import click

from fpharness.advice import limits
from fpharness.advice.result import Advice, plan_rows, plan_text, prediction_tables
from fpharness.cli import options
from fpharness.cli.display import Display
from fpharness.cli.output import say, say_columns, say_json, say_paragraph, say_table
from fpharness.numerics.targets import find_target
from fpharness.run.files.folder import RunFolder
from fpharness.storage import write_file


@click.command()
@click.argument("run", type=options.PATH)
@options.loss_margin
@click.option(
    "--output", type=options.PATH, default="advised.toml", metavar="FILE", show_default=True, help="The plan's file."
)
@click.option(
    "--precision",
    "modes",
    metavar="MODE,MODE,...",
    help=f"The modes to choose from. By default, those of --target, or else {', '.join(limits.ADVISED_MODES)}. "
    "With --horizon, nvfp4-4over6 and nvfp4-quartet2 replace mxfp4.",
)
@click.option(
    "--horizon",
    type=int,
    metavar="N",
    help="Advise on a run of N updates. The plan may then have a separate backward mode, and end in BF16.",
)
@options.target
@options.as_json
@options.device
@options.data
@options.trust_code
def advise(run: Path, loss_margin: float | None, output: Path, modes: str | None, as_json: bool, **flags: Any) -> None:
    """Predict how few bits each layer of the translation model in RUN needs.

    The result is a plan: a file that gives each layer a mode, and that `compare` can test. For a model of your own,
    call run.advise() in your script instead. The corpus options are only needed if the corpus has moved.
    """
    margin = limits.check_loss_margin(loss_margin)
    horizon = limits.check_horizon(flags["horizon"])
    target = None if (name := flags.pop("target")) is None else find_target(name)
    candidates = None if modes is None else modes.split(",")
    options.check_output(output)

    from fpharness.translation.experiments.advise.procedure import advise as advise_on
    from fpharness.translation.experiments.advise.verification import (
        check_plan_file,
        training_command,
        verifying_command,
    )

    folder, changes = RunFolder.open(run), options.data_changes(flags, "advise measures the run as it is")
    check_plan_file(output)
    with Display() as display:
        advice = advise_on(
            folder, display, margin, candidates, target, horizon, changes, flags["device"], flags["trust_code"]
        )
    write_file(output, plan_text(advice))
    arguments = folder, output, advice, changes, flags["trust_code"]
    commands = {"command": verifying_command(*arguments), "train_command": training_command(*arguments)}
    advice = advice.model_copy(update={"output": str(output), **commands})
    (say_json if as_json else _say_advice)(advice)


def _say_advice(advice: Advice) -> None:
    say()
    for title, rows in prediction_tables(advice, "in nats per token, ").items():
        say(title, "bold")
        say_columns(rows)
    if not advice.horizon:
        say("The plan's modes, measured on the run's final weights", "bold")
        say_table(plan_rows(advice))
        say()
    say_paragraph(advice.answer)
    say_paragraph(advice.caveat)
    say(f"\nThe plan is in {advice.output}. To train under it:\n  {advice.train_command}")
    say(f"To test it first:\n  {advice.command}")
