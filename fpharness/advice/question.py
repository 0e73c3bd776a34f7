"""The inputs of ``advise``: the model, its layers and data, and the run that the plan is for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from fpharness.advice.cost_model import bits_of
from fpharness.advice.layers import Group
from fpharness.advice.sensitivity import Subject
from fpharness.advice.terms import Terms
from fpharness.errors import InputError
from fpharness.numerics.modes import UNQUANTIZED, Mode, OwnModes
from fpharness.numerics.targets import Target

Choice = dict[Group, Mode]
# The shares of a layer's FLOPs in the forward pass, which has one matmul, and the backward pass, which has two.
PASS_SHARES = (1 / 3, 2 / 3)


@dataclass(frozen=True)
class Question:
    run: str
    subject: Subject
    training_losses: Sequence[float]
    groups: Sequence[Group]
    samples: tuple[Sequence[Any], Sequence[Any]]  # the batches that choose the plan, and those that check it
    modes: Mapping[str, Mode]  # the modes that the plan may use, by name
    margin: float
    terms: Terms
    target: Target | None
    horizon: int | None

    def __post_init__(self) -> None:
        if self.horizon and not self.updates:
            raise InputError(
                "Advice for a horizon extrapolates from the run's own length, and this run has made no update. Train "
                "for about an eighth of the horizon first, or leave out the horizon."
            )

    @property
    def updates(self) -> int:
        return len(self.training_losses)

    @property
    def own_modes(self) -> OwnModes:
        return {name: mode.definition for name, mode in self.modes.items() if mode.definition}

    @property
    def shares(self) -> dict[Group, float]:
        total = sum(group.work for group in self.groups)
        return {group: group.work / total for group in self.groups}

    @property
    def modules(self) -> list[tuple[str, nn.Module]]:
        return [item for wrapper in self.subject.wrappers for item in wrapper.model.named_modules()]

    def price(self, mode: Mode) -> float:
        """Return the cost of a matmul in this mode, on a scale where BF16 costs 16.

        With both a horizon and a target, the cost is proportional to the matmul's time. Otherwise it is the mode's
        bits.
        """
        if self.horizon and self.target:
            return bits_of(UNQUANTIZED) * self.target.rate(UNQUANTIZED) / self.target.rate(mode)
        return bits_of(mode)

    def flop_shares(self, choice: Choice, tail: float) -> list[tuple[Mode, float]]:
        """Return each mode's shares of the whole run's weight-matmul FLOPs. A mode may be listed more than once."""
        before_switch = [
            (mode, (1 - tail) * share * pass_share)
            for group, share in self.shares.items()
            for mode, pass_share in zip((choice[group].forward, choice[group].backward), PASS_SHARES, strict=True)
        ]
        return [*before_switch, (UNQUANTIZED, tail)] if tail else before_switch
