"""``train`` and ``reproduce``."""

import os
import shlex
from typing import TYPE_CHECKING, Any

import click

from fpharness.cli import options
from fpharness.cli.output import duration, say, say_scores, warn
from fpharness.errors import DivergenceError, InputError, RunError
from fpharness.machine.launch import run_on_many
from fpharness.machine.memory import require_memory
from fpharness.numerics.plans import describe_plan
from fpharness.observer import SILENT

if TYPE_CHECKING:
    from fpharness.run.files.folder import RunFolder
    from fpharness.run.files.summary import Summary
    from fpharness.translation.training.session import Session

_MOST_PROCESSES = 256
_PROCESS_BYTES = 2**27  # less than torch alone takes

_out = click.option(
    "--out", type=options.PATH, metavar="DIR", help="The run folder. By default, a new one under runs/."
)
_resume = click.option("--resume", is_flag=True, help="Continue the run in --out.")
_nproc = click.option(
    "--nproc",
    type=click.IntRange(1, _MOST_PROCESSES),
    default=1,
    metavar="N",
    help="Train on N processes of this machine.",
)


@click.command()
@click.argument("recipe", required=False)
@options.precision
@_out
@_resume
@click.option("--init-from", metavar="RUN", help="Fine-tune from that run's weights and tokenizer.")
@options.pretrained
@options.lora
@click.option("--no-eval", is_flag=True, help="Leave out validation and the test.")
@_nproc
@options.common
@options.trust_code
def train(**flags: Any) -> int:
    """Train a model, and score it.

    RECIPE is a shipped name or a TOML file. Left out, it is demo (a synthetic corpus), or small when you name
    training files.
    """
    if _is_launcher(flags):
        return _launch(flags["nproc"])
    run, summary = _train(flags)
    if _leads():
        _say_summary(run, summary)
        _say_next(run, summary)
    return 0


@click.command()
@click.argument("recipe")
@options.precision
@_out
@_resume
@_nproc
@options.common
@options.trust_code
def reproduce(**flags: Any) -> int:
    """Train a recipe, and check its score against the expected range.

    The exit status is 4 if the score is outside it.
    """
    if _is_launcher(flags):
        return _launch(flags["nproc"])
    from fpharness.translation.experiments.reproduce import judge
    from fpharness.translation.search.scoring import LABELS

    run, summary = _train(flags, reproducing=True)
    if not _leads():
        return 0
    _say_summary(run, summary)
    result = judge(flags["recipe"], run)
    say(f"\n{result.recipe}, by {LABELS[result.metric]}")
    say(f"  this run   {result.score:.2f}")
    say(f"  expected   {result.low or 0:.2f} to {100 if result.high is None else result.high:.2f}")
    say("  published  " + (f"{result.published:.2f}, {result.published_by}" if result.published else "none"))
    say("  overrides  " + (", ".join(f"{key} = {value}" for key, value in result.overrides.items()) or "none"))
    say(*(("PASS: inside the range.", "bold green") if result.passed else ("FAIL: outside the range.", "bold red")))
    return 0 if result.passed else 4


def _is_launcher(flags: dict[str, Any]) -> bool:
    return flags["nproc"] > 1 and "RANK" not in os.environ


def _launch(count: int) -> int:
    require_memory(count * _PROCESS_BYTES, f"Running {count} processes", "Lower --nproc.")
    return run_on_many(click.get_current_context().obj, count)


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _train(flags: dict[str, Any], reproducing: bool = False) -> tuple["RunFolder", "Summary"]:
    from fpharness.cli.display import Display
    from fpharness.translation.experiments.reproduce import check_reproducible
    from fpharness.translation.training.request import Request
    from fpharness.translation.training.session import Session

    request = Request(
        flags["recipe"],
        options.recipe_changes(flags),
        flags["out"],
        flags["resume"],
        flags["device"],
        flags["trust_code"],
    )
    with Display() as display:
        session = Session(request, display)
        if reproducing:
            check_reproducible(request.name, session.recipe)
        try:
            summary = session.train()
        except (RunError, DivergenceError, OSError, MemoryError, KeyboardInterrupt) as error:
            if session.run is not None:
                command = _resume_command(session, session.run, flags, reproducing)
                diverged = isinstance(error, DivergenceError) and _leads()
                error.add_note(_diagnosis(session.run, flags, command) if diverged else f"To go on: {command}")
            raise
    assert session.run is not None
    return session.run, summary


def _resume_command(session: "Session", run: "RunFolder", flags: dict[str, Any], reproducing: bool) -> str:
    words = [
        "fpharness",
        *(["reproduce", flags["recipe"]] if reproducing else ["train"]),
        "--resume",
        "--out",
        str(run.path),
    ]
    words += ["--nproc", str(flags["nproc"])] if flags["nproc"] > 1 else []
    words += ["--device", flags["device"]] if flags["device"] else []
    return shlex.join(words + ["--trust-code"] * session.recipe.model.is_users_class)


def _diagnosis(run: "RunFolder", flags: dict[str, Any], command: str) -> str:
    from fpharness.translation.experiments.replay import replay

    saved = f"The failing state and batch are saved. To look again: fpharness replay {run.quoted}"
    try:
        found = replay(run, SILENT, None, {}, flags["device"], trust_code=True)
    except (InputError, RuntimeError, MemoryError):  # such as a model that fits in memory only when sharded
        return saved
    if found.cause == "loss_exploded":  # its checkpoints may be of the wreck
        return f"{found.explanation}\n{saved}\nStart again, with {found.resume_with}"
    return f"{found.explanation}\n{saved}\nTo go on: {command} {found.resume_with}"


def _say_summary(run: "RunFolder", summary: "Summary") -> None:
    from fpharness.translation.stored.opening import doubts_about_score, recipe_of

    skips = f"{summary.skipped:,} skipped"
    if summary.skipped:
        skips += f" ({summary.skipped_calibrating:,} while the scale settled, {summary.skipped_later:,} later)"
    precision = recipe_of(run).precision
    plan = describe_plan(summary.precision, precision.layers, precision.target)
    say(f"Trained in {plan}: {summary.updates:,} updates, {skips}.")
    say(
        f"{duration(summary.train_seconds)} at {summary.tokens_per_second or 0:,.0f} tokens/s, peak memory "
        f"{summary.peak_memory_bytes / 2**20:,.0f} MiB, final loss scale {summary.loss_scale or 1:,.10g}."
    )
    if scores := summary.scores_on(run.final_split):
        split = "validation set, as there is no test set" if run.final_split == "val" else "test set"
        say(f"On the {'synthetic ' if recipe_of(run).data.synthetic else ''}{split}, with {summary.scored_weights}:")
        say_scores(scores, first=recipe_of(run).expect.metric)
        if before := summary.before_training and summary.before_training.scores:
            say(
                f"Before training: BLEU {before.bleu:.2f}, chrF {before.chrf:.2f}. Training changed them by "
                f"{scores.bleu - before.bleu:+.2f} and {scores.chrf - before.chrf:+.2f}.",
                "bold",
            )
        for warning in doubts_about_score(run):
            warn(warning)


def _say_next(run: "RunFolder", summary: "Summary") -> None:
    from fpharness.translation.stored.opening import recipe_of

    sources = run.read_text(run.final_split, "src")
    if summary.scores_on(run.final_split) and recipe_of(run).data.synthetic:
        say()
        for source, hypothesis in zip(sources[:3], run.read_text(run.final_split, "hyp"), strict=False):
            say(f"  {source}\n    {hypothesis}")
    trust = " --trust-code" if recipe_of(run).model.is_users_class else ""
    example = shlex.quote(min(sources[:10], key=lambda source: abs(len(source) - 30)))
    say(f"\nThe run is in {run.path}. Next:\n  echo {example} | fpharness translate {run.quoted}{trust}")
