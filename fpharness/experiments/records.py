"""A run as a report sees it, read from its folder alone, whether or not it has finished."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fpharness.experiments.verdict import sentence_counts
from fpharness.recipe.files import keys_of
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
        self.events: dict[str, list[dict[str, Any]]] = defaultdict(list)
        events = list(run.events())
        for event in events:
            self.events[event["event"]].append(event)
        self.summary = run.summary() or {**summarize_log(events), "status": "unfinished"}
        self.scores = self.summary.get(run.final_split)

    def steps(self, key: str) -> np.ndarray:
        return np.array([step[key] for step in self.events["step"]], float)

    @cached_property
    def loss_curve(self) -> np.ndarray:
        planned = max((start["planned_updates"] for start in self.events["start"]), default=1)
        return smoothed(self.steps("loss"), max(1, planned // 25))

    @property
    def tokens_per_second(self) -> float | None:
        warm = slice(min(WARM_UP_UPDATES, len(self.events["step"]) // 2), None)
        seconds = self.steps("seconds")[warm].sum()
        return float(self.steps("tokens")[warm].sum() / seconds) if seconds else None

    def seconds_to(self, loss: float) -> float | None:
        """The training time, skips included, until the smoothed loss first reaches ``loss``."""
        reached = np.flatnonzero(self.loss_curve <= loss)
        if not len(reached):
            return None
        attempt = self.events["step"][reached[0]]["attempt"]
        return sum(e["seconds"] for e in (*self.events["step"], *self.events["skip"]) if e["attempt"] <= attempt)

    def text(self, kind: str) -> list[str]:
        return self.run.read_text(self.run.final_split, kind)

    @cached_property
    def counts(self) -> np.ndarray:
        return sentence_counts(self.text("hyp"), self.text("ref"), self.recipe.score.tokenize)


def group_runs(runs: Sequence[RunFolder]) -> dict[str, list[RunRecord]]:
    """Runs that differ only in their seed form a group. It is named after its precision if that tells it apart."""
    groups: list[tuple[dict[str, Any], list[RunRecord]]] = []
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
