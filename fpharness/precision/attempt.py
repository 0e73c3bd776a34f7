"""One try at an update: from gathered gradients to the optimizer's step, or to an overflow."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from torch import Tensor

from fpharness.numerics.tensors import widen
from fpharness.optim.rules import Rule
from fpharness.precision.gradients import Accumulator, Evaluation


class _OverflowError(Exception):
    """Carries an overflow out of an optimizer that asked for another evaluation."""


class Attempt:
    """What ``optim.rules.Attempt`` promises to an optimizer. ``evaluation`` is always the latest."""

    def __init__(
        self,
        evaluation: Evaluation,
        evaluate: Callable[[], Evaluation],
        accumulator: Accumulator,
        loss_scale: float,
        grad_clip: float,
        half_moments: Collection[Tensor],
    ) -> None:
        self.evaluation, self._evaluate, self._accumulator = evaluation, evaluate, accumulator
        self.loss_scale, self._grad_clip, self.half_moments = loss_scale, grad_clip, half_moments

    def apply(self, rule: Rule) -> None:
        """Step, unless an evaluation overflows."""
        with suppress(_OverflowError):
            self._raise_on_overflow()
            if displaced := rule.displaced(self):
                with displaced:
                    self.evaluate_again()
            rule.step(self)

    def _raise_on_overflow(self) -> None:
        if not self.evaluation.finite:
            raise _OverflowError

    def evaluate_again(self) -> None:
        self.evaluation.gradients.clear()
        self.evaluation = self._evaluate()
        self._raise_on_overflow()

    @property
    def loss(self) -> float:
        return self.evaluation.loss

    @property
    def gradients(self) -> Mapping[Tensor, Tensor]:
        return {self._accumulator.master(name): gradient for name, gradient in self.evaluation.gradients.items()}

    @property
    def clip_factor(self) -> float:
        return min(1.0, self._grad_clip / (self.evaluation.norm + 1e-6))

    def global_norm(self) -> float:
        return self._accumulator.euclidean_norm(self.evaluation, self.loss_scale)

    def hand_over(self) -> None:
        """It unscales and clips in one product, and frees each half gradient as soon as that is widened."""
        factor = self.clip_factor / self.loss_scale
        while self.evaluation.gradients:
            name, gradient = self.evaluation.gradients.popitem()
            master = self._accumulator.master(name)
            master.grad = (widen(gradient).mul_(factor) if factor != 1 else gradient).to(master.dtype)
