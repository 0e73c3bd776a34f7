"""torch's switches for TF32 products."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def tf32(allowed: bool, device: torch.device) -> Iterator[None]:
    """cuDNN uses TF32 unless it is told not to. Compiled code cannot set the switches, and takes them as they are."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        yield
        return
    # torch has an older and a newer set of switches, and reading the older raises unless the two agree.
    backends: Any = torch.backends
    newer = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    with ExitStack() as stack:
        for backend in newer:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        for backend in (backends.cuda.matmul, backends.cudnn):
            with suppress(RuntimeError):  # the user's own settings already disagree
                if backend.allow_tf32 != allowed:
                    stack.callback(setattr, backend, "allow_tf32", not allowed)
                    backend.allow_tf32 = allowed
        for backend in newer:
            backend.fp32_precision = "tf32" if allowed else "ieee"
        yield
