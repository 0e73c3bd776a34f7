"""The policy that raises and lowers the loss scale."""

import math
from collections.abc import Mapping
from typing import Any


class LossScaler:
    """Decides the loss scale from the history of overflows. Pass it to a wrapper as ``scaler=``.

    ``dynamic`` multiplies the scale by ``backoff_factor`` on an overflow, and by ``growth_factor`` after
    ``growth_interval`` updates in a row without one. ``hysteresis`` is the same, except that it starts to back off only
    at the ``hysteresis``-th overflow since the last growth. ``static`` never changes the scale. ``max_scale`` limits
    only growth, so ``init_scale`` may exceed it.
    """

    def __init__(
        self,
        *,
        init_scale: float = 8192.0,
        policy: str = "dynamic",
        growth_interval: int = 128,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        min_scale: float = 1e-4,
        max_scale: float = 2.0**24,
        hysteresis: int = 2,
    ) -> None:
        rules = {
            "policy must be dynamic, static or hysteresis": policy in ("dynamic", "static", "hysteresis"),
            "the growth interval must be at least 1": growth_interval >= 1,
            "the growth factor must be at least 1": 1 <= growth_factor < math.inf,
            "an overflow must not raise the scale: backoff_factor is in (0, 1]": 0 < backoff_factor <= 1,
            "the scale's limits must have 0 <= min_scale <= max_scale": 0 <= min_scale <= max_scale,
            "hysteresis must be at least 1": hysteresis >= 1,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)
        self.policy = policy
        self.growth_interval, self.growth_factor, self.backoff_factor = growth_interval, growth_factor, backoff_factor
        self.min_scale, self.max_scale = min_scale, max_scale
        self.hysteresis = hysteresis if policy == "hysteresis" else 1
        self.scale = init_scale
        self.streak = 0  # updates since the last overflow or growth
        self.credits = self.hysteresis

    @property
    def scale(self) -> float:
        return self._scale

    @scale.setter
    def scale(self, value: float) -> None:
        if not 0 < value < math.inf:
            raise ValueError(f"the loss scale must be positive and finite, not {value}")
        self._scale = float(value)

    def update(self, overflow: bool) -> None:
        """Adjust the scale after one attempt at an update."""
        self.streak = 0 if overflow else self.streak + 1
        if self.policy == "static":
            return
        if overflow:
            self.credits = max(0, self.credits - 1)
            if not self.credits:
                self.scale *= self.backoff_factor
        elif self.streak >= self.growth_interval:
            self.scale = max(self.scale, min(self.scale * self.growth_factor, self.max_scale))
            self.streak, self.credits = 0, self.hysteresis

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "streak": self.streak, "credits": self.credits}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.scale, self.streak = state["scale"], state["streak"]
        self.credits = min(state["credits"], self.hysteresis)
