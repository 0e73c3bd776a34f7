"""How the library reports progress without printing."""

from collections.abc import Sequence
from typing import Any

from fpharness.errors import abridge

NOTICES = "fpharness.notices"  # the logger for warnings from code that has no observer


class Observer:
    """Receives progress reports. This base class ignores them, and the command line's subclass displays them."""

    def note(self, message: str) -> None:
        """Receive a message for the user."""

    def note_lines(self, lines: Sequence[int], problem: str, examples: Sequence[str] = ()) -> None:
        """Receive a problem that these lines of the input share, with any ``examples`` to list after it."""
        self.note(f"Line{'s' * (len(lines) > 1)} {abridge(lines)}: {problem} {abridge(examples, 10)}".rstrip())

    def progress(self, task: str, done: float, total: float | None) -> None:
        """Receive the progress of a slow task, which has finished when ``done`` reaches ``total``."""

    def event(self, event: Any) -> None:
        """Receive an event of a training run."""


SILENT = Observer()
