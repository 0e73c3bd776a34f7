"""How the library reports progress without printing."""

from typing import Any

NOTICES = "fpharness.notices"  # the logger for what would be wrong in silence, where no observer is at hand


class Observer:
    """Hears about work as it goes. This one ignores everything; the command line shows it."""

    def note(self, message: str) -> None:
        """Something that the user should know."""

    def progress(self, task: str, done: float, total: float | None) -> None:
        """How far a slow task has come. It has ended when ``done`` reaches ``total``."""

    def event(self, event: Any) -> None:
        """One of the events of a training run."""


SILENT = Observer()
