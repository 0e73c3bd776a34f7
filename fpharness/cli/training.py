"""The ``train`` and ``reproduce`` commands."""

import os
import shlex
from typing import TYPE_CHECKING, Any

import click

from fpharness.cli import options
from fpharness.cli.display import Display
from fpharness.cli.output import format_duration, say, say_scores, warn
from fpharness.errors import DivergenceError, InputError, RunError
from fpharness.machine.launch import run_on_many
from fpharness.machine.memory import require_memory
from fpharness.observer import SILENT
from fpharness.run.files.folder import RunFolder
from fpharness.run.files.summary import PrecisionHistory, Summary

if TYPE_CHECKING:
    from fpharness.translation.training.session import Session

_MAX_PROCESSES = 256
_PROCESS_BYTES = 2**27  # a lower bound on each process's memory: importing torch takes more

_out = click.option("--out", type=options.PATH, metavar="DIR", help="The run folder. By default, a new one in runs/.")
_resume = click.option("--resume", is_flag=True, help="Continue the run in --out.")
_nproc = click.option(
    "--nproc", type=click.IntRange(1, _MAX_PROCESSES), default=1, metavar="N", help="Train in N local processes."
)


@click.command()
@click.argument("recipe", required=False)
@options.precision_or_plan
@_out
@_resume
@click.option("--init-from", metavar="RUN", help="Fine-tune from another run's weights and tokenizer.")
@options.pretrained
@options.lora
@click.option("--no-eval", is_flag=True, help="Skip validation and the final test.")
@_nproc
@options.common
@options.trust_code
def train(**flags: Any) -> int:
    """Train a translation model, and score it on its test set.

    RECIPE is a TOML file of settings, or a name from `fpharness recipes`. The default is `small` if you name training
    files, and otherwise `demo`, which trains on a synthetic corpus.
    """
    if _must_launch_ranks(flags):
        return _launch_ranks(flags["nproc"])
    run, summary = _train(flags)
    if _is_rank_zero():
        _say_summary(run, summary)
        _say_next_step(run, summary)
    return 0


@click.command()
@click.argument("recipe")
@options.precision_or_plan
@_out
@_resume
@_nproc
@options.common
@options.trust_code
def reproduce(**flags: Any) -> int:
    """Train RECIPE, and check that its score is in the range that the recipe expects.

    The exit status is 4 if it is not.
    """
    if _must_launch_ranks(flags):
        return _launch_ranks(flags["nproc"])
    from fpharness.translation.experiments.reproduce import judge
    from fpharness.translation.search.scoring import LABELS

    run, summary = _train(flags, reproducing=True)
    if not _is_rank_zero():
        return 0
    _say_summary(run, summary)
    result = judge(flags["recipe"], run)
    say(f"\n{result.recipe}, by {LABELS[result.metric]}")
    say(f"  this run   {result.score:.2f}")
    say(f"  expected   {result.low or 0:.2f} to {100 if result.high is None else result.high:.2f}")
    say("  published  " + (f"{result.published:.2f}, {result.published_by}" if result.published else "none"))
    say("  overrides  " + (", ".join(f"{key} = {value}" for key, value in result.overrides.items()) or "none"))
    if result.passed:
        say("PASS: inside the range.", "bold green")
        return 0
    say("FAIL: outside the range.", "bold red")
    return 4


def _must_launch_ranks(flags: dict[str, Any]) -> bool:
    return flags["nproc"] > 1 and "RANK" not in os.environ


def _launch_ranks(count: int) -> int:
    require_memory(count * _PROCESS_BYTES, f"Running {count} processes", "Lower --nproc.")
    return run_on_many(click.get_current_context().obj, count)


def _is_rank_zero() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _train(flags: dict[str, Any], reproducing: bool = False) -> tuple[RunFolder, Summary]:
    from fpharness.translation.experiments.reproduce import check_reproducible
    from fpharness.translation.training.request import Request
    from fpharness.translation.training.session import Session

    changes = options.training_changes(flags)
    request = Request(flags["recipe"], changes, flags["out"], flags["resume"], flags["device"], flags["trust_code"])
    with Display() as display:
        session = Session(request, display)
        if reproducing:
            check_reproducible(request.name, session.recipe)
        try:
            summary = session.train()
        except (RunError, DivergenceError, OSError, MemoryError, KeyboardInterrupt) as error:
            if session.run is not None:
                command = _resume_command(session, session.run, flags, reproducing)
                diverged = isinstance(error, DivergenceError) and _is_rank_zero()
                error.add_note(_explain_divergence(session.run, flags, command) if diverged else f"To go on: {command}")
            raise
    assert session.run is not None
    return session.run, summary


def _resume_command(session: "Session", run: RunFolder, flags: dict[str, Any], reproducing: bool) -> str:
    words = ["fpharness", "reproduce", flags["recipe"]] if reproducing else ["fpharness", "train"]
    words += ["--resume", "--out", str(run.path)]
    words += ["--nproc", str(flags["nproc"])] if flags["nproc"] > 1 else []
    words += ["--device", flags["device"]] if flags["device"] else []
    words += ["--trust-code"] if session.recipe.model.is_users_class else []
    return shlex.join(words)


def _explain_divergence(run: RunFolder, flags: dict[str, Any], command: str) -> str:
    from fpharness.translation.experiments.replay import replay

    saved = f"The failing state and batch are saved. To repeat the diagnosis: fpharness replay {run.quoted}"
    try:
        found = replay(run, SILENT, None, {}, flags["device"], trust_code=True)
    except (InputError, RuntimeError, MemoryError):  # for example, the model only fits in memory when sharded
        return saved
    if found.cause == "loss_exploded":  # the checkpoints may date from after the explosion, so do not resume
        return f"{found.explanation}\n{saved}\nStart again, with {found.resume_with}"
    return f"{found.explanation}\n{saved}\nTo go on: {command} {found.resume_with}"


def _say_summary(run: RunFolder, summary: Summary) -> None:
    from fpharness.translation.stored.opening import doubts_about_score, recipe_of

    skips = f"{summary.skipped:,} skipped"
    if summary.skipped:
        skips += f" ({summary.skipped_calibrating:,} while the loss scale settled, {summary.skipped_later:,} later)"
    recipe = recipe_of(run)
    say(f"Trained in {PrecisionHistory(run.events())}: {summary.updates:,} updates, {skips}.")
    memory = f"peak memory {summary.peak_memory_bytes / 2**20:,.0f} MiB, " if summary.peak_memory_bytes else ""
    say(
        f"{format_duration(summary.train_seconds)} at {summary.tokens_per_second or 0:,.0f} tokens/s, {memory}"
        f"final loss scale {summary.loss_scale or 1:,.10g}."
    )
    if scores := summary.scores_on(run.final_split):
        split = "validation set, as there is no test set" if run.final_split == "val" else "test set"
        say(f"On the {'synthetic ' if recipe.data.synthetic else ''}{split}, with {summary.scored_weights}:")
        say_scores(scores, first=recipe.expect.metric)
        if before := summary.before_training and summary.before_training.scores:
            say(
                f"Before training: BLEU {before.bleu:.2f}, chrF {before.chrf:.2f}. Training changed them by "
                f"{scores.bleu - before.bleu:+.2f} and {scores.chrf - before.chrf:+.2f}.",
                "bold",
            )
        for warning in doubts_about_score(run):
            warn(warning)


def _say_next_step(run: RunFolder, summary: Summary) -> None:
    from fpharness.translation.stored.opening import recipe_of

    sources = run.read_text(run.final_split, "src")
    if summary.scores_on(run.final_split) and recipe_of(run).data.synthetic:
        say()
        for source, hypothesis in zip(sources[:3], run.read_text(run.final_split, "hyp"), strict=False):
            say(f"  {source}\n    {hypothesis}")
    trust = " --trust-code" if recipe_of(run).model.is_users_class else ""
    example = shlex.quote(min(sources[:10], key=lambda source: abs(len(source) - 30)))  # a short sentence
    say(f"\nThe run is in {run.path}. Next:\n  echo {example} | fpharness translate {run.quoted}{trust}")
