"""A run as a report sees it, read from its folder alone, whether or not it has finished."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fpharness.experiments.verdict import sentence_counts
from fpharness.recipe.files import Keys, keys_of
from fpharness.run.events import Gradients, Skip, Start, Step
from fpharness.run.folder import RunFolder
from fpharness.run.summary import summarize_log

WARM_UP_UPDATES = 10  # left out of speeds: caches and kernels are still being set up


def smoothed(values: np.ndarray, window: int) -> np.ndarray:
    """The mean of each value and those just before it."""
    sums = np.concatenate([[0], np.cumsum(values)])
    ends = np.arange(1, len(values) + 1)
    starts = np.maximum(0, ends - window)
    return (sums[ends] - sums[starts]) / (ends - starts)


class RunRecord:
    def __init__(self, run: RunFolder) -> None:
        self.run, self.recipe = run, run.recipe()
        self.steps: list[Step] = []
        self.skips: list[Skip] = []
        self.last_probe: Gradients | None = None
        self._planned_updates = 1
        for event in run.events():
            match event:
                case Step():
                    self.steps.append(event)
                case Skip():
                    self.skips.append(event)
                case Gradients():
                    self.last_probe = event
                case Start():
                    self._planned_updates = max(self._planned_updates, event.planned_updates)
        self.summary = run.summary()  # None while it is unfinished
        self.figures = self.summary or summarize_log(run.events())
        self.scores = self.summary.scores_on(run.final_split) if self.summary else None

    @property
    def attempts(self) -> list[Step | Skip]:
        return [*self.steps, *self.skips]

    @property
    def step_tokens(self) -> np.ndarray:
        return np.array([step.tokens for step in self.steps], float)

    @property
    def step_seconds(self) -> np.ndarray:
        return np.array([step.seconds for step in self.steps], float)

    @cached_property
    def loss_curve(self) -> np.ndarray:
        return smoothed(np.array([step.loss for step in self.steps], float), max(1, self._planned_updates // 25))

    @property
    def tokens_per_second(self) -> float | None:
        warm = slice(min(WARM_UP_UPDATES, len(self.steps) // 2), None)
        seconds = self.step_seconds[warm].sum()
        return float(self.step_tokens[warm].sum() / seconds) if seconds else None

    def seconds_to(self, loss: float) -> float | None:
        """The training time, skips included, until the smoothed loss first reaches ``loss``."""
        reached = np.flatnonzero(self.loss_curve <= loss)
        if not len(reached):
            return None
        attempt = self.steps[reached[0]].attempt
        return sum(event.seconds for event in self.attempts if event.attempt <= attempt)

    def text(self, kind: str) -> list[str]:
        return self.run.read_text(self.run.final_split, kind)

    @cached_property
    def counts(self) -> np.ndarray:
        return sentence_counts(self.text("hyp"), self.text("ref"), self.recipe.score.tokenize)


def group_runs(runs: Sequence[RunFolder]) -> dict[str, list[RunRecord]]:
    """Runs that differ only in their seed form a group. It is named after its precision if that tells it apart."""
    groups: list[tuple[Keys, list[RunRecord]]] = []
    for record in map(RunRecord, runs):
        settings = {key: value for key, value in keys_of(record.recipe).items() if key not in ("seed", "data.dir")}
        for theirs, members in groups:
            if theirs == settings and all(member.recipe.seed != record.recipe.seed for member in members):
                members.append(record)
                break
        else:
            groups.append((settings, [record]))
    labels = [members[0].recipe.precision.mode for _, members in groups]
    for rename in (lambda path: path.resolve().name, str):
        if len(set(labels)) < len(labels):
            labels = [f"{m[0].recipe.precision.mode} ({rename(m[0].run.path)})" for _, m in groups]
    return {label: members for label, (_, members) in zip(labels, groups, strict=True)}
