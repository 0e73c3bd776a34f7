"""One try at an update: from gathered gradients to the optimizer's step, or to an overflow."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from fpharness.kernels.gradients import is_fused, unscaled
from fpharness.kernels.units import is_accelerator
from fpharness.numerics.tensors import HALF_TYPES, local, widen
from fpharness.optim.rules import Rule
from fpharness.precision.evaluation import Evaluation
from fpharness.precision.gradients import Accumulator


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
        self._global_norm: float | None = None

    def apply(self, rules: Sequence[Rule]) -> None:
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
    def gradients(self) -> Mapping[Tensor, Tensor]:
        return self._accumulator.by_master(self.evaluation.gradients)

    @property
    def clip_factor(self) -> float:
        return min(1.0, self._grad_clip / (self.evaluation.norm + 1e-6))

    def global_norm(self) -> float:
        if self._global_norm is None:
            self._global_norm = self._accumulator.euclidean_norm(self.evaluation, self.loss_scale)
        return self._global_norm

    def hand_over(self) -> None:
        """It unscales and clips in one product."""
        gradients, factor = self.evaluation.gradients, self.clip_factor / self.loss_scale
        masters = {name: self._accumulator.slots[name].master for name in gradients}
        masters = {name: master for name, master in masters.items() if master.element_size() >= 4}
        for name in [name for name, master in masters.items() if master.dtype == torch.float32]:
            if is_fused(gradients[name]):
                masters.pop(name).grad = unscaled(gradients.pop(name), factor)
        _widen_together(gradients, [name for name, master in masters.items() if master.is_contiguous()])
        for name, master in masters.items():  # each half gradient is freed as soon as it is widened
            master.grad = widen(gradients.pop(name)).to(master.dtype)
        if masters and factor != 1:
            torch._foreach_mul_([local(master.grad) for master in masters.values()], factor)  # type: ignore[arg-type]


def _widen_together(gradients: dict[str, Tensor], names: list[str]) -> None:
    """On an accelerator, widen the half ones among these in a few launches, however many they are."""
    half = [name for name in names if gradients[name].dtype in HALF_TYPES and is_accelerator(gradients[name].device)]
    if half and len({gradients[name].device for name in half}) == 1:
        tensors = [gradients[name] for name in half]
        flat = _flatten_dense_tensors(tensors).float()
        gradients.update(zip(half, _unflatten_dense_tensors(flat, tensors), strict=True))
