"""Checking the optimizers and schedulers that are passed to a wrapper."""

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
from fpharness.optim.rules import UpdateRule, params_of, rule_for
from fpharness.precision.evaluation import Evaluation
from fpharness.precision.gradients import Accumulator
from fpharness.precision.notices import warn
from fpharness.precision.ranks import Ranks

Optimizers = Optimizer | Sequence[Optimizer]


def _as_list(given: Any) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    items = [item for item in items if item is not None]
    if len(set(map(id, items))) < len(items):
        raise ValueError("An optimizer or a scheduler is in the list twice, and would step twice")
    return items


def schedulers_of(given: Any) -> list[Any]:
    schedulers = _as_list(given)
    if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers):
        raise ValueError("ReduceLROnPlateau needs a metric: step it yourself after validation, and pass None here")
    return schedulers


class KnownOptimizers:
    """The optimizers that one wrapper has been given. They are remembered so that ``unwrap`` can restore them."""

    def __init__(self, accumulator: Accumulator) -> None:
        self._accumulator = accumulator
        self._seen: WeakSet[Optimizer] = WeakSet()
        self._not_stepped: set[Tensor] = set()  # parameters with a gradient that the last update did not step

    def __reduce__(self) -> tuple[Any, ...]:
        return KnownOptimizers, (self._accumulator,)

    def rules_for(self, given: Optimizers, plan: Plan, frozen: Collection[Tensor]) -> list[UpdateRule]:
        """Return each optimizer's update rule, or raise if it cannot work under ``plan``."""
        rules = [rule_for(optimizer) for optimizer in _as_list(given)]
        if not rules:
            raise ValueError("There is no optimizer to step")
        for rule in rules:
            if rule.searches and (plan.scaled or len(rules) > 1):
                raise ValueError(
                    f"{rule.name} cannot skip a step of its line search, so it works with neither loss scaling nor "
                    "another optimizer"
                )
            self._add_parameters(rule, plan, set(frozen))
            self._seen.add(rule.optimizer)
        return rules

    def _add_parameters(self, rule: UpdateRule, plan: Plan, frozen: set[Tensor]) -> None:
        accumulator = self._accumulator
        names = {hook.param: name for name, hook in accumulator.hooks.items()}
        for g, group in enumerate(rule.optimizer.param_groups):
            for i, param in enumerate(group["params"]):
                if param not in names:  # it is outside the model, as a loss function's parameter is
                    names[param] = f"param_groups[{g}][{i}]"
                    while names[param] in accumulator.hooks:  # another optimizer has one at the same position
                        names[param] += "'"
                    accumulator.add_parameter(names[param], param, in_model=False)
                accumulator.optimized.add(param)
                # A half weight in ``frozen`` is upcast to FP32 before it is stepped.
                stays_half = param.element_size() < 4 and param.requires_grad and param not in frozen
                if stays_half and not (rule.updates_half_weights or rounds_to_nearest(param)):
                    cause = (
                        f"{plan.masterless.name} has no master weights"
                        if plan.masterless
                        else f"{names[param]} was cast to half precision after the model was wrapped"
                    )
                    raise ValueError(
                        f"{cause}, and {rule.name} would compute in half precision. "
                        f"Use fpharness.Adam, or the mode {(plan.masterless or MODES['fp16']).with_masters.name}."
                    )

    def check_has_gradients(self, rules: Sequence[UpdateRule], evaluation: Evaluation) -> None:
        """Raise if the loop calls ``update`` once per optimizer, since the first call consumes all gradients.

        An update that has no gradients for any other reason gets a warning.
        """
        stepped = {param for rule in rules for param in params_of(rule.optimizer)}
        not_stepped_before, self._not_stepped = self._not_stepped, evaluation.by_parameter().keys() - stepped
        if not evaluation.gradients and evaluation.ranks.size == 1:
            if not_stepped_before & stepped:
                raise ValueError(
                    "The last update used up this optimizer's gradients too. Step the optimizers together, as in "
                    "wrapper.step(loss, [first, second])."
                )
            warn("This update has no gradients. Each call of update uses up all the accumulated gradients.")

    def leave_mode(self) -> None:
        for optimizer in self._seen:
            rule_for(optimizer).leave_mode()


_HISTORIES: WeakKeyDictionary[AmaxHistory, tuple[set[int], Ranks]] = WeakKeyDictionary()


def _advance_histories(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for history, (params, ranks) in list(_HISTORIES.items()):
        if any(id(param) in params for param in params_of(optimizer)):
            history.end_update(ranks.share)


@patch
def _hook_steps(undo: ExitStack) -> None:
    undo.enter_context(register_optimizer_step_post_hook(_advance_histories))


def advance_at_each_step(history: AmaxHistory, params: Iterable[Tensor], ranks: Ranks) -> None:
    """Advance delayed scaling's history whenever any optimizer steps ``params``, even in a plain loop."""
    _HISTORIES[history] = set(map(id, params)), ranks
    _hook_steps()


def stop_advancing(history: AmaxHistory) -> None:
    _HISTORIES.pop(history, None)
