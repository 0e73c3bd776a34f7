"""The ``evaluate`` command."""

import os
from typing import TYPE_CHECKING, Any

import click

from fpharness.advice.limits import check_loss_margin
from fpharness.cli import options
from fpharness.cli.display import Display
from fpharness.cli.output import say_columns, say_json, say_paragraph, say_scores, warn
from fpharness.cli.translation import load_model, open_run
from fpharness.errors import InputError
from fpharness.numerics.modes import MODES, find_mode

if TYPE_CHECKING:
    from fpharness.translation.experiments.inference import InferenceResult


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--src", metavar="FILE", help="The source sentences. By default, the run's test set.")
@click.option("--ref", "refs", metavar="FILE", multiple=True, help="Their reference translations. Repeatable.")
@options.loss_margin
@options.as_json
@options.decoding
def evaluate(src: str | None, refs: tuple[str, ...], loss_margin: float | None, as_json: bool, **flags: Any) -> None:
    """Measure the BLEU and chrF of the model in the folder RUN.

    Give --precision a list, such as fp32,fp16,int8, to find out whether each mode is as good as the first at
    inference. The list can also name the folder of an export, which then runs in its own runtime.
    """
    from fpharness.translation.experiments.evaluation import EvaluationSet, run_trials
    from fpharness.translation.experiments.inference import compare_trials
    from fpharness.translation.search.score_warnings import score_warnings
    from fpharness.translation.search.scoring import score
    from fpharness.translation.stored.opening import overlap_with

    entries = _entries_to_compare(flags["precision"])
    if not entries and loss_margin is not None:
        raise InputError("--loss-margin is for comparing modes. Name two or more, as in --precision fp32,fp16.")
    margin = check_loss_margin(loss_margin)
    run, recipe = open_run(flags)
    if bool(src) != bool(refs):
        raise InputError("Give --src and --ref together.")
    with Display() as display:
        test = EvaluationSet.read(src, refs, recipe.data.encoding, display) if src else EvaluationSet.of_run(run)
        if any(entry not in MODES for entry in entries):
            test = test.without_blank_sources()  # CTranslate2 gives any translation of a blank source a loss of zero
        if entries:

            def load(mode: str) -> tuple[Any, str]:
                return load_model(run, recipe, flags | {"precision": mode}, display)

            trials = run_trials(entries, load, recipe, test, flags["device"], display)
            hypotheses = trials[entries[0]].hypotheses or []
        else:
            engine, weights = load_model(run, recipe, flags, display)
            display.note(f"Scoring {weights} in {engine.precision} on {test}.")
            hypotheses = engine.translate(test.sources, display)
    if entries:
        (say_json if as_json else _say_result)(compare_trials(trials, test.references, recipe.score, margin))
    else:
        (say_json if as_json else say_scores)(score(hypotheses, test.references, recipe.score))
    for warning in score_warnings(hypotheses, test.references, recipe.score, overlap_with(run, test.sources)):
        warn(warning)


def _is_export(entry: str) -> bool:
    return bool(entry) and entry not in MODES and os.path.isdir(entry)  # noqa: PTH112 (pathlib raises for a long name)


def _entries_to_compare(precision: str | None) -> list[str]:
    """Return the modes and export folders in ``--precision``, or an empty list if it names at most one mode."""
    entries = [entry.strip() for entry in precision.split(",")] if precision else []
    if len(entries) == 1 and _is_export(entries[0]):
        entries.insert(0, "fp32")
    try:
        entries = [entry if _is_export(entry) else find_mode(entry).name for entry in entries]
    except InputError as error:
        raise InputError(f"{error} An entry can also be an export's folder.") from None
    if len(set(entries)) < len(entries):
        raise InputError("--precision names a mode twice. Name each once, as in fp32,fp16,bf16.")
    return entries if len(entries) > 1 else []


def _say_result(result: "InferenceResult") -> None:
    from fpharness.translation.experiments.inference import inference_rows

    say_columns(inference_rows(result))
    for label, metrics in result.modes.items():
        if metrics.held_out_loss.verdict not in ("baseline", "no_worse"):
            say_paragraph(f"{label}: {metrics.held_out_loss.reason}")
    say_paragraph(f"{result.answer} That covers inference with these weights, on similar text.")
    if any(label in MODES and label != "fp32" for label in result.modes):
        say_paragraph(
            "A mode's verdict does not cover an export, which rounds differently. Add its folder to --precision."
        )
