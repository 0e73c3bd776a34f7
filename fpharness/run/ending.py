"""Detects how a script ends: normally, with an exception, or on a signal."""

import atexit
import builtins
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

from fpharness.errors import DivergenceError
from fpharness.kernels.patches import assign
from fpharness.machine.signals import termination_signals
from fpharness.run.masking import masked

_left_open: list[Callable[[], None]] = []


class _Signalled(SystemExit):
    """Raised by our signal handler, so that the script unwinds and exits with status 128 plus the signal's number."""


def status_after(error: BaseException | None) -> dict[str, Any]:
    """Return the ``status`` and ``error`` fields of the summary for a run that ended with this exception."""
    match error:
        case None | SystemExit(code=None | 0):
            return {"status": "finished"}
        case DivergenceError():
            return {"status": "diverged", "error": str(error)}
        case _Signalled(code=int(code)):
            return {"status": "stopped", "error": f"Stopped by {signal.Signals(code - 128).name}"}
        case KeyboardInterrupt():
            return {"status": "stopped", "error": "Stopped by SIGINT"}
    return {"status": "failed", "error": masked(f"{type(error).__name__}: {error}", sys.argv)}


class Ending:
    """Turns the signals that would kill the process into an exception, until ``undo`` is closed."""

    def __init__(self, undo: ExitStack) -> None:
        self._exit: SystemExit | None = None
        # SIGUSR1 is left to the script, because Lightning only requeues a Slurm job if that signal has no handler yet.
        for number in termination_signals() if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                undo.callback(signal.signal, number, signal.signal(number, self._on_signal))

    def _on_signal(self, number: int, frame: object) -> NoReturn:
        self._exit = _Signalled(128 + number)
        raise self._exit

    def _on_exit(self, code: Any = None) -> NoReturn:
        error = SystemExit(code)
        self._exit = error if threading.current_thread() is threading.main_thread() else self._exit
        raise error

    def call_at_exit(self, finish: Callable[[BaseException | None], None], undo: ExitStack) -> None:
        """Call ``finish`` when the process exits, with the exception that ended it, if there was one.

        Python leaves an uncaught exception in ``sys.last_value``, except for ``SystemExit``. To see that one, we patch
        ``sys.exit``.
        """
        process, earlier = os.getpid(), getattr(sys, "last_value", None)

        def at_exit() -> None:
            uncaught = getattr(sys, "last_value", None)
            if os.getpid() == process:  # a forked child process must not finish its parent's run
                finish(self._exit if uncaught is earlier else uncaught)

        for owner in (sys, builtins) if hasattr(builtins, "exit") else (sys,):
            assign(undo, owner, "exit", self._on_exit)
        undo.callback(atexit.unregister, atexit.register(at_exit))
        _left_open.append(at_exit)
        undo.callback(_left_open.remove, at_exit)


def finish_what_was_left_open() -> None:
    """Finish any run that is still open, as one is when a notebook's cell is run a second time."""
    for finish in list(_left_open):
        finish()
