"""What a run reports as it goes, and ``events.jsonl``, where it is kept."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from fpharness.errors import InputError
from fpharness.json_record import Number
from fpharness.numerics.histogram import LayerGradients
from fpharness.numerics.plans import LayerPlan
from fpharness.storage import atomically, to_json

_TAIL_BYTES = 2**16


@dataclass
class Counts:
    """The numbers of attempts and of updates so far."""

    attempt: int = 0
    update: int = 0


@dataclass(frozen=True, kw_only=True)
class Event:
    attempt: int = 0
    update: int = 0
    elapsed: float = 0.0
    model: int = 0  # of a script's several, in the order of their first attempts. Each counts its own attempts

    def to_json(self) -> str:
        values = {"event": type(self).__name__.lower(), **dict.fromkeys(self.__dataclass_fields__), **vars(self)}
        for name in ("model", "flushed"):  # which are written only where they are set
            if not values.get(name, True):
                del values[name]
        return to_json(values)


@dataclass(frozen=True)
class Start(Event):
    """A process took up the run, at its beginning or at a checkpoint. A script does not tell its plans."""

    precision: str
    device: str
    processes: int
    accumulate: int | None
    parameters: int
    planned_updates: int | None
    batches_per_epoch: int | None
    skipped_before: int
    layer_modes: dict[str, str] = field(default_factory=dict)  # by pattern
    emulated: list[str] = field(default_factory=list)  # those of its narrow modes for which the device has no units
    target: str | None = None
    layer_plans: dict[str, LayerPlan] = field(default_factory=dict)  # by module, if any is narrow


@dataclass(frozen=True)
class Step(Event):
    loss: Number  # per target token, or a script's own. NaN if the script's loop bypasses the wrapper
    lr: Number
    grad_norm: Number
    loss_scale: Number
    streak: int
    tokens: int  # 0 in a script
    seconds: float
    epoch: float | None
    weight_norm: float | None  # every train.log_every updates
    loss_norms: dict[str, Number]


@dataclass(frozen=True)
class Skip(Event):
    reason: str
    parameters: list[str]
    loss_scale: Number
    new_scale: Number
    lines: dict[str, list[int]]  # by file
    tokens_lost: int
    retry: bool
    calibrating: bool  # no update has been applied yet
    seconds: float


@dataclass(frozen=True)
class Scale(Event):
    old: Number
    new: Number


@dataclass(frozen=True)
class Gradients(Event):
    loss_scale: Number
    layers: dict[str, LayerGradients]
    flushed: bool = False  # a whole FP16 tensor underflowed to zero

    def named_layers(self) -> dict[str, LayerGradients]:
        """Under names that no other model of the run has."""
        return {f"model {self.model + 1}: {name}" if self.model else name: layer for name, layer in self.layers.items()}


@dataclass(frozen=True)
class Alert(Event):
    message: str
    kind: str = "sinking"


@dataclass(frozen=True)
class Validation(Event):
    loss: Number
    nll: Number
    bleu: float | None
    best: bool
    epoch: float | None


@dataclass(frozen=True)
class Notice(Event):
    """A wrapper's warning about the model."""

    message: str
    kind: str = "note"  # or "overflow", for one that the model hides


@dataclass(frozen=True)
class Figures(Event):
    """A script's own, from ``run.log``."""

    values: dict[str, Number]


@dataclass(frozen=True)
class Checkpoint(Event):
    path: str


_KINDS = {kind.__name__.lower(): kind for kind in Event.__subclasses__()}


@cache
def _adapter(kind: str | None) -> TypeAdapter[Event]:
    return TypeAdapter(_KINDS[kind] if kind else Event)


def _parse(line: bytes) -> Event:
    """A kind that a later release added comes back as a bare ``Event``."""
    match json.loads(line):  # pydantic's own JSON parser refuses the surrogates of a file name that is not UTF-8
        case {"event": str(kind)} as fields:
            return _adapter(kind if kind in _KINDS else None).validate_python(fields)
    raise ValueError("not an event")


def _whole_lines(path: Path) -> Iterator[tuple[Event, int]]:
    """Each event and the offset of its end. A kill or a full disk can leave half a line, which ends the log."""
    if not path.exists():
        return
    offset = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            try:
                event = _parse(line)
            except (json.JSONDecodeError, UnicodeDecodeError):
                return
            except (ValueError, RecursionError):
                raise InputError(f"{path} is damaged at line {number}. Copy the run folder again.") from None
            offset += len(line)
            yield event, offset


def read_events(path: Path) -> Iterator[Event]:
    """The events of the kinds above, a line at a time."""
    return (event for event, _ in _whole_lines(path) if type(event) is not Event)


def last_update(path: Path) -> int:
    """How far a log that is being written has come, from its tail alone; 0 if that does not tell."""
    with suppress(OSError, ValueError, IndexError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return _parse(file.read().split(b"\n")[-2]).update
    return 0


class EventLog:
    """Appends to the log, after cutting off what came after ``attempt``: those attempts are about to be repeated."""

    def __init__(self, path: Path, attempt: int) -> None:
        end, self.elapsed = 0, 0.0
        for event, offset in _whole_lines(path):
            if event.attempt > attempt:
                break
            end, self.elapsed = offset, max(self.elapsed, event.elapsed)
        if path.exists() and path.stat().st_nlink > 1:  # as after `cp -al`: the other names keep their content
            with atomically(path) as draft:
                shutil.copyfile(path, draft)
        self._file = path.open("ab", buffering=0)
        self._file.truncate(end)

    def write(self, *events: Event) -> None:
        line = memoryview("".join(event.to_json() + "\n" for event in events).encode())
        while line:
            line = line[self._file.write(line) :]

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
