"""Ending an attempt as an update or a skip: moving the loss scale, and deciding when training has diverged."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fpharness.errors import DivergenceError, MinGradScaleError, NaNError, abridge
from fpharness.numerics.delayed_scaling import AmaxHistory
from fpharness.numerics.rounding import RoundingGenerator
from fpharness.precision.evaluation import Evaluation
from fpharness.precision.scaler import LossScaler

log = logging.getLogger("fpharness")

MAX_SKIPS_IN_A_ROW = 50


@dataclass(frozen=True)
class StepResult:
    """What ``step`` or ``update`` did. After ``update=False``, it is neither ``applied`` nor ``skipped``."""

    loss_scale: float
    new_scale: float
    applied: bool = False
    skipped: bool = False
    reason: str | None = None  # "loss" or "gradient"
    parameters: list[str] = field(default_factory=list)  # those whose gradients overflowed
    grad_norm: float | None = None  # unscaled, before clipping
    loss: float | None = None  # summed over micro-batches, averaged over ranks
    loss_norms: dict[str, float] = field(default_factory=dict)  # each named loss's gradient norm, under a balancer


class SkipRecord:
    """The state that lasts across attempts, such as the loss scaler. If ``scaler`` is None, the loss scale is 1."""

    def __init__(self, scaler: LossScaler | None) -> None:
        self._unscaled = LossScaler(init_scale=1, policy="static")
        self.scaler = self._given = scaler or self._unscaled
        self.updates = self.skips_in_a_row = 0
        self.generator = RoundingGenerator(torch.initial_seed())  # for stochastic rounding
        self.history = AmaxHistory()  # for delayed scaling

    @property
    def scaled(self) -> bool:
        return self.scaler is not self._unscaled

    def use_scaler(self, needed: bool) -> None:
        """Turn loss scaling on or off, as a switch of modes requires. While it is off, the scaler keeps its state."""
        self.scaler = self._given if needed else self._unscaled

    def end_attempt(self, first: Evaluation, last: Evaluation) -> StepResult:
        """Adjust the loss scale, and return the result. ``last`` differs from ``first`` only for SAM and L-BFGS."""
        old = self.scaler.scale
        self.generator.begin(self.generator.seed, self.generator.attempt + 1)
        self.scaler.update(overflow=not last.finite)
        self.skips_in_a_row = 0 if last.finite else self.skips_in_a_row + 1
        new = self.scaler.scale
        result = StepResult(old, new, True, grad_norm=last.norm, loss=first.loss, loss_norms=last.loss_norms)
        if not last.finite:
            reason = "gradient" if math.isfinite(last.loss) else "loss"
            result = replace(result, applied=False, skipped=True, reason=reason, parameters=last.overflowed)
            where = abridge(last.overflowed) or "no parameter"
            log.warning("Skipped a batch at loss scale %g: non-finite %s (%s)", old, reason, where)
        if new != old:
            log.info("Loss scale changed from %g to %g", old, new)
        return result

    def divergence(self, skip: StepResult, broken_weights: list[str]) -> DivergenceError | None:
        """Return the error to raise if training cannot recover from this skip."""
        if broken_weights:
            return NaNError(f"These weights are infinite or NaN: {abridge(broken_weights)}", broken_weights, skip)
        fault = f"the {skip.reason} is not finite" + (f" ({abridge(skip.parameters)})" if skip.parameters else "")
        if skip.new_scale < min(skip.loss_scale, self.scaler.min_scale):
            message = f"The loss scale fell below its minimum of {self.scaler.min_scale:g}, and {fault}"
            return MinGradScaleError(message, skip.parameters, skip)
        if self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            message = f"{self.skips_in_a_row} batches in a row were skipped: {fault}"
            return DivergenceError(message, skip.parameters, skip)
        return None

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "scaled": self.scaled,
            "scaler": self.scaler.state_dict(),
            "skips_in_a_row": self.skips_in_a_row,
            # This is the state of the generator for stochastic rounding, under the name that stored checkpoints use.
            # It includes the number of draws, because in a plain loop the generator's attempt count never advances.
            "dice": [self.generator.seed, self.generator.attempt, self.generator.draws],
            "amax_history": self.history.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["scaled"] == self.scaled:  # a scale saved in FP16 is of no use in BF16, and vice versa
            self.scaler.load_state_dict(state["scaler"])
        self.skips_in_a_row = state["skips_in_a_row"]
        self.generator.begin(*state.get("dice", (self.generator.seed, 0)))
        self.history.load_state_dict(state.get("amax_history", AmaxHistory().state_dict()))
