"""What a run reports as it goes, and ``events.jsonl``, where it is kept."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fpharness.numerics.histogram import LayerGradients
from fpharness.storage import to_json


@dataclass(frozen=True, kw_only=True)
class Event:
    attempt: int = 0
    update: int = 0
    elapsed: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        return {"event": type(self).__name__.lower(), **asdict(self)}


@dataclass(frozen=True)
class Start(Event):
    """A process took up the run, at its beginning or at a checkpoint."""

    precision: str
    device: str
    processes: int
    accumulate: int
    parameters: int
    planned_updates: int
    batches_per_epoch: int
    skipped_before: int


@dataclass(frozen=True)
class Step(Event):
    loss: float  # per target token
    lr: float
    grad_norm: float
    loss_scale: float
    streak: int
    tokens: int
    seconds: float
    epoch: float
    weight_norm: float | None  # every train.log_every updates
    loss_norms: dict[str, float]


@dataclass(frozen=True)
class Skip(Event):
    reason: str
    parameters: list[str]
    loss_scale: float
    new_scale: float
    lines: dict[str, list[int]]  # by file
    tokens_lost: int
    retry: bool
    calibrating: bool  # no update has been applied yet
    seconds: float


@dataclass(frozen=True)
class Scale(Event):
    old: float
    new: float


@dataclass(frozen=True)
class Gradients(Event):
    loss_scale: float
    layers: dict[str, LayerGradients]


@dataclass(frozen=True)
class Alert(Event):
    message: str


@dataclass(frozen=True)
class Validation(Event):
    loss: float
    nll: float
    bleu: float | None
    best: bool
    epoch: float


@dataclass(frozen=True)
class Checkpoint(Event):
    path: str


def _whole_lines(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each event and the offset of its end. A kill or a full disk can leave half a line, which ends the log."""
    if not path.exists():
        return
    offset = 0
    with path.open("rb") as file:
        for line in file:
            try:
                event = json.loads(line)
            except ValueError:
                return
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            yield event, offset


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    return (event for event, _ in _whole_lines(path))


class EventLog:
    """Appends to the log, after cutting off what came after ``attempt``: those attempts are about to be repeated."""

    def __init__(self, path: Path, attempt: int) -> None:
        end, self.elapsed = 0, 0.0
        for event, offset in _whole_lines(path):
            if event["attempt"] > attempt:
                break
            end, self.elapsed = offset, event["elapsed"]
        self._file = path.open("ab", buffering=0)
        self._file.truncate(end)

    def write(self, event: Event) -> None:
        line = memoryview((to_json(event.to_dict()) + "\n").encode())
        while line:
            line = line[self._file.write(line) :]

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
