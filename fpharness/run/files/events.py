"""The events that a run reports as it trains, and ``events.jsonl``, in which they are logged."""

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
_LEFT_OUT_WHILE_EMPTY = ("model", "flushed", "switch_at", "switch_fraction", "later_layer_plans", "scores")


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
    model: int = 0  # a script's models are numbered in the order that they start to train. Each has its own counts

    def to_json(self) -> str:
        values = {"event": type(self).__name__.lower(), **dict.fromkeys(self.__dataclass_fields__), **vars(self)}
        for name in _LEFT_OUT_WHILE_EMPTY:
            if not values.get(name, True):
                del values[name]
        return to_json(values)


@dataclass(frozen=True)
class Start(Event):
    """A process has started the run, or resumed it from a checkpoint. For a script, the planned length is None."""

    precision: str
    device: str
    processes: int
    accumulate: int | None
    parameters: int
    planned_updates: int | None
    batches_per_epoch: int | None
    skipped_before: int
    layer_modes: dict[str, str] = field(default_factory=dict)  # the mode for each pattern of layer names
    emulated: list[str] = field(default_factory=list)  # the quantized modes that the device has no hardware for
    target: str | None = None
    layer_plans: dict[str, LayerPlan] = field(default_factory=dict)  # by module name, if any module is quantized
    switch_at: int | None = None
    switch_fraction: float | None = None  # if the switch was given as a fraction of the run
    later_layer_plans: dict[str, LayerPlan] = field(default_factory=dict)  # the same, after the switch
    trainable_parameters: int | None = None  # None in a script's log


@dataclass(frozen=True)
class Step(Event):
    """An update was applied."""

    loss: Number  # per target token, or in a script's own unit; NaN if we did not see the loss
    lr: Number
    grad_norm: Number
    loss_scale: Number
    streak: int
    tokens: int  # 0 in a script
    seconds: float
    epoch: float | None
    weight_norm: float | None  # measured only every train.log_every updates
    loss_norms: dict[str, Number]


@dataclass(frozen=True)
class Skip(Event):
    """An attempt overflowed, and the weights were left as they were."""

    reason: str
    parameters: list[str]
    loss_scale: Number
    new_scale: Number
    lines: dict[str, list[int]]  # the line numbers of the batch, by corpus file
    tokens_lost: int
    retry: bool
    calibrating: bool  # the loss scale is still backing off, before the first update
    seconds: float


@dataclass(frozen=True)
class Scale(Event):
    old: Number
    new: Number


@dataclass(frozen=True)
class Switch(Event):
    """The precision changes after this update. The next update runs in these modes."""

    precision: str
    layer_modes: dict[str, str]


@dataclass(frozen=True)
class Gradients(Event):
    """A probe's histograms, which show how close each layer's gradients are to underflow and overflow."""

    loss_scale: Number
    layers: dict[str, LayerGradients]
    flushed: bool = False  # a whole FP16 tensor underflowed to zero

    def named_layers(self) -> dict[str, LayerGradients]:
        """Return the layers by name. The names get a prefix if this is not the run's first model."""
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
    scores: dict[str, float] = field(default_factory=dict)  # by metric, if the validation set was translated


@dataclass(frozen=True)
class Notice(Event):
    """A wrapper's warning about the model."""

    message: str
    kind: str = "note"  # or "overflow", for an overflow that the model hides


@dataclass(frozen=True)
class Figures(Event):
    """The numbers that a script passed to ``run.log``."""

    values: dict[str, Number]


@dataclass(frozen=True)
class Checkpoint(Event):
    path: str


_KINDS = {kind.__name__.lower(): kind for kind in Event.__subclasses__()}


@cache
def _adapter(kind: str | None) -> TypeAdapter[Event]:
    return TypeAdapter(_KINDS[kind] if kind else Event)


def _parse(line: bytes) -> Event:
    """Parse one line. An event of a kind that a later release added is returned as a bare ``Event``."""
    match json.loads(line):  # pydantic's own JSON parser refuses the surrogates of a file name that is not UTF-8
        case {"event": str(kind)} as fields:
            return _adapter(kind if kind in _KINDS else None).validate_python(fields)
    raise ValueError("not an event")


def _whole_lines(path: Path) -> Iterator[tuple[Event, int]]:
    """Yield each event with its end offset. Stop at a partial line, as left by a killed process or a full disk."""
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
    """Yield the events of all known kinds."""
    return (event for event, _ in _whole_lines(path) if type(event) is not Event)


def last_update(path: Path) -> int:
    """Return the last update in a log that is still being written, or 0 if its tail does not show one."""
    with suppress(OSError, ValueError, IndexError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return _parse(file.read().split(b"\n")[-2]).update
    return 0


class EventLog:
    """Appends to the log. On opening, it drops the events after ``attempt``, which a resumed run will repeat."""

    def __init__(self, path: Path, attempt: int) -> None:
        end, self.elapsed = 0, 0.0
        for event, offset in _whole_lines(path):
            if event.attempt > attempt:
                break
            end, self.elapsed = offset, max(self.elapsed, event.elapsed)
        if path.exists() and path.stat().st_nlink > 1:  # truncating a hard link would also change its other names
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
