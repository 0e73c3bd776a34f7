"""Writing a run's event log and its summary.

``Run`` uses it for a user's script, and the translation trainer uses it for a recipe, so both kinds of run folder
have the same events, clock, alerts and summary. Every process of a run has a journal, but only rank 0 calls ``open``.
A journal that was not opened writes nothing.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
import torch.distributed as dist

from fpharness.machine import devices
from fpharness.machine.world import World
from fpharness.precision.notices import listening
from fpharness.run.alerts import Remedies, Watch
from fpharness.run.files.events import Event, EventLog, Notice, Step
from fpharness.run.files.folder import RunFolder
from fpharness.run.files.info import FORMAT_VERSION
from fpharness.run.files.summary import Scores, Summary, summarize_log

# Fast updates are written in batches, which costs much less than one write for each.
_FLUSH_SECONDS = 0.2
_UNBUFFERED_UPDATES = 20


def current_world() -> World:
    """Return a script's rank and world size.

    This is not cached, because a script may initialize ``torch.distributed`` after it has opened its run.
    """
    if dist.is_available() and dist.is_initialized():
        return World(torch.device("cpu"), dist.get_rank(), dist.get_world_size())
    ranks = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK", "NODE_RANK"))  # Lightning sets no RANK
    return World(torch.device("cpu"), max(ranks) if "WORLD_SIZE" in os.environ else 0)


class Journal:
    """Logs events, and raises alerts from them. Inside a ``with`` block, it also logs the warnings of all wrappers."""

    def __init__(self, remedies: Remedies) -> None:
        self.listeners: list[Callable[[Event], None]] = []
        self.position = (0, 0)  # (attempts, updates) of the model that is furthest along
        self.models = 0  # the number of models that have made an attempt
        self.paused = self.closed = False
        self._watches = defaultdict[int, Watch](lambda: Watch(remedies))  # by model
        self._warnings: dict[str, str] = {}  # each warning's kind, by its message
        self._log: EventLog | None = None
        self._buffer: list[Event] = []
        self._began = self._last_lap = self._last_flush = time.perf_counter()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(listening(self._record_warning))
        return self

    def __exit__(self, *exception: object) -> None:
        self.closed = True
        with self._stack:
            self.flush()

    def open(self, folder: RunFolder) -> None:
        """Start writing to the folder. An existing log is cut back to ``position``, and continued from there."""
        self._folder, self._log = folder, EventLog(folder.events_path, self.position[0])
        self._stack.callback(self._log.close)
        self._began = time.perf_counter() - self._log.elapsed
        folder.summary_path.unlink(missing_ok=True)  # a resumed run's old summary is now out of date
        unlogged = dict(self._warnings)
        for event in folder.events():
            self._watches[event.model].alerts_after(event)
            if isinstance(event, Notice):
                self._warnings[event.message] = event.kind
                unlogged.pop(event.message, None)
        for message, kind in unlogged.items():
            self.write(Notice(message, kind))

    @property
    def is_open(self) -> bool:
        return self._log is not None

    def elapsed(self) -> float:
        return round(time.perf_counter() - self._began, 4)

    def lap(self) -> float:
        """Return the seconds since the last call, without the pauses."""
        before, self._last_lap = self._last_lap, time.perf_counter()
        return self._last_lap - before

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Mark a block as not training, as for a validation. Its time is left out of ``lap``."""
        self.flush()
        began, self.paused = time.perf_counter(), True
        try:
            yield
        finally:
            self.paused = False
            self._last_lap += time.perf_counter() - began

    def write(self, event: Event) -> None:
        """Log an event, stamped with the current time and the last attempt."""
        attempt, update = self.position
        self.append(replace(event, attempt=attempt, update=update, elapsed=self.elapsed()))

    def append(self, event: Event) -> None:
        """Log an event that already has its attempt, update and time, and then any alert that it causes."""
        self._buffer.append(event)
        is_routine = type(event) is Step and event.update >= _UNBUFFERED_UPDATES
        if not is_routine or time.perf_counter() > self._last_flush + _FLUSH_SECONDS:
            self.flush()
        for listener in self.listeners:
            listener(event)
        for alert in self._watches[event.model].alerts_after(event, several_models=self.models > 1):
            self.append(alert)

    def _record_warning(self, message: str, kind: str) -> None:
        """Log the warning, since it can affect the verdict, and under ``compare`` nobody sees the run's output."""
        if not self.paused and message not in self._warnings:
            self._warnings[message] = kind
            self.write(Notice(message, kind))

    def write_final_alerts(self, scores: Scores | None = None, initial_loss: float | None = None) -> None:
        """Log the alerts for the end of a run. Skip a run with several models, since a GAN's losses need not fall."""
        for alert in self._watches[0].alerts_at_end(scores, initial_loss) if self.models <= 1 else ():
            self.write(alert)

    def flush(self) -> None:
        events, self._buffer, self._last_flush = self._buffer, [], time.perf_counter()
        if self._log is not None and events:
            self._log.write(*events)

    def sync(self) -> None:
        """Force the log to disk, so that it is never behind a checkpoint."""
        self.flush()
        if self._log is not None:
            self._log.sync()

    def write_summary(
        self, device: torch.device, processes: int, packages: Iterable[str] = (), **fields: Any
    ) -> Summary:
        """Write ``summary.json`` with ``fields``, the log's metrics, the hardware and the packages' versions."""
        self.flush()
        summary = Summary(
            format_version=FORMAT_VERSION,
            **fields,
            **summarize_log(self._folder.events()).model_dump(exclude_unset=True),
            versions=devices.describe_versions(*packages),
            hardware=devices.describe_hardware(device, processes),
        )
        summary.write(self._folder.summary_path)
        return summary
