"""The optimizers that a wrapper is handed: checking that it can serve them, and what they hold."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook

from fpharness.kernels.patches import patch
from fpharness.numerics.delayed_scaling import AmaxHistory
from fpharness.numerics.modes import MODES
from fpharness.numerics.plans import Plan
from fpharness.numerics.tensors import rounds_to_nearest
from fpharness.optim.rules import UpdateRule, rule_for
from fpharness.precision.gradients import Accumulator
from fpharness.precision.notices import warn
from fpharness.precision.ranks import Ranks

Optimizers = Optimizer | Sequence[Optimizer]


def _as_list(given: Any) -> list[Any]:
    found = list(given) if isinstance(given, list | tuple) else [given]
    found = [each for each in found if each is not None]
    if len({id(each) for each in found}) < len(found):
        raise ValueError("An optimizer or a scheduler is in the list twice, and would step twice")
    return found


def schedulers_of(given: Any) -> list[Any]:
    schedulers = _as_list(given)
    if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers):
        raise ValueError("ReduceLROnPlateau needs a metric: step it yourself after validation, and pass None here")
    return schedulers


def held_by(rules: Sequence[UpdateRule]) -> set[Tensor]:
    return {param for rule in rules for group in rule.optimizer.param_groups for param in group["params"]}


_HISTORIES: WeakKeyDictionary[AmaxHistory, tuple[set[int], Ranks]] = WeakKeyDictionary()


def _end_updates(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for history, (params, ranks) in list(_HISTORIES.items()):
        if any(id(param) in params for group in optimizer.param_groups for param in group["params"]):
            history.end_update(ranks.share)


@patch
def _hook_steps(undo: ExitStack) -> None:
    undo.enter_context(register_optimizer_step_post_hook(_end_updates))


def move_at_each_step(history: AmaxHistory, params: Iterable[Tensor], ranks: Ranks) -> None:
    """Of any optimizer of these parameters, since a plain loop steps without the wrapper."""
    _HISTORIES[history] = set(map(id, params)), ranks
    _hook_steps()


def stop_moving(history: AmaxHistory) -> None:
    _HISTORIES.pop(history, None)


class KnownOptimizers:
    """Admits optimizers for one model, and remembers them until the mode is left."""

    def __init__(self, accumulator: Accumulator) -> None:
        self._accumulator = accumulator
        self._seen: WeakSet[Optimizer] = WeakSet()
        self._passed_over: set[Tensor] = set()  # had gradients at the last update, and were in none of its optimizers

    def __reduce__(self) -> tuple[Any, ...]:
        return KnownOptimizers, (self._accumulator,)

    def admit(self, given: Optimizers, plan: Plan, frozen: Collection[Tensor]) -> list[UpdateRule]:
        """How to step each, if its needs can be met. The ``frozen`` half weights get masters if they thaw."""
        rules = [rule_for(optimizer) for optimizer in _as_list(given)]
        if not rules:
            raise ValueError("There is no optimizer to step")
        for rule in rules:
            if rule.searches and (plan.scaled or len(rules) > 1):
                raise ValueError(
                    f"{rule.name} cannot skip a step of its search, so it works with neither loss scaling nor "
                    "another optimizer"
                )
            self._check_parameters(rule, plan, set(frozen))
            self._seen.add(rule.optimizer)
        return rules

    def _check_parameters(self, rule: UpdateRule, plan: Plan, frozen: set[Tensor]) -> None:
        accumulator = self._accumulator
        names = {leaf.param: name for name, leaf in accumulator.leaves.items()}
        for g, group in enumerate(rule.optimizer.param_groups):
            for i, param in enumerate(group["params"]):
                if param not in names:  # such as a criterion's own, or another model's
                    names[param] = self._include_outsider(f"param_groups[{g}][{i}]", param)
                accumulator.optimized.add(param)
                if (
                    param.element_size() < 4
                    and param.requires_grad
                    and param not in frozen
                    and not (rule.updates_half_weights or rounds_to_nearest(param))
                ):
                    cause = (
                        f"{plan.masterless.name} has no master weights"
                        if plan.masterless
                        else f"{names[param]} was cast to half precision behind the wrapper's back"
                    )
                    raise ValueError(
                        f"{cause}, and {rule.name} would compute in half precision. "
                        f"Use fpharness.Adam, or the mode {(plan.masterless or MODES['fp16']).with_masters.name}."
                    )

    def _include_outsider(self, name: str, param: Tensor) -> str:
        while name in self._accumulator.leaves:  # another optimizer has one in the same place
            name += "'"
        self._accumulator.include(name, param, own=False)
        return name

    def check_turn(self, held: set[Tensor], with_gradients: Collection[Tensor]) -> None:
        """One update uses up all that was gathered, so a second optimizer's turn would find nothing."""
        passed_over, self._passed_over = self._passed_over, set(with_gradients) - held
        if not with_gradients and self._accumulator.ranks.size == 1:
            if passed_over & held:
                raise ValueError(
                    "The last update used up this optimizer's gradients too. Step them together, as in "
                    "wrapper.step(loss, [first, second])."
                )
            warn("This update has no gradients. One call of update uses up all that were gathered.")

    def leave_mode(self) -> None:
        for optimizer in self._seen:
            rule_for(optimizer).leave_mode()
