"""``run.advise``: choosing a mode for each layer of a script's models, from batches that the script provides."""

import os
import shlex
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from fpharness.advice.layers import GROUPS, affordable_work, grouped, layers_of
from fpharness.advice.losses import LossFunction
from fpharness.advice.question import Question
from fpharness.advice.result import Advice, compare_options, plan_text, prediction_tables
from fpharness.advice.search import advice_for
from fpharness.advice.sensitivity import Subject
from fpharness.advice.terms import OWN_UNIT
from fpharness.errors import InputError
from fpharness.numerics.modes import Mode, OwnModes
from fpharness.numerics.targets import Target
from fpharness.numerics.tensors import device_of, is_sharded
from fpharness.observer import SILENT
from fpharness.precision.notices import warn
from fpharness.run.files.events import Step
from fpharness.run.files.folder import RunFolder, refuse_if_in_a_comparison, refuse_if_in_a_run
from fpharness.run.journal import current_world
from fpharness.run.tracker import Tracker
from fpharness.storage import write_file

BATCHES = (2, 4)  # the fewest and the most batches in each of the two samples that the advice is measured on


@dataclass(frozen=True, repr=False)
class PlanAdvice:
    """An advised plan. Print it, or pass its attributes to ``Run`` or ``wrap`` as the arguments of the same names."""

    details: Advice

    @property
    def precision(self) -> str:
        return self.details.plan.mode

    @property
    def backward(self) -> str | None:
        return self.details.plan.backward

    @property
    def switch_at(self) -> int | None:
        """The last update before the switch, in a run that is ``self.updates`` long."""
        fraction = self.details.plan.switch_at
        return None if fraction is None else round(fraction * self.updates)

    @property
    def switch_to(self) -> str | None:
        return self.details.plan.switch_to

    @property
    def layers(self) -> dict[str, str]:
        return dict(self.details.plan.layers)

    @property
    def modes(self) -> OwnModes:
        """The definitions of your own modes that the plan uses."""
        return self.details.plan.modes

    @property
    def target(self) -> str | None:
        return self.details.plan.target

    @property
    def predicted_rise(self) -> float:
        return self.details.plan.forecast.predicted_difference

    @property
    def interval(self) -> tuple[float, float]:
        """The range of the predicted rise in loss, given the noise of the batches and the prediction's usual error."""
        return self.details.plan.forecast.low, self.details.plan.forecast.high

    @property
    def updates(self) -> int:
        """The number of updates in the run that the plan is for."""
        return self.details.horizon or self.details.update

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as a TOML file, which ``compare`` accepts as an arm."""
        refuse_if_in_a_run(file := Path(path))
        refuse_if_in_a_comparison(file)
        if current_world().leads:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_file(file, plan_text(self.details))

    def __repr__(self) -> str:
        advice = self.details
        tables = [f"{title}\n{_aligned(rows)}" for title, rows in prediction_tables(advice).items()]
        command = shlex.join(["fpharness", "compare", *compare_options(advice, "advised.toml")])
        length = ", with {updates} for its length" if advice.horizon else ""
        check = f"To check it, save it as advised.toml, and run your script's COMMAND like this{length}:"
        paragraphs = (textwrap.fill(text, 110) for text in (advice.answer, advice.caveat))
        return "\n\n".join([*tables, *paragraphs, f"{check}\n  {command} -- COMMAND"])


def _aligned(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for label, *cells in rows)
    return "\n".join(lines)


def advise_on(
    run: RunFolder,
    trackers: Sequence[Tracker],
    losses: LossFunction,
    batches: Iterable[Any],
    margin: float,
    modes: Mapping[str, Mode],
    target: Target | None,
    horizon: int | None,
) -> PlanAdvice:
    """Measure the layers and choose a plan. With several processes, the leader measures and all get its result."""
    moments = {param: moment for tracker in trackers for param, moment in tracker.second_moments().items()}
    subject = Subject([tracker.wrapper for tracker in trackers], losses, moments)
    if not subject.params:
        raise InputError("advise needs a model that learns. Call run.wrap(model), and train it first.")
    if any(map(is_sharded, subject.params)):
        raise InputError("advise cannot measure a sharded model. Ask in a run on one process, or with DDP.")
    if len(taken := list(islice(batches, 2 * BATCHES[1]))) < BATCHES[0]:
        raise InputError(f"advise needs {BATCHES[0]} batches or more, and does best with {2 * BATCHES[1]}.")
    training_losses = [event.loss for event in run.events() if isinstance(event, Step) and not event.model]

    def measure() -> Advice:
        layers = layers_of(subject, taken[:1], modes, target)
        passes = affordable_work(device_of(trackers[0].wrapper.model)) / sum(own.work for own in layers) / len(modes)
        groups = grouped(layers, int(min(max(passes / BATCHES[1], GROUPS[0]), GROUPS[1])))
        count = int(min(max(passes / len(groups), BATCHES[0]), BATCHES[1]))
        count = min(count, max(BATCHES[0], len(taken) // 2))  # the plan is checked on batches that did not choose it
        if len(taken) < 2 * count:
            warn(f"With under {2 * count} batches, advise checks its plan on those that chose it, and is optimistic.")
        samples = taken[:count], taken[-count:]
        question = Question(
            str(run.path), subject, training_losses, groups, samples, modes, margin, OWN_UNIT, target, horizon
        )
        return advice_for(question, SILENT)

    return PlanAdvice(current_world().on_leader(measure))
