"""Telling the user, once and by module, of what would otherwise be wrong in silence."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from torch import nn

from fpharness.errors import abridge
from fpharness.observer import NOTICES

notices = logging.getLogger(NOTICES)
_listeners: list[Callable[[str, str], None]] = []

MODEL = "(model)"  # computed in the model's own forward, outside every sub-module
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NEVER_NARROWED = (*_CONVOLUTIONS, nn.GRU, nn.RNN, nn.GRUCell, nn.RNNCell, nn.Bilinear)


def warn(message: str, kind: str = "note") -> None:
    """Log a warning about the model. A run records it too, however the user has configured logging."""
    for listener in _listeners:
        listener(message, kind)
    notices.warning("%s", message, extra={"kind": kind})


@contextmanager
def listening(listener: Callable[[str, str], None]) -> Iterator[None]:
    """Call ``listener`` with the message and the kind of each warning."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def running_module(model: nn.Module) -> str:
    """The innermost of the model's modules on the call stack. Hooks would cost every pass, and this only a find."""
    names = {id(module): name or MODEL for name, module in model.named_modules()}
    frame: FrameType | None = sys._getframe()
    while frame is not None and id(frame.f_locals.get("self")) not in names:
        frame = frame.f_back
    return MODEL if frame is None else names[id(frame.f_locals["self"])]


class HighPrecisionMatmuls:
    """Names the modules that are to be narrow, and whose products run in BF16 all the same."""

    def __init__(self, model: nn.Module, narrow: set[nn.Module]) -> None:
        self._model, self._told = model, set[str]()
        never = (n for n, module in model.named_modules() if module in narrow and isinstance(module, _NEVER_NARROWED))
        self._tell([name or MODEL for name in never])

    def note_running_module(self) -> None:
        self._tell([running_module(self._model)])

    def _tell(self, names: list[str]) -> None:
        if names := [name for name in names if name not in self._told]:
            self._told.update(names)
            warn(
                f"The products of {abridge(names, 10)} run in BF16, and so wider than asked. Only a weight's matrix "
                "product with one other tensor, and an LSTM, can be narrowed."
            )
