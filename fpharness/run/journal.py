"""A script's log and its clock, which all of its models share. Only the leading process writes."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist

from fpharness.machine.world import World
from fpharness.run.files.events import Event, EventLog, Step

_SECONDS_UNWRITTEN = 0.2
_FIRST_UPDATES = 20  # which are written at once


def current_world() -> World:
    """A script joins its processes itself, perhaps after it has opened the run."""
    if dist.is_available() and dist.is_initialized():
        return World(torch.device("cpu"), dist.get_rank(), dist.get_world_size())
    ranks = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK", "NODE_RANK"))  # Lightning sets no RANK
    return World(torch.device("cpu"), max(ranks) if "WORLD_SIZE" in os.environ else 0)


class Journal:
    def __init__(self, log: EventLog | None, before_training: Callable[[], None]) -> None:
        self._before_training = before_training
        self._log, self.leads = log, log is not None
        self._began = self._last_lap = self._written = time.perf_counter()
        self._unwritten: list[tuple[Event, float]] = []  # each with its time
        self.models = 0
        self.first_batch: str | None = None
        self.paused = self.closed = False

    def enrol(self) -> int:
        """The number of a model that makes its first attempt."""
        self._before_training()
        self.models += 1
        return self.models - 1

    def write(self, event: Event) -> None:
        """Fast updates are written a few at a time, which costs a fraction of writing each as it comes."""
        if self._log is not None:
            self._unwritten.append((event, now := time.perf_counter()))
            if type(event) is not Step or event.update < _FIRST_UPDATES or now > self._written + _SECONDS_UNWRITTEN:
                self.flush()

    def flush(self) -> None:
        events, self._unwritten, self._written = self._unwritten, [], time.perf_counter()
        if self._log is not None and events:
            self._log.write(*(replace(event, elapsed=round(at - self._began, 4)) for event, at in events))

    def lap(self) -> float:
        """The seconds of training since the last call."""
        before, self._last_lap = self._last_lap, time.perf_counter()
        return self._last_lap - before

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Around passes that are not training."""
        self.flush()
        began, self.paused = time.perf_counter(), True
        try:
            yield
        finally:
            self.paused = False
            self._last_lap += time.perf_counter() - began

    def close(self) -> None:
        self.closed = True
        self.flush()
        if self._log is not None:
            self._log.close()
