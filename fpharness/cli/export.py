"""The ``export`` command."""

from pathlib import Path
from typing import Any

import click

from fpharness.advice.limits import check_loss_margin
from fpharness.cli import options
from fpharness.cli.display import Display
from fpharness.cli.output import say, say_json, say_paragraph, warn
from fpharness.errors import InputError
from fpharness.json_record import JsonRecord
from fpharness.run.files.folder import RunFolder


@click.command()
@click.argument("run", type=options.PATH)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["ctranslate2", "transformers", "onnx", "torchao"]),
    required=True,
    help="The runtime that will serve the model, or torchao to export the run's precision plan for training.",
)
@click.option("--output", type=options.PATH, metavar="DIR", required=True, help="The folder to create.")
@click.option("--precision", metavar="TYPE", help="The weights' type: fp32 (the default), fp16, bf16 or int8.")
@options.checkpoint
@options.loss_margin
@options.as_json
def export(run: Path, format_name: str, output: Path, as_json: bool, **flags: Any) -> None:
    """Export the translation model in the folder RUN, and check it in the runtime that will serve it.

    With --format torchao, RUN can be any run in FP8, FP4 or INT8, including one of your own script. The export is then
    a script that quantizes the same layers with torchao.
    """
    options.refuse_if_in_use(output)
    result: JsonRecord
    with Display() as display:
        if format_name == "torchao":
            from fpharness.deploy.torchao_plan import export_plan

            if given := [name.replace("_", "-") for name, value in flags.items() if value is not None]:
                raise InputError(f"--{given[0]} does not go with torchao, which exports the run's plan and no weights.")
            result = plan = export_plan(RunFolder.open_any(run), output)
            warnings, lines = plan.warnings, [check.describe() for check in plan.checks]
            lines += [plan.switch] if plan.switch else []
            title = f"Wrote {', '.join(str(output / file) for file in plan.files)}."
        else:
            from fpharness.translation.export.procedure import describe_verdict, export_run

            margin = check_loss_margin(flags["loss_margin"])
            precision = "fp32" if flags["precision"] is None else flags["precision"]
            folder = RunFolder.open(run)
            result = model = export_run(folder, format_name, output, precision, flags["checkpoint"], margin, display)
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
    say(f"The code to use it is in {output / 'README.md'}")
