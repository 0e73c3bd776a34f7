"""One run of a user's script, and what can be wrong with it."""

import os
import re
import subprocess
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO

from fpharness.compare.jobs import Job
from fpharness.errors import InputError
from fpharness.run import evidence
from fpharness.run.files.folder import RunFolder, locked
from fpharness.run.files.info import ARM_VARIABLE, ScriptArm, ScriptSettings
from fpharness.run.masking import masked, masked_words
from fpharness.storage import write_file

_LAST_LINES = 12
_STARTUP = Path(evidence.__file__).with_name("startup")  # it holds a sitecustomize module
_OF_THE_MACHINE = re.compile(r"MemoryError|can't allocate memory|No space left on device|killed by signal")


def fault_of(run: RunFolder, status: int = 0) -> str | None:
    """Why the run is of no use, once the command has ended with that exit status."""
    summary = run.summary()
    if summary and summary.status == "diverged":
        return None
    if status:
        return f"failed with exit status {status}" if status > 0 else f"was ended by signal {-status}"
    if not run.info_path.exists():
        return "never opened a Run. Call `run = fpharness.Run().start()` before it builds its model"
    if summary is None or summary.status != "finished":
        return f"did not finish its Run ({summary.error if summary else 'it wrote no summary'})"
    if not summary.parameters:
        return "never called run.wrap(model), so no model ran in the arm's precision"
    if not run.losses_path.exists():
        return "never called run.validate(losses, batches), whose last call gives the verdict"
    if not summary.updates:
        return "made no update of a model that run.wrap had wrapped"
    if not summary.validated_update:
        return "called run.validate only before training. Call it at the end, since the last call gives the verdict"
    return None


def set_aside(run: RunFolder, with_log: bool = False) -> None:
    """Rename a run's folder. A script cannot be resumed, and the folder may hold files of its own."""
    if run.path.exists():
        with locked(run.path):  # it may have outlived a comparison that was killed
            paths = (run.path.with_name(f"{run.path.name}.unfinished-{n}") for n in count(1))
            aside = next(path for path in paths if not path.exists())
        run.path.rename(aside)
        if with_log and (log := Path(f"{run.path}.log")).exists():
            log.replace(f"{aside}.log")


@dataclass(frozen=True)
class ScriptJob(Job):
    command: Sequence[str]
    directory: str
    settings: ScriptSettings
    sources: Sequence[str]  # the scripts that the command names

    @property
    def done(self) -> bool:
        return fault_of(self.run) is None

    def machine_failed(self, status: int) -> bool:
        if (summary := self.run.summary()) is None:  # a launcher may hide the signal that killed it inside its Run
            return super().machine_failed(status) or (status != 0 and self.run.info_path.exists())
        return status != 0 and (super().machine_failed(status) or bool(_OF_THE_MACHINE.search(summary.error or "")))

    def mask_log(self) -> None:
        """The script may have printed its arguments."""
        if masked_words(self.command) != self.command:
            write_file(self.log_path, masked(self.log_path.read_text("utf-8", "replace"), self.command))

    def last_lines(self) -> list[str]:
        with self.log_path.open(encoding="utf-8", errors="replace") as log:
            lines = (line.rstrip()[:200] for line in log if line.strip() and not line.startswith("Traceback ("))
            return list(deque(lines, _LAST_LINES))

    def note_interruption(self) -> None:
        """It may have caught the signal, and finished early."""
        self.mask_log()
        set_aside(self.run)

    def start(self, place: str, environment: dict[str, str], log: IO[bytes]) -> subprocess.Popen[bytes]:
        set_aside(self.run)
        log.truncate(0)
        if any(str(self.run.own_files_path.absolute()) in word for word in self.command):
            self.run.own_files_path.mkdir(parents=True)
        sources = [str(Path(self.directory, source)) for source in self.sources]
        arm = ScriptArm(out=str(self.run.path.absolute()), settings=self.settings, sources=sources)
        paths = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
        ours = {ARM_VARIABLE: arm.to_json(), "PYTHONUNBUFFERED": "1", "PYTHONPATH": paths}
        try:
            return subprocess.Popen(
                self.command,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | environment | ours,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(
                f"Cannot run {error.filename or self.command[0]}: {error.strerror}. After --, give a program and its "
                "arguments as separate words, as in -- python train.py. No shell reads them."
            ) from None
