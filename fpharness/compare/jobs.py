"""Training a comparison's runs, each in a process of its own, and noting which of them shared the machine."""

import os
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import torch

from fpharness.compare.folder import ComparisonFolder, Sharing
from fpharness.errors import InputError, StoppedError
from fpharness.machine.launch import end, pass_on, start_child, start_watchdog
from fpharness.machine.load import LoadWatch, core_count
from fpharness.machine.signals import deferred_signals
from fpharness.observer import Observer
from fpharness.run.files.events import last_update
from fpharness.run.files.folder import RunFolder
from fpharness.storage import write_file

_KILLING = {getattr(signal, name, None) for name in ("SIGKILL", "SIGTERM", "SIGHUP")}


@dataclass(frozen=True)
class Job(ABC):
    label: str
    seed: int
    run: RunFolder
    updates: int  # 0 if that is not known

    @property
    def done(self) -> bool:
        return self.run.summary_path.exists()

    @property
    def resumes(self) -> bool:
        return False

    @property
    def log_path(self) -> Path:
        return self.run.path.with_name(f"{self.run.path.name}.log")

    def machine_failed(self, status: int) -> bool:
        """Return True if the job was killed, as for lack of memory. A shell reports that as 128 plus the signal."""
        return -status in _KILLING or status - 128 in _KILLING

    def note_interruption(self) -> None:  # noqa: B027 (our trainer has saved, and will resume)
        """A signal was passed on to it, and it has ended."""

    @abstractmethod
    def start(self, place: str, environment: dict[str, str], log: IO[bytes]) -> subprocess.Popen[bytes]: ...


@dataclass(frozen=True)
class TrainingJob(Job):
    arguments: Sequence[str]  # of `train`
    keeps_weights: bool

    @property
    def resumes(self) -> bool:
        return self.run.info_path.exists()

    def machine_failed(self, status: int) -> bool:
        return status == 1 or super().machine_failed(status)  # as for a full disk

    def start(self, place: str, environment: dict[str, str], log: IO[bytes]) -> subprocess.Popen[bytes]:
        """It imports from where we do, and not from the working directory, which may be someone's comparison."""
        paths = filter(None, (str(Path(sys.path[0]).absolute()), os.environ.get("PYTHONPATH")))
        environment = environment | {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(paths)}
        arguments = ["train", "--out", str(self.run.path.absolute()), "--device", place, *["--resume"] * self.resumes]
        return start_child([*arguments, *self.arguments], environment, log)


def places_for(device: str, gpus: int, jobs: int, nproc: int) -> list[str]:
    """The device of each run that goes on at once. Plain ``cuda`` spreads them, and each takes ``nproc`` GPUs."""
    if device != "cuda":
        return [device] * jobs
    return [f"cuda:{slot % max(1, gpus // nproc) * nproc}" for slot in range(jobs)]


def _environment(processes: int) -> dict[str, str]:
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, core_count() // processes)))
    return {"OMP_NUM_THREADS": threads} if processes > 1 else {}


@dataclass
class _Running:
    job: Job
    place: str
    child: subprocess.Popen[bytes]
    load: LoadWatch | None  # if it is the only run on a CPU
    watchdog: subprocess.Popen[bytes]
    began: float = field(default_factory=time.monotonic)

    def dismiss_watchdog(self) -> None:
        self.watchdog.kill()
        self.watchdog.communicate()


class Pool:
    def __init__(self, folder: ComparisonFolder, device: str, jobs: int, nproc: int, observer: Observer) -> None:
        self._folder, self._nproc, self._observer = folder, nproc, observer
        self.places = places_for(device, torch.cuda.device_count() if device == "cuda" else 0, jobs, nproc)
        self._running: list[_Running] = []

    def train(self, waiting: list[Job], ended: Callable[[Job, int, float], None]) -> None:
        """Run the jobs in their order. A signal is passed on to them, and our trainer's runs then save.

        ``ended`` gets each job, its exit status and its seconds. It may change ``waiting``, or raise to end all jobs.
        """
        free, passed_on, done = self.places[: len(waiting)], False, 0
        environment, resumable = _environment(len(free) * self._nproc), all(job.updates for job in waiting)
        try:
            with deferred_signals() as stop:
                while self._running or (waiting and not stop.signal_number):
                    while waiting and free and not stop.signal_number:
                        self._start(waiting.pop(0), free.pop(0), environment)
                    if stop.signal_number and not passed_on:
                        passed_on = True
                        for running in self._running:
                            pass_on(running.child, stop.signal_number)
                    time.sleep(0.1)
                    for running in [running for running in self._running if running.child.poll() is not None]:
                        self._end(running)
                        free.append(running.place)
                        done += running.job.updates or 1
                        if stop.signal_number:
                            running.job.note_interruption()
                        else:
                            ended(running.job, running.child.returncode, time.monotonic() - running.began)
                    under_way = sum(min(last_update(r.job.run.events_path), r.job.updates) for r in self._running)
                    total = done + sum(job.updates or 1 for job in (*waiting, *(r.job for r in self._running)))
                    self._observer.progress("Comparing", min(done + under_way, total - 1), total)
                if stop.signal_number:
                    raise StoppedError(stop.signal_number, saved=resumable)
        finally:
            for running in self._running:
                end(running.child)
                running.dismiss_watchdog()
                with suppress(InputError):
                    running.job.note_interruption()
            self._observer.progress("Comparing", 1, 1)

    def _start(self, job: Job, place: str, environment: dict[str, str]) -> None:
        resuming, neighbours = job.resumes, [r.job for r in self._running if r.place == place]
        sharing, name = self._folder.sharing(), job.run.path.name
        side_by_side = [other for other in sharing.side_by_side if resuming or other != name]
        side_by_side += [each.run.path.name for each in (*neighbours, job) if neighbours]
        other_work = {other: share for other, share in sharing.other_work.items() if resuming or other != name}
        # Written first, so that a kill cannot leave a run that shared its cores looking as if it had not.
        Sharing(side_by_side=sorted({*side_by_side}), other_work=other_work).write(self._folder.sharing_path)

        load = LoadWatch() if place == "cpu" else None
        if job.log_path.exists():  # a fresh copy, in case the file has another name elsewhere
            write_file(job.log_path, job.log_path.read_bytes())
        with job.log_path.open("ab") as log:
            child = job.start(place, environment, log)
        self._running.append(_Running(job, place, child, load, start_watchdog(child)))

    def _end(self, running: _Running) -> None:
        running.child.communicate()
        running.dismiss_watchdog()
        self._running.remove(running)
        sharing, name = self._folder.sharing(), running.job.run.path.name
        if running.load and name not in sharing.side_by_side and (share := running.load.share_of_others()) is not None:
            other_work = sharing.other_work | {name: round(max(share, sharing.other_work.get(name, 0)), 3)}
            sharing.model_copy(update={"other_work": other_work}).write(self._folder.sharing_path)
