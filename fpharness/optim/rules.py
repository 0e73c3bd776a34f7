"""How an optimizer says what it needs of a wrapper, and what a wrapper offers it."""

import copy
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from functools import singledispatch
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer


class Attempt(Protocol):
    """One try at an update, after an evaluation that came out finite on every rank."""

    @property
    def loss(self) -> float: ...

    @property
    def gradients(self) -> Mapping[Tensor, Tensor]:
        """Those not yet handed over, by parameter: still times ``loss_scale``, and not clipped."""

    @property
    def loss_scale(self) -> float: ...

    @property
    def clip_factor(self) -> float: ...

    @property
    def half_moments(self) -> Collection[Tensor]:
        """The parameters whose mode keeps their moments in half precision."""

    def global_norm(self) -> float:
        """The 2-norm of the unscaled gradient, over all ranks, before clipping."""

    def hand_over(self) -> None:
        """Leave the unscaled and clipped gradients in ``grad``, but for half parameters, where they would vanish."""

    def evaluate_again(self) -> None:
        """Evaluate the same batch at the parameters' present values. An overflow raises, and ends as a skip."""


class UpdateRule:
    """How to step an ordinary optimizer, which needs only ``grad``. Subclasses are for those that need more."""

    evaluates_again = False  # so it must be given a function
    searches = False  # it evaluates in the middle of its step, where no overflow can be skipped over
    needs_global_norm = False
    updates_half_weights = False

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    @property
    def name(self) -> str:
        return type(self.optimizer).__name__

    def displaced(self, attempt: Attempt) -> AbstractContextManager[None] | None:
        """A context that holds the weights where the gradient is to be taken, if that is not where they are."""
        return None

    def step(self, attempt: Attempt) -> None:
        attempt.hand_over()
        self.optimizer.step()

    def leave_mode(self) -> None:
        """Undo what a mode has done to the optimizer's state."""


@singledispatch
def rule_for(optimizer: Optimizer) -> UpdateRule:
    """An optimizer that needs more registers its own rule, beside its definition."""
    return UpdateRule(optimizer)


@rule_for.register(LBFGS)
class _LBFGSRule(UpdateRule):
    evaluates_again = searches = True

    def step(self, attempt: Attempt) -> None:
        """Let it evaluate as often as it likes, and undo its work if any evaluation fails."""
        weights = {param: param.detach().clone() for group in self.optimizer.param_groups for param in group["params"]}
        state, evaluations = copy.deepcopy(self.optimizer.state_dict()), 0

        def evaluate() -> float:
            nonlocal evaluations
            if evaluations:
                attempt.evaluate_again()
            evaluations += 1
            attempt.hand_over()
            return attempt.loss

        try:
            self.optimizer.step(evaluate)
        except BaseException:
            with torch.no_grad():
                for param, value in weights.items():
                    param.copy_(value)
            self.optimizer.load_state_dict(state)
            raise
