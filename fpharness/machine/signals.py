"""Holding back the signals that ask us to stop, until the run can save."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from fpharness.errors import StoppedError


def stop_signals() -> list[int]:
    """SIGINT, SIGTERM and SIGHUP; the last only where it exists and is not ignored, as it is under nohup."""
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


@dataclass
class StopRequest:
    signal_number: int = 0
    time: float = 0.0

    def hear(self, number: int, frame: object) -> None:
        # Launchers deliver one signal twice. Only a person presses Ctrl-C again, a while later, to leave at once.
        if self.signal_number and number == signal.SIGINT and time.monotonic() - self.time > 2:
            raise StoppedError(number)
        if not self.signal_number:
            self.signal_number, self.time = number, time.monotonic()


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    request = StopRequest()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                stack.callback(signal.signal, number, signal.signal(number, request.hear))
        yield request
