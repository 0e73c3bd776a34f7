"""``export``."""

from pathlib import Path
from typing import Any

import click

from fpharness.advice.limits import DEFAULT_LOSS_MARGIN, check_loss_margin
from fpharness.cli import options
from fpharness.cli.experiments import loss_margin
from fpharness.cli.output import say, say_json, say_paragraph, warn
from fpharness.errors import InputError
from fpharness.json_record import JsonRecord


@click.command()
@click.argument("run", type=options.PATH)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["ctranslate2", "transformers", "onnx", "torchao"]),
    required=True,
    help="The runtime that will serve it, or torchao to train on under its plan.",
)
@click.option("--output", type=options.PATH, metavar="DIR", required=True, help="A folder that does not exist yet.")
@click.option(
    "--precision",
    metavar="P",
    help="Of the stored weights: fp32 (the default), fp16, bf16 or int8. onnx takes only fp32.",
)
@options.checkpoint
@loss_margin
@options.as_json
def export(run: Path, format_name: str, output: Path, as_json: bool, **flags: Any) -> None:
    """Write a run's model for another runtime, or its plan for torchao, and check it there."""
    from fpharness.cli.display import Display
    from fpharness.run.files.folder import RunFolder

    options.refuse_if_in_use(output)
    result: JsonRecord
    with Display() as display:
        if format_name == "torchao":
            from fpharness.deploy.torchao_plan import export_plan

            if given := [name.replace("_", "-") for name, value in flags.items() if value is not None]:
                raise InputError(f"--{given[0]} does not go with torchao, whose export is the run's plan alone.")
            result = plan = export_plan(RunFolder.open_any(run), output)
            warnings, lines = plan.warnings, [check.describe() for check in plan.checks]
            title = f"Wrote {', '.join(str(output / file) for file in plan.files)}."
        else:
            from fpharness.translation.export.procedure import describe_verdict, export_run

            margin = check_loss_margin(DEFAULT_LOSS_MARGIN if flags["loss_margin"] is None else flags["loss_margin"])
            choices = "fp32" if flags["precision"] is None else flags["precision"], flags["checkpoint"], margin
            result = model = export_run(RunFolder.open(run), format_name, output, *choices, display)
            warnings, lines = model.warnings, [describe_verdict(model.held_out_loss), model.agreement.describe()]
            title = f"Wrote {output} ({model.bytes / 1e6:,.1f} MB): {model.weights}, in {model.precision}."
    for warning in warnings:
        warn(warning)
    if as_json:
        say_json(result)
        return
    say(title)
    for line in lines:
        say_paragraph(line)
    say(f"The lines that run it are in {output / 'README.md'}")
