"""One run of a user's script, and what can be wrong with it."""

import os
import subprocess
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import IO

from fpharness.errors import InputError
from fpharness.experiments.compare.jobs import Job
from fpharness.run.folder import RunFolder, locked
from fpharness.run.info import ARM_VARIABLE, ScriptArm, ScriptSettings

_LAST_LINES = 12


def fault_of(run: RunFolder, status: int = 0) -> str | None:
    """Why the run is of no use, once the command has ended with that exit status."""
    summary = run.summary()
    if summary and summary.status == "diverged":
        return None
    if status:
        return f"failed with exit status {status}" if status > 0 else f"was ended by signal {-status}"
    if not run.info_path.exists():
        return "never opened a Run. Put its training inside `with fpharness.Run() as run:`"
    if summary is None or summary.status != "finished":
        return f"did not finish its Run ({summary.error if summary else 'it never left the `with` block'})"
    if not summary.parameters:
        return "never called run.wrap(model), so no model ran in the arm's precision"
    if not run.losses_path.exists():
        return "never called run.validate(losses, batches), whose last call gives the verdict"
    if not summary.updates:
        return "made no update of a model that run.wrap had wrapped"
    if not summary.validated_update:
        return "called run.validate only before training. Call it at the end, since the last call gives the verdict"
    return None


@dataclass(frozen=True)
class ScriptJob(Job):
    command: Sequence[str]
    directory: str
    settings: ScriptSettings

    @property
    def done(self) -> bool:
        return fault_of(self.run) is None

    def last_lines(self) -> list[str]:
        with self.log_path.open(encoding="utf-8", errors="replace") as log:
            lines = (line.rstrip()[:200] for line in log if line.strip() and not line.startswith("Traceback ("))
            return list(deque(lines, _LAST_LINES))

    def set_aside(self) -> None:
        """A script cannot be resumed, and its folder may hold files of its own."""
        if self.run.path.exists():
            with locked(self.run.path):  # it may have outlived a comparison that was killed
                paths = (self.run.path.with_name(f"{self.run.path.name}.unfinished-{n}") for n in count(1))
                aside = next(path for path in paths if not path.exists())
            self.run.path.rename(aside)

    def note_interruption(self) -> None:
        """It may have caught the signal, and finished early."""
        self.set_aside()

    def start(self, place: str, environment: dict[str, str], log: IO[bytes]) -> subprocess.Popen[bytes]:
        self.set_aside()
        log.truncate(0)
        arm = ScriptArm(out=str(self.run.path.absolute()), settings=self.settings)
        try:
            return subprocess.Popen(
                self.command,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | environment | {ARM_VARIABLE: arm.to_json(), "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(
                f"Cannot run {error.filename or self.command[0]}: {error.strerror}. After --, give a program and its "
                "arguments as separate words, as in -- python train.py. No shell reads them."
            ) from None
