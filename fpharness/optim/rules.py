"""How a wrapper steps each kind of optimizer.

Most optimizers need only ``grad``. Some need more, such as the global gradient norm. The module that defines such an
optimizer registers a subclass of ``UpdateRule`` for it with ``rule_for``.
"""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from functools import singledispatch
from typing import NamedTuple

from torch import Tensor
from torch.optim import LBFGS, Optimizer


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


class StepInputs(NamedTuple):
    """What a wrapper gives an update rule, besides the unscaled and clipped gradients in ``grad``."""

    # The gradients of half-precision weights. They still include the loss scale, since unscaling could underflow.
    scaled_gradients: Mapping[Tensor, Tensor]
    factor: float  # multiplying scaled_gradients by this unscales and clips them
    half_moments: Collection[Tensor]  # the parameters whose mode keeps Adam's moments in FP16
    clipped_norm: float | None  # the gradient's 2-norm over all ranks, or None if no rule needs it


class UpdateRule:
    """Steps an ordinary optimizer."""

    evaluates_again = False  # it computes the loss more than once per update, so it needs a closure
    searches = False  # it runs a line search inside its own step, as L-BFGS does
    perturbs_weights = False  # its next step needs the gradient at perturbed weights, as SAM's does
    needs_global_norm = False
    updates_half_weights = False

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    @property
    def name(self) -> str:
        return type(self.optimizer).__name__

    def perturbed(self, gradients: Mapping[Tensor, Tensor], norm: float, scale: float) -> AbstractContextManager[None]:
        """Return a context that perturbs the weights. ``gradients`` include the loss scale; ``norm`` does not."""
        raise NotImplementedError

    def step(self, inputs: StepInputs) -> None:
        self.optimizer.step()

    def leave_mode(self) -> None:
        """Undo any change that the precision mode has made to the optimizer's state, such as FP16 moments."""


@singledispatch
def rule_for(optimizer: Optimizer) -> UpdateRule:
    return UpdateRule(optimizer)


@rule_for.register(LBFGS)
class _LBFGSRule(UpdateRule):
    evaluates_again = searches = True
