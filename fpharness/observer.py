"""How the library reports progress without printing."""

from typing import Any

NOTICES = "fpharness.notices"  # the logger for warnings from code that has no observer


class Observer:
    """Receives progress reports. This base class ignores them, and the command line's subclass displays them."""

    def note(self, message: str) -> None:
        """Receive a message for the user."""

    def progress(self, task: str, done: float, total: float | None) -> None:
        """Receive the progress of a slow task, which has finished when ``done`` reaches ``total``."""

    def event(self, event: Any) -> None:
        """Receive an event of a training run."""


SILENT = Observer()
