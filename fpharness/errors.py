"""The errors that fpharness raises on purpose."""

from collections.abc import Sequence
from typing import Any


class InputError(ValueError):
    """A mistake in the usage, the recipe or the input. The message gives the cause and the remedy."""


class RunError(RuntimeError):
    """The run failed because of the machine, such as a full disk, too little memory or a failed download."""


class LostProcessError(RunError):
    """Another process of the same run died or stopped answering."""


class DivergenceError(RuntimeError):
    """Training cannot continue. ``parameters`` names the ones at fault, and ``result`` is the last skipped step."""

    def __init__(self, message: str, parameters: Sequence[str] = (), result: Any = None) -> None:
        super().__init__(message)
        self.parameters = list(parameters)
        self.result = result


class MinGradScaleError(DivergenceError):
    """The loss scale fell below its minimum."""


class NaNError(DivergenceError):
    """The weights themselves are infinite or NaN."""


def abridge(items: Sequence[object], most: int = 3) -> str:
    """List the first few items for a message, and count the rest."""
    shown = ", ".join(map(str, items[:most]))
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


class StoppedError(KeyboardInterrupt):
    """A signal stopped the work. ``saved`` says whether a checkpoint was written first."""

    def __init__(self, signal_number: int, saved: bool = False) -> None:
        super().__init__(signal_number, saved)
        self.signal_number, self.saved = signal_number, saved


def counted(count: int, noun: str) -> str:
    """Return a phrase such as "1 run" or "2 runs"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
