"""Starts child processes that run our command line, and makes sure that they never outlive their parent.

The parent holds a pipe to each child's standard input. When the parent dies, even by SIGKILL, the pipe closes. A child
that runs our own code sees that in ``follow_parent``. For a user's command, ``watchdog.py`` watches the pipe instead.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from fpharness.errors import RunError
from fpharness.machine import watchdog
from fpharness.machine.load import core_count
from fpharness.machine.signals import deferred_signals

RENDEZVOUS = "FPHARNESS_RENDEZVOUS"  # set by --nproc; torchrun sets torch's own variables instead
_LIFELINE = "FPHARNESS_LIFELINE"
_LOOPBACK = {"linux": "lo", "darwin": "lo0"}  # on Windows, the interface's name depends on the language
_GRACE_SECONDS = 20  # after one process fails, how long the others get to stop by themselves


def start_child(
    arguments: Sequence[str], environment: Mapping[str, str], log: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """Start ``fpharness ARGUMENTS`` in a new session, so that it gets a Ctrl-C only once, when we forward it."""
    return subprocess.Popen(
        [sys.executable, *_path_flags(), "-m", "fpharness", *arguments],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env={**os.environ, **environment, _LIFELINE: "1"},
        start_new_session=True,
    )


def _path_flags() -> list[str]:
    """Return Python's ``-P`` flag, which stops a child from importing untrusted files from the working directory.

    Return no flag if this process already imports from that directory.
    """
    return [] if {"", str(Path.cwd())} & set(sys.path) else ["-P"]


def follow_parent() -> None:
    """In a child process, start a thread that exits the process when the parent dies."""

    def wait(pipe: int) -> None:
        os.read(pipe, 1)
        os._exit(1)

    if os.environ.pop(_LIFELINE, None):
        # Move the pipe to another file descriptor. On Windows, importing NumPy inspects standard input, and would hang
        # while our thread is blocked reading it.
        pipe = os.dup(0)
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        threading.Thread(target=wait, args=(pipe,), daemon=True).start()


def with_program_found(command: Sequence[str], directory: str) -> list[str]:
    """Return the command in a form that starts the same program as a shell in ``directory`` would.

    Windows looks beside the running interpreter before it looks on the PATH. In a virtual environment, ``python`` would
    therefore be the base interpreter, which lacks the environment's packages.
    """
    program, *arguments = command
    if sys.platform == "win32":
        program = shutil.which(str(Path(directory, program))) or shutil.which(program) or program
    return [program, *arguments]


def start_watchdog(child: subprocess.Popen[bytes]) -> subprocess.Popen[bytes]:
    """Start a watchdog that ends ``child``'s process group if this process is killed.

    The caller must kill the watchdog once ``child`` exits.
    """
    command = [sys.executable, "-I", "-S", watchdog.__file__, str(child.pid)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
    )


def pass_on(child: subprocess.Popen[bytes], signal_number: int) -> None:
    """Send a signal to the child.

    Windows cannot send SIGINT, so there it is skipped. The child has already received the Ctrl-C from the console.
    """
    if sys.platform != "win32":
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal_number)  # a user's command may be a shell script around the real one
    elif signal_number != signal.SIGINT:
        child.send_signal(signal_number)


def end(child: subprocess.Popen[bytes]) -> None:
    """Stop the child. It gets SIGTERM before SIGKILL, so that a launcher can stop its own children."""
    pass_on(child, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        child.wait(watchdog.GRACE_SECONDS)
    child.kill()
    child.communicate()


def supervise(children: Sequence[subprocess.Popen[bytes]]) -> int:
    """Wait for the children, and forward any stop signal to them. Return that signal's number, or 0 if none came."""
    forwarded, deadline = False, float("inf")
    try:
        with deferred_signals() as stop:
            while None in (codes := [child.poll() for child in children]) and time.monotonic() < deadline:
                if stop.signal_number and not forwarded:
                    forwarded = True
                    for child in children:
                        pass_on(child, stop.signal_number)
                if any(code is not None and (code < 0 or code == 1) for code in codes):
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
                time.sleep(0.1)
            return stop.signal_number
    finally:
        for child in children:
            child.kill()
            child.communicate()


def run_on_many(arguments: Sequence[str], count: int) -> int:
    """Run the command line as ``count`` ranks on this machine, and return the exit status."""
    with tempfile.TemporaryDirectory() as folder:
        shared = {
            "WORLD_SIZE": str(count),
            RENDEZVOUS: Path(folder, "rendezvous").as_uri(),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, core_count() // count))),
        }
        if sys.platform in _LOOPBACK:
            shared["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", _LOOPBACK[sys.platform])
        children = [start_child(arguments, shared | {"RANK": str(r), "LOCAL_RANK": str(r)}) for r in range(count)]
        signal_number = supervise(children)
    for rank, child in enumerate(children):
        if child.returncode < 0 and not signal_number:
            raise RunError(f"Process {rank} was ended by signal {-child.returncode}, so the run stopped.")
    codes = [child.returncode for child in children if child.returncode]
    return 128 + signal_number if signal_number and codes else next(iter(codes), 0)
