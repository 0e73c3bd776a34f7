"""Letting the branches of ``torch.cond`` run in the mode.

Even in eager code, torch traces them where no scope can be entered. Given a Python bool, it simply calls one.
"""

from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch

from fpharness.kernels.context import current_context
from fpharness.kernels.cpu.availability import is_transformed
from fpharness.kernels.patches import assign, patch


@patch
def branch_eagerly(undo: ExitStack) -> None:
    torchs = torch.cond

    @wraps(torchs)
    def cond(pred: Any, *args: Any, **kwargs: Any) -> Any:
        in_a_pass = current_context().copies is not None and not is_transformed()
        return torchs(bool(pred) if in_a_pass else pred, *args, **kwargs)

    assign(undo, torch, "cond", cond)
