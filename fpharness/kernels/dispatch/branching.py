"""Patches ``torch.cond`` so that its branches run in the active mode.

Even in eager code, torch traces the branches in a context where no scope can be entered. If the predicate is a Python
bool, torch calls one branch directly, so the patch converts the predicate to a bool.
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
    original_cond = torch.cond

    @wraps(original_cond)
    def cond(pred: Any, *args: Any, **kwargs: Any) -> Any:
        in_a_pass = current_context().copies is not None and not is_transformed()
        return original_cond(bool(pred) if in_a_pass else pred, *args, **kwargs)

    assign(undo, torch, "cond", cond)
