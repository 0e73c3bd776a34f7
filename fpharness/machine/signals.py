"""Defers the signals that ask the process to stop, so that a run can save a checkpoint first."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from fpharness.errors import StoppedError


def termination_signals() -> list[int]:
    """Return SIGINT, SIGTERM and SIGHUP. Leave out SIGHUP if the system lacks it, or if it is ignored, as by nohup."""
    has_sighup = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if has_sighup else [])]


def stop_signals() -> list[int]:
    """Return the signals that stop our own commands. Slurm jobs commonly ask for SIGUSR1 before their time limit."""
    return termination_signals() + ([signal.SIGUSR1] if hasattr(signal, "SIGUSR1") else [])


@dataclass
class StopRequest:
    signal_number: int = 0
    time: float = 0.0

    def handle(self, number: int, frame: object) -> None:
        # A launcher may deliver the same signal twice. A second Ctrl-C some seconds later means "stop immediately".
        if self.signal_number and number == signal.SIGINT and time.monotonic() - self.time > 2:
            raise StoppedError(number)
        if not self.signal_number:
            self.signal_number, self.time = number, time.monotonic()


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Record a stop signal in the yielded request instead of acting on it. Only the main thread can do this."""
    request = StopRequest()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                stack.callback(signal.signal, number, signal.signal(number, request.handle))
        yield request
