"""Defaults and limits for the options of ``compare`` and ``advise``. ``--help`` imports this, so it avoids torch."""

import math
from collections.abc import Iterable

from fpharness.errors import InputError
from fpharness.numerics.modes import find_mode
from fpharness.numerics.targets import Target

DEFAULT_MODES = ("fp32", "fp16", "amp")
ADVISED_MODES = ("int8", "fp8", "fp8-rowwise", "mxfp8", "mxfp6", "nvfp4", "mxfp4")
DEFAULT_SEEDS = 3
DEFAULT_MARGIN = 0.5
DEFAULT_LOSS_MARGIN = 0.01
MOST_SEEDS = 100
MOST_JOBS = 64
MOST_PROCESSES = 64
MOST_UPDATES = 10**12


def check_loss_margin(margin: float | None) -> float:
    """Return the margin, or the default if it is None."""
    margin = DEFAULT_LOSS_MARGIN if margin is None else margin
    if not 0 < margin < math.inf:
        raise InputError(
            f"--loss-margin takes a number above 0, not {margin:g}. It is the largest rise in held-out loss that you "
            f"accept, and its default is {DEFAULT_LOSS_MARGIN}."
        )
    return margin


def check_margin(margin: float) -> float:
    if not 0 < margin <= 100:
        raise InputError(f"--margin takes a number of BLEU points above 0 and up to 100, not {margin:g}.")
    return margin


def check_count(flag: str, count: int, most: int) -> None:
    if not 1 <= count <= most:
        raise InputError(f"{flag} takes a number from 1 to {most}, not {count}.")


def modes_to_advise(names: Iterable[str] | None, target: Target | None) -> list[str]:
    """Check and return the modes that the advice may choose from."""
    # Delayed scaling needs a history of many updates, which a few batches cannot give.
    default = ADVISED_MODES if target is None else [name for name in target.modes if not find_mode(name).delayed]
    modes = [find_mode(name.strip()) for name in (default if names is None else names)]
    if target:
        target.check(modes)
    if not modes:
        raise InputError("Name at least one quantized mode to choose from, such as fp8.")
    if unquantized := [mode.name for mode in modes if mode.operands is None]:
        raise InputError(
            f"For advice, --precision takes modes narrower than 16 bits, such as fp8,mxfp4, and not {unquantized[0]}. "
            "A layer that is too sensitive for all of them stays in amp-bf16."
        )
    return list(dict.fromkeys(mode.name for mode in modes))
