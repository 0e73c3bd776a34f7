"""``evaluate``."""

import os
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fpharness.advice.limits import DEFAULT_LOSS_MARGIN, check_loss_margin
from fpharness.cli import options
from fpharness.cli.experiments import loss_margin, say_columns
from fpharness.cli.output import say_json, say_paragraph, say_scores, warn
from fpharness.cli.translation import load_model, open_run
from fpharness.errors import InputError
from fpharness.numerics.modes import MODES, find_mode
from fpharness.observer import Observer

if TYPE_CHECKING:
    from fpharness.run.files.folder import RunFolder
    from fpharness.translation.experiments.inference import InferenceResult
    from fpharness.translation.recipe.schema import Recipe


@dataclass(frozen=True)
class _TestSet:
    name: str
    sources: list[str]
    references: list[list[str]]  # a list of lines for each file

    def without_blanks(self) -> "_TestSet":
        """CTranslate2 gives any translation of a blank source a loss of zero."""
        if not any(kept := [bool(source.strip()) for source in self.sources]):
            raise InputError(f"{self.name} has only blank sources, so there is nothing to score.")
        return _TestSet(self.name, [*compress(self.sources, kept)], [[*compress(own, kept)] for own in self.references])

    def __str__(self) -> str:
        several = f", each with {len(self.references)} references" if len(self.references) > 1 else ""
        return f"{self.name} ({len(self.sources):,} sentences{several})"


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--src", metavar="FILE", help="Source sentences. By default, the run's test set.")
@click.option("--ref", "refs", metavar="FILE", multiple=True, help="Their reference translations. Repeatable.")
@loss_margin
@options.as_json
@options.decoding
def evaluate(src: str | None, refs: tuple[str, ...], loss_margin: float | None, as_json: bool, **flags: Any) -> None:
    """Score a trained run with BLEU and chrF.

    With several modes, as in --precision fp32,fp16,bf16, say whether each is as good as the first at inference.
    An export's folder can stand among them, and is run in its own runtime.
    """
    from fpharness.cli.display import Display
    from fpharness.translation.search.score_warnings import score_warnings
    from fpharness.translation.search.scoring import score
    from fpharness.translation.stored.opening import overlap_with

    modes = _modes(flags["precision"], loss_margin)
    margin = check_loss_margin(DEFAULT_LOSS_MARGIN if loss_margin is None else loss_margin)
    run, recipe = open_run(flags)
    with Display() as display:
        test = _test_set(run, recipe, src, refs, display)
        if modes:
            test = test if set(modes) <= set(MODES) else test.without_blanks()
            result, hypotheses = _compare(run, recipe, test, modes, margin, flags, display)
        else:
            engine, which = load_model(run, recipe, flags, display)
            display.note(f"Scoring {which} in {engine.precision} on {test}.")
            hypotheses = engine.translate(test.sources, display)
    if modes:
        (say_json if as_json else _say_result)(result)
    else:
        (say_json if as_json else say_scores)(score(hypotheses, test.references, recipe.score))
    for warning in score_warnings(hypotheses, test.references, recipe.score, overlap_with(run, test.sources)):
        warn(warning)


def _is_export(entry: str) -> bool:
    return bool(entry) and entry not in MODES and os.path.isdir(entry)  # noqa: PTH112 (pathlib raises for a long name)


def _modes(precision: str | None, loss_margin: float | None) -> list[str]:
    """The modes and exports to compare; none if there is just one mode to score."""
    entries = [entry.strip() for entry in (precision or "").split(",")]
    entries = ["fp32", *entries] if len(entries) == 1 and _is_export(entries[0]) else entries
    try:
        modes = [entry if _is_export(entry) else find_mode(entry).name for entry in entries if precision]
    except InputError as error:
        raise InputError(f"{error} An entry can also be an export's folder.") from None
    if len(modes) < 2:
        if loss_margin is not None:
            raise InputError("--loss-margin is for comparing modes. Name two or more, as in --precision fp32,fp16.")
        return []
    if len(set(modes)) < len(modes):
        raise InputError("--precision names a mode twice. Name each once, as in fp32,fp16,bf16.")
    return modes


def _test_set(
    run: "RunFolder", recipe: "Recipe", src: str | None, refs: tuple[str, ...], observer: Observer
) -> _TestSet:
    from fpharness.translation.data.formats.readers import read_aligned

    if bool(src) != bool(refs):
        raise InputError("Give --src and --ref together.")
    if not src:
        name = "the run's test set" if run.final_split == "test" else "the validation set, as the run has no test set"
        return _TestSet(name, run.read_text(run.final_split, "src"), [run.read_text(run.final_split, "ref")])
    tables = [list(read_aligned(src, ref, recipe.data.encoding, note=observer.note)) for ref in refs]
    longest = max(tables, key=len)  # blank pairs at the end are left out, and another file may have a reference there
    if not longest:
        raise InputError(f"{src} is empty, so there is nothing to score.")
    references = [[row.target for row in rows] + [""] * (len(longest) - len(rows)) for rows in tables]
    return _TestSet(src, [row.source for row in longest], references)


def _compare(
    run: "RunFolder",
    recipe: "Recipe",
    test: _TestSet,
    modes: list[str],
    margin: float,
    flags: dict[str, Any],
    observer: Observer,
) -> tuple["InferenceResult", list[str]]:
    """Also the baseline's translations."""
    from fpharness.kernels.backends.hardware import check_device
    from fpharness.machine.devices import choose_device
    from fpharness.numerics.plans import Plan
    from fpharness.translation.experiments.inference import compare_trials, try_engine, try_export
    from fpharness.translation.export.opening import format_of, open_export
    from fpharness.translation.export.served import runtime_of

    formats = {entry: format_of(Path(entry)) for entry in modes if entry not in MODES}
    for mode in (mode for mode in modes if mode in MODES):
        check_device(Plan.parse(mode), choose_device(flags["device"]))
    trials = {}
    for mode in modes:
        engine, which = load_model(run, recipe, flags | {"precision": "fp32" if mode in formats else mode}, observer)
        if mode in formats:
            observer.note(f"Scoring the export {mode} in {formats[mode]} on {test}.")
            with runtime_of(formats[mode], bool(recipe.model.pretrained), f"Cannot run {mode}"):
                served = open_export(Path(mode), engine, recipe)
                trials[mode] = try_export(served, engine, test.sources, test.references, observer)
        else:
            observer.note(f"Scoring {which} in {engine.precision} on {test}.")
            trials[mode] = try_engine(engine, test.sources, test.references, observer)
    return compare_trials(trials, test.references, recipe.score, margin), trials[modes[0]].hypotheses or []


def _say_result(result: "InferenceResult") -> None:
    from fpharness.translation.experiments.inference import inference_rows

    say_columns(inference_rows(result))
    for label, metrics in result.modes.items():
        if (loss := metrics.held_out_loss).verdict not in ("baseline", "no_worse"):
            say_paragraph(f"{label}: {loss.reason}")
    say_paragraph(f"{result.answer} That covers inference with these weights, on text like this.")
    if set(result.modes) & set(MODES) - {"fp32"}:
        say_paragraph("A mode's verdict does not cover an export, which rounds otherwise. For that, name its folder.")
