"""The work behind ``evaluate``: load a test set, and run one model on it in several precisions or as exports."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from fpharness.errors import InputError, RunError, counted
from fpharness.kernels.backends.hardware import check_device
from fpharness.machine.devices import choose_device
from fpharness.numerics.modes import is_mode
from fpharness.numerics.plans import Plan
from fpharness.observer import SILENT, Observer
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.formats.readers import read_aligned
from fpharness.translation.data.settings import DataSettings
from fpharness.translation.experiments.inference import Trial
from fpharness.translation.export.served import format_of, open_export, runtime_of, weights_of
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.engine import Engine
from fpharness.translation.search.likelihood import encode_pairs, pair_losses


@dataclass(frozen=True)
class EvaluationSet:
    name: str
    sources: list[str]
    references: list[list[str]]  # one list of lines per reference file

    @classmethod
    def of_run(cls, run: RunFolder) -> "EvaluationSet":
        name = "the run's test set" if run.final_split == "test" else "the validation set, as the run has no test set"
        return cls(name, run.read_text(run.final_split, "src"), [run.read_text(run.final_split, "ref")])

    @classmethod
    def read(cls, src: str, refs: tuple[str, ...], settings: DataSettings, observer: Observer) -> "EvaluationSet":
        tables = [list(read_aligned(src, ref, settings, observer.note)) for ref in refs]
        # The reader drops trailing pairs that are blank on both sides, so the tables can differ in length.
        longest = max(tables, key=len)
        if not longest:
            raise InputError(f"{src} is empty, so there is nothing to score.")
        references = [[row.target for row in rows] + [""] * (len(longest) - len(rows)) for rows in tables]
        return cls(src, [row.source for row in longest], references)

    def without_blank_sources(self) -> "EvaluationSet":
        keep = [bool(source.strip()) for source in self.sources]
        if not any(keep):
            raise InputError(f"{self.name} has only blank sources, so there is nothing to score.")
        references = [list(compress(lines, keep)) for lines in self.references]
        return EvaluationSet(self.name, list(compress(self.sources, keep)), references)

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Return each source with each of its references, one reference file after the other."""
        return [pair for lines in self.references for pair in zip(self.sources, lines, strict=True)]

    def __str__(self) -> str:
        several = f", each with {len(self.references)} references" if len(self.references) > 1 else ""
        return f"{self.name} ({counted(len(self.sources), 'sentence')}{several})"


def run_trials(
    entries: list[str],
    load: Callable[[str], tuple[Engine, str]],
    recipe: Recipe,
    test: EvaluationSet,
    device: str | None,
    observer: Observer,
) -> dict[str, Trial]:
    """Translate and score ``test`` once per entry, which is a mode's name or an export's folder.

    ``load(mode)`` returns the run's model in that mode, and a description of its weights.
    """
    formats = {entry: format_of(Path(entry)) for entry in entries if not is_mode(entry, recipe.precision.modes)}
    for entry in entries:  # refuse an unsupported mode before any slow work starts
        if entry not in formats:
            check_device(Plan.parse(entry, modes=recipe.precision.modes), choose_device(device))
    trials = {}
    for entry in entries:
        engine, weights = load("fp32" if entry in formats else entry)
        hypotheses: list[str] | None
        if entry in formats:
            observer.note(f"Scoring the export {entry} in {formats[entry]} on {test}.")
            if (exported := weights_of(Path(entry))) not in (None, weights):
                observer.note(
                    f"Warning: {entry} has {exported}, but the run is scored with {weights}. So its verdict also "
                    "covers that difference. To judge the export alone, name its run and its --checkpoint."
                )
            with runtime_of(formats[entry], bool(recipe.model.pretrained), f"Cannot run {entry}"):
                served, pairs = open_export(Path(entry), engine, recipe), encode_pairs(engine, test.pairs, SILENT)
                by_pair = served.losses(pairs), np.array([len(target) - 1 for _, target in pairs])
                hypotheses = served.translate(test.sources, observer)
        else:
            observer.note(f"Scoring {weights} in {engine.precision} on {test}.")
            by_pair, hypotheses = pair_losses(engine, test.pairs, SILENT), None
            with suppress(RunError):  # its output is not finite
                hypotheses = engine.translate(test.sources, observer)
        losses, tokens = (values.reshape(len(test.references), -1).sum(0) for values in by_pair)
        trials[entry] = Trial(losses, tokens, hypotheses)
    return trials
