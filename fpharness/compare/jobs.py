"""A job trains one arm with one seed, in a process of its own. A pool runs several jobs side by side."""

import os
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from fpharness.compare.folder import ComparisonFolder, Sharing
from fpharness.errors import InputError, StoppedError
from fpharness.machine.launch import end, pass_on, start_watchdog
from fpharness.machine.load import LoadWatch, core_count
from fpharness.machine.signals import deferred_signals
from fpharness.observer import Observer
from fpharness.run.files.events import last_update
from fpharness.run.files.folder import RunFolder
from fpharness.storage import write_file

_KILL_SIGNALS = {getattr(signal, name, None) for name in ("SIGKILL", "SIGTERM", "SIGHUP", "SIGUSR1")}


class Outcome(NamedTuple):
    text: str  # such as "BLEU 25.31". For a failure, it is a phrase that can follow "Seed 2"
    failed: bool = False
    details: str | None = None  # shown for the first failure of each arm


@dataclass(frozen=True)
class Job(ABC):
    label: str
    seed: int
    run: RunFolder
    updates: int  # 0 if the length is not known in advance

    @abstractmethod
    def start(self, device: str, environment: dict[str, str], log: IO[bytes]) -> subprocess.Popen[bytes]: ...

    @abstractmethod
    def finish(self, status: int) -> Outcome:
        """Clean up after the process has exited with ``status``, and return how the run went."""

    @property
    @abstractmethod
    def done(self) -> bool: ...

    @property
    def resumes(self) -> bool:
        """Return True if ``start`` would continue an interrupted run instead of beginning anew."""
        return False

    @property
    def log_path(self) -> Path:
        return self.run.path.with_name(f"{self.run.path.name}.log")

    def machine_failed(self, status: int) -> bool:
        """Return True if the job was killed, for example by the OOM killer.

        A shell reports a kill with an exit status of 128 plus the signal's number.
        """
        return -status in _KILL_SIGNALS or status - 128 in _KILL_SIGNALS

    def after_interruption(self) -> None:  # noqa: B027 (a job that can resume has nothing to do)
        """Clean up after the comparison has stopped the process early."""


def devices_for(device: str, gpus: int, jobs: int, nproc: int) -> list[str]:
    """Return a device for each of ``jobs`` concurrent jobs. With plain ``cuda``, each gets ``nproc`` GPUs."""
    if device != "cuda":
        return [device] * jobs
    return [f"cuda:{slot % max(1, gpus // nproc) * nproc}" for slot in range(jobs)]


def _gpu_count() -> int:
    import torch  # not at the top, since comparing a script and writing a report need no torch

    return torch.cuda.device_count()


def _thread_settings(processes: int) -> dict[str, str]:
    """Return the environment that divides the cores among the processes, unless the user has chosen a thread count."""
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, core_count() // processes)))
    return {"OMP_NUM_THREADS": threads} if processes > 1 else {}


@dataclass
class _Running:
    job: Job
    device: str
    child: subprocess.Popen[bytes]
    load: LoadWatch | None  # measures other programs' use of the cores, if the job trains on the CPU
    watchdog: subprocess.Popen[bytes]  # ends the child if this process is killed
    began: float = field(default_factory=time.monotonic)

    def stop_watchdog(self) -> None:
        self.watchdog.kill()
        self.watchdog.communicate()


class Pool:
    """Runs jobs side by side, and records in ``sharing.json`` which of them did not have the machine to themselves."""

    def __init__(self, folder: ComparisonFolder, device: str, jobs: int, nproc: int, observer: Observer) -> None:
        self._folder, self._nproc, self._observer = folder, nproc, observer
        self.devices = devices_for(device, _gpu_count() if device == "cuda" else 0, jobs, nproc)
        self._running: list[_Running] = []

    def run(self, waiting: list[Job], on_exit: Callable[[Job, int, float], None]) -> None:
        """Run the jobs in order. On a stop signal, forward it to the running jobs, wait for them, and raise.

        ``on_exit`` gets each job with its exit status and duration. It may edit ``waiting``, or raise to end all jobs.
        """
        free = self.devices[: len(waiting)]
        environment = _thread_settings(len(free) * self._nproc)
        resumable = all(job.updates for job in waiting)  # the jobs of known length save a checkpoint when stopped
        signal_forwarded, updates_done = False, 0
        try:
            with deferred_signals() as stop:
                while self._running or (waiting and not stop.signal_number):
                    while waiting and free and not stop.signal_number:
                        self._start(waiting.pop(0), free.pop(0), environment)
                    if stop.signal_number and not signal_forwarded:
                        signal_forwarded = True
                        for running in self._running:
                            pass_on(running.child, stop.signal_number)
                    time.sleep(0.1)
                    for running in [running for running in self._running if running.child.poll() is not None]:
                        self._collect(running)
                        free.append(running.device)
                        updates_done += running.job.updates or 1
                        if stop.signal_number:
                            running.job.after_interruption()
                        else:
                            on_exit(running.job, running.child.returncode, time.monotonic() - running.began)
                    self._show_progress(updates_done, waiting)
                if stop.signal_number:
                    raise StoppedError(stop.signal_number, saved=resumable)
        finally:
            for running in self._running:
                end(running.child)
                running.stop_watchdog()
                with suppress(InputError):
                    running.job.after_interruption()
            self._running.clear()
            self._observer.progress("Comparing", 1, 1)

    def _show_progress(self, updates_done: int, waiting: list[Job]) -> None:
        """Count the progress in updates. A job of unknown length counts as one."""
        jobs = [running.job for running in self._running]
        under_way = sum(min(last_update(job.run.events_path), job.updates) for job in jobs)
        total = updates_done + sum(job.updates or 1 for job in (*waiting, *jobs))
        self._observer.progress("Comparing", min(updates_done + under_way, total - 1), total)

    def _start(self, job: Job, device: str, environment: dict[str, str]) -> None:
        sharing = self._folder.sharing()
        side_by_side, other_work = set(sharing.side_by_side), dict(sharing.other_work)
        if not job.resumes:  # the job starts afresh, so forget what an earlier try recorded
            side_by_side.discard(job.run.path.name)
            other_work.pop(job.run.path.name, None)
        if neighbors := [running.job for running in self._running if running.device == device]:
            side_by_side |= {each.run.path.name for each in (*neighbors, job)}
        # Write this before the job starts. Otherwise a kill could lose the record that it shared its cores.
        Sharing(side_by_side=sorted(side_by_side), other_work=other_work).write(self._folder.sharing_path)

        load = LoadWatch() if device == "cpu" else None
        if job.log_path.exists():  # append to a copy, in case the log is a hard link to a file outside the folder
            write_file(job.log_path, job.log_path.read_bytes())
        with job.log_path.open("ab") as log:
            child = job.start(device, environment, log)
        self._running.append(_Running(job, device, child, load, start_watchdog(child)))

    def _collect(self, running: _Running) -> None:
        running.child.communicate()
        running.stop_watchdog()
        self._running.remove(running)
        sharing, name = self._folder.sharing(), running.job.run.path.name
        if running.load and name not in sharing.side_by_side and (share := running.load.share_of_others()) is not None:
            other_work = sharing.other_work | {name: round(max(share, sharing.other_work.get(name, 0)), 3)}
            sharing.model_copy(update={"other_work": other_work}).write(self._folder.sharing_path)
