"""Holding back SIGINT and SIGTERM until the run can save."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from fpharness.errors import StoppedError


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
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, request.hear))
        yield request
