"""Weighting several losses so that their gradients have the same norm."""

import math
from collections.abc import Mapping


class GradBalancer:
    """Weights K named losses so that each one's gradient has the norm T / K. Pass it to a wrapper as ``balancer=``.

    T is ``target_norm`` if given, else the wrapper's clip threshold, else 1. The norms are those of the whole
    update, so accumulation and the number of processes do not change the result.
    """

    def __init__(self, *, target_norm: float | None = None, epsilon: float = 1e-4) -> None:
        if not (epsilon > 0 and (target_norm is None or 0 < target_norm < math.inf)):
            raise ValueError(f"target_norm and epsilon must be positive, not {target_norm} and {epsilon}")
        self.target_norm, self.epsilon = target_norm, epsilon


def loss_weights(balancer: GradBalancer, norms: Mapping[str, float], grad_clip: float) -> dict[str, float]:
    total = balancer.target_norm or (grad_clip if math.isfinite(grad_clip) else 1.0)
    return {name: total / len(norms) / (norm + balancer.epsilon) for name, norm in norms.items()}
