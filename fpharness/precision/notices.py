"""Warning the user about a model that runs differently from what they asked for."""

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

MODEL = "(model)"  # the name for the model's own forward, outside all of its submodules
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NEVER_QUANTIZED = (*_CONVOLUTIONS, nn.GRU, nn.RNN, nn.GRUCell, nn.RNNCell, nn.Bilinear)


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
    """Return the name of the innermost of the model's modules that is running."""
    # Inspect the stack instead of registering hooks, which would slow down every forward pass.
    names = {id(module): name or MODEL for name, module in model.named_modules()}
    frame: FrameType | None = sys._getframe()
    while frame is not None and id(frame.f_locals.get("self")) not in names:
        frame = frame.f_back
    return MODEL if frame is None else names[id(frame.f_locals["self"])]


class HighPrecisionMatmuls:
    """Warns once for each module that the plan quantizes, but whose matmuls fall back to BF16."""

    def __init__(self, model: nn.Module, quantized: set[nn.Module]) -> None:
        self._model, self._warned = model, set[str]()
        never = {module for module in quantized if isinstance(module, _NEVER_QUANTIZED)}
        self._warn_once([name or MODEL for name, module in model.named_modules() if module in never])

    def note_running_module(self) -> None:
        self._warn_once([running_module(self._model)])

    def _warn_once(self, names: list[str]) -> None:
        if names := [name for name in names if name not in self._warned]:
            self._warned.update(names)
            warn(
                f"The matmuls of {abridge(names, 10)} run in BF16, a higher precision than asked. Only an LSTM, or "
                "the matmul of a weight with one other tensor, can be quantized."
            )
