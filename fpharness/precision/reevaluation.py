"""Stepping with optimizers that evaluate the loss more than once: SAM and L-BFGS.

Each function returns the last evaluation that it made. If that one overflowed, the weights and the optimizer are as
they were before, and the attempt ends as a skip.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from fpharness.optim.rules import UpdateRule, params_of
from fpharness.precision.evaluation import Evaluation

EvaluateAgain = Callable[[Evaluation], Evaluation]


def evaluate_perturbed(rules: Sequence[UpdateRule], first: Evaluation, evaluate_again: EvaluateAgain) -> Evaluation:
    """Evaluate the batch at the perturbed weights that SAM asks for, and then restore the weights."""
    norm = first.euclidean_norm()
    with ExitStack() as stack:
        for rule in rules:
            if rule.perturbs_weights:
                stack.enter_context(rule.perturbed(first.by_parameter(), norm, first.scale))
        return evaluate_again(first)


class _OverflowError(Exception):
    """Breaks out of the optimizer's step."""


def step_with_search(rule: UpdateRule, first: Evaluation, evaluate_again: EvaluateAgain) -> Evaluation:
    """Step an optimizer that runs a line search, such as L-BFGS. Undo the step if any of its evaluations fails."""
    optimizer = rule.optimizer
    weights = {param: param.detach().clone() for param in params_of(optimizer)}
    state = copy.deepcopy(optimizer.state_dict())
    last, calls = first, 0

    def closure() -> float:
        nonlocal last, calls
        if calls:
            last = evaluate_again(last)
        calls += 1
        if not last.finite:
            raise _OverflowError
        last.unscale_and_clip([rule])
        return last.loss

    try:
        optimizer.step(closure)
    except BaseException as error:
        with torch.no_grad():
            for param, value in weights.items():
                param.copy_(value)
        optimizer.load_state_dict(state)
        if not isinstance(error, _OverflowError):
            raise
    return last
