"""One try at an update: from gathered gradients to the optimizer's step, or to an overflow."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress

from torch import Tensor

from fpharness.numerics.tensors import local, rounds_to_nearest
from fpharness.optim.rules import UpdateRule
from fpharness.precision.evaluation import Evaluation
from fpharness.precision.gradients import Accumulator
from fpharness.torch_compat import foreach_mul_


class _OverflowError(Exception):
    """Carries an overflow out of an optimizer that asked for another evaluation."""


class Attempt:
    """What ``optim.rules.Attempt`` promises to an optimizer. ``evaluation`` is always the latest."""

    def __init__(
        self,
        evaluation: Evaluation,
        evaluate: Callable[[], Evaluation],
        accumulator: Accumulator,
        grad_clip: float,
        half_moments: Collection[Tensor],
    ) -> None:
        self.evaluation, self._evaluate, self._accumulator = evaluation, evaluate, accumulator
        self._grad_clip, self.half_moments = grad_clip, half_moments
        self._global_norm: float | None = None

    def apply(self, rules: Sequence[UpdateRule]) -> None:
        """Step every optimizer or, if any evaluation overflows, none."""
        with suppress(_OverflowError):
            self._raise_on_overflow()
            with ExitStack() as stack:
                if [stack.enter_context(move) for rule in rules if (move := rule.displaced(self))]:
                    self.evaluate_again()
            if any(rule.needs_global_norm for rule in rules):
                self.global_norm()  # while all the gradients are still here
            for rule in rules:
                rule.step(self)

    def _raise_on_overflow(self) -> None:
        if not self.evaluation.finite:
            raise _OverflowError

    def evaluate_again(self) -> None:
        self.evaluation.gradients.clear()
        self.evaluation, self._global_norm = self._evaluate(), None
        self._raise_on_overflow()

    @property
    def loss(self) -> float:
        return self.evaluation.loss

    @property
    def loss_scale(self) -> float:
        return self.evaluation.scale

    @property
    def gradients(self) -> Mapping[Tensor, Tensor]:
        return self._accumulator.by_parameter(self.evaluation.gradients)

    @property
    def clip_factor(self) -> float:
        return min(1.0, self._grad_clip / (self.evaluation.norm + 1e-6))

    def global_norm(self) -> float:
        if self._global_norm is None:
            self._global_norm = self._accumulator.euclidean_norm(self.evaluation)
        return self._global_norm

    def hand_over(self) -> None:
        """It unscales and clips in one product."""
        gradients, factor = self.evaluation.gradients, self.clip_factor / self.loss_scale
        handed = []
        for name in list(gradients):
            if (param := self._accumulator.leaves[name].param).element_size() >= 4 or rounds_to_nearest(param):
                param.grad = gradients.pop(name).to(param.dtype)
                handed.append(local(param.grad))
        if handed and factor != 1:
            foreach_mul_(handed, factor)
