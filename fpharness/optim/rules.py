"""How a wrapper steps each kind of optimizer.

Most optimizers need only ``grad``. One that needs more, such as the global gradient norm, registers a subclass of
``UpdateRule`` with ``rule_for``, beside its own definition.
"""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from functools import singledispatch
from typing import NamedTuple

from torch import Tensor
from torch.optim import LBFGS, Optimizer


class StepInputs(NamedTuple):
    """What a wrapper gives an update rule, besides the unscaled and clipped gradients in ``grad``."""

    scaled_gradients: Mapping[Tensor, Tensor]  # of the half weights, in whose grad they would underflow
    factor: float  # unscales and clips scaled_gradients
    half_moments: Collection[Tensor]  # the parameters whose mode keeps Adam's moments in FP16
    clipped_norm: float | None  # the 2-norm over all ranks, if a rule needs_global_norm


class UpdateRule:
    """Steps an ordinary optimizer."""

    evaluates_again = False  # it needs the loss as a function
    searches = False  # it evaluates the loss in the middle of its own step, as L-BFGS does
    perturbs_weights = False  # its next step needs the gradient at other weights, as SAM's does
    needs_global_norm = False
    updates_half_weights = False

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    @property
    def name(self) -> str:
        return type(self.optimizer).__name__

    def perturbed(self, gradients: Mapping[Tensor, Tensor], norm: float, scale: float) -> AbstractContextManager[None]:
        """Return a context in which the weights are perturbed. ``gradients`` are scaled, and their ``norm`` is not."""
        raise NotImplementedError

    def step(self, inputs: StepInputs) -> None:
        self.optimizer.step()

    def leave_mode(self) -> None:
        """Undo what a mode has done to the optimizer's state."""


@singledispatch
def rule_for(optimizer: Optimizer) -> UpdateRule:
    return UpdateRule(optimizer)


@rule_for.register(LBFGS)
class _LBFGSRule(UpdateRule):
    evaluates_again = searches = True
