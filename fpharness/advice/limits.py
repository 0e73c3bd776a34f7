"""Defaults and limits for the options of ``compare`` and ``advise``. ``--help`` imports this, so it avoids torch."""

import math
from collections.abc import Iterable
from numbers import Real

from fpharness.errors import InputError
from fpharness.numerics.modes import Mode, OwnModes, find_mode
from fpharness.numerics.targets import Target

DEFAULT_MODES = ("fp32", "fp16", "amp")
ADVISED_MODES = ("int8", "fp8", "fp8-rowwise", "mxfp8", "mxfp6", "nvfp4", "mxfp4")
# For a horizon, the better FP4 recipes replace mxfp4, which can collapse late in a run.
HORIZON_MODES = (*ADVISED_MODES[:-1], "nvfp4-4over6", "nvfp4-quartet2")
DEFAULT_SEEDS = 3
DEFAULT_MARGIN = 0.5
DEFAULT_LOSS_MARGIN = 0.01
MOST_SEEDS = 100
MOST_JOBS = 64
MOST_PROCESSES = 64
MOST_UPDATES = 10**12
LEAST_UPDATES = 16  # the shortest runs that a forecast can start from
USUAL_REACH = 8  # the ratio of the horizon to the measured length that the forecast's benchmark tests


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


def check_horizon(horizon: int | None) -> int | None:
    if horizon is None:
        return None
    if isinstance(horizon, bool) or not isinstance(horizon, Real) or not 1 <= horizon <= MOST_UPDATES or horizon % 1:
        raise InputError(f"The horizon is the number of updates in your real run, such as 8000, not {horizon!r}.")
    return int(horizon)


def modes_to_advise(
    names: Iterable[str] | None, own: OwnModes, target: Target | None, horizon: int | None
) -> dict[str, Mode]:
    """Check and return the modes that the advice may choose from, by name."""
    default: Iterable[str] = HORIZON_MODES if horizon else ADVISED_MODES
    if target:  # delayed scaling needs a history of many updates, which a few batches cannot give
        default = [name for name in target.modes if not find_mode(name).delayed]
    modes = [find_mode(name.strip(), own) for name in (default if names is None else names)]
    if pair := next((mode.name for mode in modes if mode.pair), None):
        raise InputError(f"For advice, name single modes, and not {pair}. With a horizon, it pairs them by itself.")
    if target:
        target.check(modes)
    if not modes:
        raise InputError("Name at least one quantized mode to choose from, such as fp8.")
    if unquantized := [mode.name for mode in modes if mode.operands is None]:
        raise InputError(
            f"For advice, --precision takes modes narrower than 16 bits, such as fp8,mxfp4, and not {unquantized[0]}. "
            "A layer that is too sensitive for all of them stays in amp-bf16."
        )
    return {mode.name: mode for mode in modes}
