"""The entry point: it runs a command, and turns any expected error into a message and an exit status."""

import atexit
import gc
import logging
import os
import signal
import sys
from typing import NoReturn

import click

from fpharness import __version__
from fpharness.cli import advice, evaluation, experiments, export, inspection, training, translation
from fpharness.cli.help import GroupWithHeadings
from fpharness.cli.output import complain, prepare_streams
from fpharness.errors import DivergenceError, InputError, LostProcessError, RunError, StoppedError
from fpharness.kernels.process_settings import tune_process
from fpharness.machine.launch import follow_parent
from fpharness.machine.memory import explaining_memory
from fpharness.machine.signals import stop_signals

_MEMORY_REMEDY = "Close other programs, or use a machine with more memory, a smaller model or less input."


@click.group(
    cls=GroupWithHeadings,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Run `fpharness COMMAND --help` for a command's options and examples.",
)
@click.version_option(__version__, prog_name="fpharness")
def cli() -> None:
    """Train PyTorch models in any precision from FP32 down to FP4, and find out what the lower precision costs.

    fpharness is for people who train translation models, and for anyone with a PyTorch training script, who want to
    know whether FP16, BF16, FP8 or FP4 is safe before they pay for a long run.

    \b
    Train a translation model:
      fpharness train --precision fp16

    \b
    Compare precisions on your own model, after adding fpharness.Run to it:
      fpharness compare -- python train.py
    """


for command in (
    *(experiments.compare, advice.advise, experiments.report, experiments.replay),
    *(training.train, inspection.check, inspection.recipes, training.reproduce),
    *(translation.translate, evaluation.evaluate, translation.score, export.export),
):
    cli.add_command(command)


def _raise_stopped(signal_number: int, frame: object) -> NoReturn:
    raise StoppedError(signal_number)


def _status_and_message(error: BaseException) -> tuple[int, str]:
    if isinstance(error, KeyboardInterrupt):
        stop = error if isinstance(error, StoppedError) else StoppedError(signal.SIGINT)
        name = signal.Signals(stop.signal_number).name
        return 128 + stop.signal_number, f"Stopped by {name}{' after saving' if stop.saved else ''}."
    if isinstance(error, DivergenceError):
        return 3, f"Training diverged. {error}."
    if isinstance(error, OSError) and error.strerror:
        file = f" ({error.filename})" if error.filename else ""
        return 1, f"Error: {error.strerror}{file}."
    return (2 if isinstance(error, InputError) else 1), f"Error: {error}"


def run(arguments: list[str]) -> int:
    """Run a command, and return its exit status."""
    try:  # click's ctx.obj keeps the arguments, which --nproc needs to start the other ranks
        with cli.make_context("fpharness", list(arguments), obj=arguments) as ctx, explaining_memory(_MEMORY_REMEDY):
            return cli.invoke(ctx) or 0
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except BrokenPipeError:  # the reader, such as `head`, has exited; redirect stdout so that the last flush works
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, RunError, DivergenceError, OSError, KeyboardInterrupt) as error:
        status, message = _status_and_message(error)
        # All ranks usually fail with the same error, so only the first one on each machine prints it. But every rank
        # reports a lost process, since the rank that died may be the first one.
        if os.environ.get("LOCAL_RANK", "0") == "0" or isinstance(error, LostProcessError):
            complain("\n".join([message, *getattr(error, "__notes__", ())]))
        return status


def main() -> NoReturn:
    follow_parent()
    tune_process()
    atexit.register(gc.freeze)  # otherwise Python spends half a second on collecting torch's modules as it exits
    for number in set(stop_signals()) - {signal.SIGINT}:  # SIGINT already raises KeyboardInterrupt
        signal.signal(number, _raise_stopped)
    logging.getLogger("fpharness").addHandler(logging.NullHandler())  # otherwise skips would be shown twice
    prepare_streams()
    try:
        sys.exit(run(sys.argv[1:]))
    except StoppedError as stop:  # a closing terminal sends SIGHUP twice, and the second can interrupt our message
        sys.exit(128 + stop.signal_number)
