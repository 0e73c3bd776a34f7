"""One run of a user's command. The ``Run`` inside it gets its folder and settings from an environment variable."""

import os
import re
import subprocess
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fpharness.compare.folder import ComparisonFolder, set_aside
from fpharness.compare.jobs import Job, Outcome
from fpharness.errors import InputError
from fpharness.machine.launch import with_program_found
from fpharness.run import evidence
from fpharness.run.files.folder import RunFolder
from fpharness.run.files.info import ARM_VARIABLE, ScriptArm, ScriptSettings
from fpharness.run.masking import masked, masked_words
from fpharness.storage import write_file

_LOG_LINES_SHOWN = 12
# This folder has a sitecustomize module, which records the files that the script opens before it imports fpharness.
_STARTUP = Path(evidence.__file__).with_name("startup")
_MACHINE_ERRORS = re.compile(r"MemoryError|can't allocate memory|No space left on device|killed by signal")


def fault_of(run: RunFolder, status: int = 0) -> str | None:
    """Return why a run cannot be used, as a phrase that follows "the script", or None if it can be used.

    A run that diverged can be used.
    """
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


@dataclass(frozen=True)
class ScriptJob(Job):
    command: Sequence[str]
    directory: str
    settings: ScriptSettings
    sources: Sequence[str]  # the .py and .sh files that the command names
    is_baseline: bool
    # The other arms. To measure their trends, this run scores its own weights in each of their precisions.
    others: dict[str, ScriptSettings]

    @property
    def done(self) -> bool:
        return fault_of(self.run) is None

    def start(self, device: str, environment: dict[str, str], log: IO[bytes]) -> subprocess.Popen[bytes]:
        set_aside(self.run)  # a script cannot resume
        log.truncate(log.seek(0))  # on Windows, the child writes at this position even in append mode
        if any(str(self.run.own_files_path.absolute()) in word for word in self.command):  # it uses {out}
            self.run.own_files_path.mkdir(parents=True)
        sources = [str(Path(self.directory, source)) for source in self.sources]
        arm = ScriptArm(out=str(self.run.path.absolute()), settings=self.settings, sources=sources, others=self.others)
        paths = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
        variables = {ARM_VARIABLE: arm.to_json(), "PYTHONUNBUFFERED": "1", "PYTHONPATH": paths}
        variables["PYTHONIOENCODING"] = "utf-8:backslashreplace"  # Windows' default for a file lacks most characters
        try:
            return subprocess.Popen(
                with_program_found(self.command, self.directory),
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | environment | variables,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(
                f"Cannot run {error.filename or self.command[0]}: {error.strerror}. After --, give a program and its "
                "arguments as separate words, as in -- python train.py. No shell reads them."
            ) from None

    def machine_failed(self, status: int) -> bool:
        if status == 0 or super().machine_failed(status):
            return status != 0
        if (summary := self.run.summary()) is None:
            # A Run that was opened and wrote no summary was killed, even if a launcher's exit status hides the signal.
            return self.run.info_path.exists()
        return bool(_MACHINE_ERRORS.search(summary.error or ""))

    def finish(self, status: int) -> Outcome:
        self._mask_log()
        fault, killed = fault_of(self.run, status), self.machine_failed(status)
        if fault is None:
            summary = self.run.summary()
            loss = summary.validation_loss if summary and summary.status == "finished" else None
            return Outcome("diverged" if loss is None else f"held-out loss {loss:.5g}")
        set_aside(self.run)
        message = f"In {self.label}, the script {fault}."
        if lines := self._last_log_lines():
            message += "\n  ".join([f" Its last lines, from {self.log_path}:", *lines])
        if self.is_baseline and not killed and not ComparisonFolder(self.run.path.parent).runs_of(self.label):
            raise InputError(message)  # the script has never worked, so no other job is worth starting
        return Outcome(fault, failed=True, details=message)

    def after_interruption(self) -> None:
        self._mask_log()
        # The script may have caught the signal and finished its Run early, and that run must not count as done.
        set_aside(self.run)

    def _mask_log(self) -> None:
        """Mask the command's secrets in the log, in case the script printed its arguments."""
        if masked_words(self.command) != self.command:
            write_file(self.log_path, masked(self.log_path.read_text("utf-8", "replace"), self.command))

    def _last_log_lines(self) -> list[str]:
        with self.log_path.open(encoding="utf-8", errors="replace") as log:
            lines = (line.rstrip()[:200] for line in log if line.strip() and not line.startswith("Traceback ("))
            return list(deque(lines, _LOG_LINES_SHOWN))
