"""Starting copies of the command line as child processes that never outlive their parent."""

import os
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

RENDEZVOUS = "FPHARNESS_RENDEZVOUS"  # set by --nproc; under torchrun, torch's own variables serve
_LIFELINE = "FPHARNESS_LIFELINE"
_GRACE_SECONDS = 20  # for the others to stop by themselves, once one process has ended


def start_child(
    arguments: Sequence[str], environment: Mapping[str, str], log: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """The child is in a session of its own, so it hears a Ctrl-C once: when its parent passes it on."""
    return subprocess.Popen(
        [sys.executable, *_path_flags(), "-m", "fpharness", *arguments],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env={**os.environ, **environment, _LIFELINE: "1"},
        start_new_session=True,
    )


def _path_flags() -> list[str]:
    """``-m`` imports from the working directory, which may be someone's run. A child does so only if we do."""
    return [] if {"", str(Path.cwd())} & set(sys.path) else ["-P"]


def follow_parent() -> None:
    """In a child: exit when the parent is gone, which closes our standard input."""

    def wait() -> None:
        os.read(0, 1)
        os._exit(1)

    if os.environ.pop(_LIFELINE, None):
        threading.Thread(target=wait, daemon=True).start()


def start_watchdog(child: subprocess.Popen[bytes]) -> subprocess.Popen[bytes]:
    """Start a process that ends ``child`` and its group if we are killed. Kill it once the child has ended."""
    command = [sys.executable, "-I", "-S", watchdog.__file__, str(child.pid)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
    )


def pass_on(child: subprocess.Popen[bytes], signal_number: int) -> None:
    """Windows cannot send SIGINT. It has no sessions either, so the child has heard the Ctrl-C itself."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal_number)  # a user's command may be a shell script around the real one
    elif signal_number != signal.SIGINT:
        child.send_signal(signal_number)


def end(child: subprocess.Popen[bytes]) -> None:
    """It is asked first, so that a launcher can take its own children along."""
    pass_on(child, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        child.wait(watchdog.GRACE_SECONDS)
    child.kill()
    child.communicate()


def supervise(children: Sequence[subprocess.Popen[bytes]]) -> int:
    """Wait for the children, pass a signal on to them, and return its number, or 0."""
    passed_on, deadline = False, float("inf")
    try:
        with deferred_signals() as stop:
            while None in (codes := [child.poll() for child in children]) and time.monotonic() < deadline:
                if stop.signal_number and not passed_on:
                    passed_on = True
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
            "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo"),
        }
        children = [start_child(arguments, shared | {"RANK": str(r), "LOCAL_RANK": str(r)}) for r in range(count)]
        signal_number = supervise(children)
    for rank, child in enumerate(children):
        if child.returncode < 0 and not signal_number:
            raise RunError(f"Process {rank} was ended by signal {-child.returncode}, so the run stopped.")
    codes = [child.returncode for child in children if child.returncode]
    return 128 + signal_number if signal_number and codes else next(iter(codes), 0)
