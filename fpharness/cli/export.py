"""``export``."""

from pathlib import Path

import click

from fpharness.cli import options
from fpharness.cli.output import say, say_json, say_paragraph, warn


@click.command()
@click.argument("run", type=options.PATH)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["ctranslate2", "transformers", "onnx"]),
    required=True,
    help="The runtime that will load it.",
)
@click.option("--output", type=options.PATH, metavar="DIR", required=True, help="A folder that does not exist yet.")
@click.option(
    "--precision",
    metavar="P",
    default="fp32",
    help="Of the stored weights: fp32 (the default), fp16, bf16 or int8. onnx takes only fp32.",
)
@options.checkpoint
@options.as_json
def export(run: Path, format_name: str, output: Path, precision: str, checkpoint: str | None, as_json: bool) -> None:
    """Write a run's model for another runtime, and check there that it translates as ours does."""
    from fpharness.cli.display import Display
    from fpharness.export.procedure import export_run
    from fpharness.run.folder import RunFolder

    options.refuse_if_in_use(output)
    with Display() as display:
        result = export_run(RunFolder.open(run), format_name, output, precision, checkpoint, display)
    for warning in result.warnings:
        warn(warning)
    if as_json:
        say_json(result)
        return
    say(f"Wrote {output} ({result.bytes / 1e6:,.1f} MB): {result.weights}, in {result.precision}.")
    say_paragraph(result.agreement.describe())
    say(f"The lines that run it are in {output / 'README.md'}")
