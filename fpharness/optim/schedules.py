"""Learning-rate schedules. Each returns the fraction of the peak learning rate for update ``k``, counted from 1."""

import math


def default_warmup(planned: int) -> int:
    return min(200, max(1, planned // 4))


def gnmt(k: int, planned: int, warmup: int) -> float:
    """GNMT v2: exponential warm-up from 1%, a plateau, then four halvings over the last third."""
    if k <= warmup:
        return 0.01 ** ((warmup - k) / warmup)
    decay_start = math.floor(0.666 * planned)
    if k < decay_start:
        return 1.0
    interval = max(1, (planned - decay_start) // 4)
    return 0.5 ** min(4, (k - decay_start) // interval + 1)


def linear(k: int, planned: int, warmup: int) -> float:
    """Linear warm-up, a plateau, then a straight line toward zero over the second half."""
    return min(1.0, k / max(1, warmup), (planned - k + 1) / max(1, planned // 2))


def inverse_sqrt(k: int, planned: int, warmup: int) -> float:
    """Linear warm-up, then 1 / sqrt(k) (Vaswani et al., 2017)."""
    return min(k / max(1, warmup), math.sqrt(max(1, warmup) / k))


def constant(k: int, planned: int, warmup: int) -> float:
    """Linear warm-up, then the peak learning rate."""
    return min(1.0, k / max(1, warmup))


SCHEDULES = {"gnmt": gnmt, "linear": linear, "inverse_sqrt": inverse_sqrt, "constant": constant}
