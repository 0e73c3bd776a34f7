"""The command line of ``scripts/benchmark``. Each part returns a table, and its docstring is printed as the title."""

from pathlib import Path
from typing import Any

import click

from benchmarks import (
    commands,
    footprint,
    formats,
    host,
    kernels,
    own_gpt,
    peers,
    prediction,
    real_runs,
    search,
    torchao_fp8,
    training,
)
from fpharness.cli.output import say, say_table
from fpharness.errors import InputError, RunError
from fpharness.machine.devices import choose_device, describe_hardware, describe_versions

PARTS: dict[str, Any] = {
    "modes": real_runs.modes,
    "release": real_runs.release,
    "activations": real_runs.activations,
    "narrow": real_runs.quantized,
    "int8": real_runs.int8,
    "moments": real_runs.moments,
    "without-kernels": real_runs.without_kernels,
    "fine-tuning": peers.fine_tuning,
    "fp8": torchao_fp8.fp8,
    "kernels": kernels.kernels,
    "eole": peers.eole,
    "decoding": peers.decoding,
    "multi30k": training.multi30k,
    "own-loop": training.own_loop,
    "own-gpt": own_gpt.own_gpt,
    "answer": commands.answer,
    "commands": commands.commands,
    "host": host.host,
    "diagnostics": training.diagnostics,
    "wmt": training.wmt,
    "transformer": training.transformer,
    "compiled-peer": training.compiled_peer,
    "search": search.search,
    "prediction": prediction.prediction,
    "tracking": training.tracking,
    "bytes": footprint.bytes_per_parameter,
    "growth": footprint.growth,
    "formats": formats.formats,
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
@click.option("--device", help="cpu or cuda. By default, a GPU if there is one.")
@click.option(
    "--run",
    type=click.Path(path_type=Path),
    help="A trained run for `search` or `decoding`, which otherwise train one.",
)
def main(parts: tuple[str, ...], rounds: int, device: str | None, run: Path | None) -> None:
    """Run the named parts of the benchmark, or all. Keep the machine otherwise idle."""
    try:
        chosen_device = choose_device(device)
        hardware = describe_hardware(chosen_device)
        say(f"{hardware.name}, {hardware.threads} threads, torch {describe_versions().torch}.")
        say("Figures are medians over rounds, with the range in parentheses. Ratios are taken within a round.")
        for name in parts or PARTS:
            say(f"\n{name}: {PARTS[name].__doc__}", "bold")
            say_table(PARTS[name](chosen_device, rounds, *([run] if name in ("search", "decoding") else [])))
    except (InputError, RunError) as error:
        raise click.ClickException(f"{error} (Here, FPHARNESS_DATA takes the place of --data-dir.)") from None


if __name__ == "__main__":
    main()
