"""The ``evaluate`` command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fpharness.advice.limits import check_loss_margin
from fpharness.cli import options
from fpharness.cli.display import Display
from fpharness.cli.output import say, say_columns, say_json, say_paragraph, say_scores, warn
from fpharness.cli.translation import load_model
from fpharness.errors import InputError
from fpharness.numerics.modes import OwnModes, find_mode, is_mode
from fpharness.observer import SILENT
from fpharness.storage import write_file

if TYPE_CHECKING:
    from fpharness.translation.experiments.inference import InferenceResult
    from fpharness.translation.experiments.side_by_side import SideBySide
    from fpharness.translation.experiments.systems import EvaluationSet, System
    from fpharness.translation.search.settings import ScoreSettings


class _WithoutTestOption(click.Command):
    """Refuses the ``--test`` options of ``train``, and suggests ``--src`` and ``--ref``.

    Left to itself, click would suggest ``--set``.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if any(word.startswith("--test") for word in args):
            raise InputError("`evaluate` takes a test set as a file for each side: --src FILE --ref FILE.")
        return super().parse_args(ctx, args)


@click.command(cls=_WithoutTestOption)
@click.argument("runs", metavar="RUN...", type=options.PATH, nargs=-1, required=True)
@click.option("--src", metavar="FILE", help="The source sentences. By default, the run's test set.")
@click.option("--ref", "refs", metavar="FILE", multiple=True, help="Their reference translations. Repeatable.")
@click.option("--output", type=options.PATH, metavar="FILE", help="Also write the table as .md, .tex or .csv.")
@click.option(
    "--set-for",
    type=(options.PATH, str),
    metavar="RUN KEY=VALUE",
    multiple=True,
    help="Like --set, but for only one of the systems. Repeatable.",
)
@options.loss_margin
@options.as_json
@options.decoding
def evaluate(runs: tuple[Path, ...], src: str | None, refs: tuple[str, ...], **flags: Any) -> None:
    """Measure the BLEU and chrF of RUN, which is a run's folder, or a pretrained model's name or folder.

    Several are scored side by side on one test set, and tested against the first with the paired bootstrap.

    Give --precision a list, such as fp32,fp16,int8, to find out whether each mode is as good as the first at
    inference. The list can also name the folder of an export, which then runs in its own runtime.
    """
    from fpharness.translation.experiments.systems import EvaluationSet, open_systems, shared_scoring, shared_test_set
    from fpharness.translation.recipe.files import parse_assignments

    if bool(src) != bool(refs):
        raise InputError("Give --src and --ref together.")
    named = flags["set_for"]
    own = {path: parse_assignments(text for other, text in named if other == path) for path, _ in named}
    with Display() as display:
        systems = open_systems(runs, parse_assignments(flags["assignments"]), own, flags["trust_code"], display)
        entries = _entries_to_compare(flags["precision"], systems[0].recipe.precision.modes)
        _check_usage(len(runs), entries, flags)
        settings = shared_scoring(systems)
        test = EvaluationSet.read(src, refs, systems[0].recipe.data, display) if src else shared_test_set(systems)
    if entries:
        _compare_modes(systems[0], entries, test, flags)
    else:
        _score_systems(systems, test, settings, flags)


def _check_usage(systems: int, entries: list[str], flags: dict[str, Any]) -> None:
    from fpharness.translation.experiments.side_by_side import TABLES

    if not entries and flags["loss_margin"] is not None:
        raise InputError("--loss-margin is for comparing modes. Name two or more, as in --precision fp32,fp16.")
    if entries and systems > 1:
        raise InputError("Compare either several runs in one --precision, or one run in several.")
    if flags["ensemble"] and systems > 1:
        raise InputError("--ensemble would add its runs to each of the systems. Evaluate the ensemble by itself.")
    if output := flags["output"]:
        options.check_output(output)
        if entries:
            raise InputError("--output writes a table of systems. To keep a comparison of modes, use --json.")
        if output.suffix.lower() not in TABLES:
            raise InputError(f"The format of --output follows its suffix. Use one of {', '.join(TABLES)}.")


def _score_systems(
    systems: list["System"], test: "EvaluationSet", settings: "ScoreSettings", flags: dict[str, Any]
) -> None:
    from fpharness.translation.experiments.side_by_side import TABLES, Output, compare_systems
    from fpharness.translation.experiments.systems import sources_for, tags_in
    from fpharness.translation.search.scoring import score
    from fpharness.translation.search.significance import check_size
    from fpharness.translation.stored.opening import checkpoints_to_average, newest_checkpoints

    several, tags, outputs = len(systems) > 1, tags_in(test, systems), {}
    if several or flags["output"]:
        check_size(len(test.sources))
    # Check the later runs for enough checkpoints now, before the first system spends time on translating.
    for later in systems[1:]:
        if later.run and (count := checkpoints_to_average(flags["checkpoint"])):
            newest_checkpoints(later.run, count, SILENT)
    with Display() as display:
        sources = {system.name: sources_for(system, test, tags, display) for system in systems}
        for system in systems:
            no_checkpoint = {"checkpoint": None} if not system.run and any(each.run for each in systems) else {}
            engine, weights = load_model(system.model, system.recipe, flags | no_checkpoint, display)
            display.note(f"{f'{system.name}: ' * several}Scoring {weights} in {engine.precision} on {test}.")
            hypotheses = engine.translate(sources[system.name], display)
            outputs[system.name] = Output(str(system.model.path), weights, engine.precision, hypotheses)
            del engine  # so that only one model is in memory
    if not several:
        (say_json if flags["as_json"] else say_scores)(score(hypotheses, test.references, settings, tags))
    if several or flags["output"]:
        result = compare_systems(outputs, test, tags, settings)
        if several:
            (say_json if flags["as_json"] else _say_systems)(result)
        if output := flags["output"]:
            write_file(output, TABLES[output.suffix.lower()](result))
    doubts = {
        system.name: system.doubts(sources[system.name], outputs[system.name].hypotheses, test, settings)
        for system in systems
    }
    for doubt in dict.fromkeys(doubt for own in doubts.values() for doubt in own):
        names = [name for name, own in doubts.items() if doubt in own]
        warn(doubt if len(names) == len(systems) else f"For {', '.join(names)}: {doubt}")


def _say_systems(result: "SideBySide") -> None:
    from fpharness.compare.report.table import signature_lines
    from fpharness.translation.experiments.side_by_side import method_of, rows_of

    say_columns(rows_of(result))
    say_paragraph(result.answer)
    say_paragraph(method_of(result))
    for line in signature_lines(result.signatures):
        say(line, "dim")


def _compare_modes(system: "System", entries: list[str], test: "EvaluationSet", flags: dict[str, Any]) -> None:
    from fpharness.translation.experiments.inference import compare_trials, run_trials

    margin, recipe = check_loss_margin(flags["loss_margin"]), system.recipe
    modes = recipe.precision.modes
    if any(_is_export(entry, modes) for entry in entries):
        test = test.without_blank_sources()  # CTranslate2 gives any translation of a blank source a loss of zero
    with Display() as display:

        def load(mode: str) -> tuple[Any, str]:
            return load_model(system.model, recipe, flags | {"precision": mode}, display)

        trials = run_trials(entries, load, recipe, test, flags["device"], display)
    result = compare_trials(trials, test.references, recipe.score, margin)
    say_json(result) if flags["as_json"] else _say_modes(result, modes)
    for doubt in system.doubts(test.sources, trials[entries[0]].hypotheses or [], test, recipe.score):
        warn(doubt)


def _is_export(entry: str, modes: OwnModes) -> bool:
    return bool(entry) and not is_mode(entry, modes) and os.path.isdir(entry)  # noqa: PTH112 (pathlib raises for a long name)


def _entries_to_compare(precision: str | None, modes: OwnModes) -> list[str]:
    """Return the modes and export folders in ``--precision``, or an empty list if it names at most one mode."""
    entries = [entry.strip() for entry in precision.split(",")] if precision else []
    if len(entries) == 1 and _is_export(entries[0], modes):
        entries.insert(0, "fp32")
    try:
        entries = [entry if _is_export(entry, modes) else find_mode(entry, modes).name for entry in entries]
    except InputError as error:
        raise InputError(f"{error} An entry can also be an export's folder.") from None
    if len(set(entries)) < len(entries):
        raise InputError("--precision names a mode twice. Name each once, as in fp32,fp16,bf16.")
    return entries if len(entries) > 1 else []


def _say_modes(result: "InferenceResult", modes: OwnModes) -> None:
    from fpharness.translation.experiments.inference import inference_rows

    say_columns(inference_rows(result))
    for label, metrics in result.modes.items():
        if metrics.held_out_loss.verdict not in ("baseline", "no_worse"):
            say_paragraph(f"{label}: {metrics.held_out_loss.reason}")
    say_paragraph(f"{result.answer} That covers inference with these weights, on similar text.")
    if any(label != "fp32" and is_mode(label, modes) for label in result.modes):
        say_paragraph(
            "A mode's verdict does not cover an export, which rounds differently. Add its folder to --precision."
        )
