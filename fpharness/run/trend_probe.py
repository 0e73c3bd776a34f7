"""Scores a script's baseline weights in the other arms' precisions, both early in training and at the end.

A script might not give us its loss function until after training, and it does not say how long it will train. So we
save the weights whenever the number of updates doubles, keep the last few of those snapshots, and score one of them at
the end. The snapshots are temporary files, so that they do not add to the run's peak memory.
"""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

import numpy as np
import torch
from torch import Tensor

from fpharness.numerics.plans import Plan
from fpharness.numerics.tensors import local
from fpharness.precision.planning import plan_for
from fpharness.precision.update import Wrapper
from fpharness.run.files.format_costs import EARLY, FormatCost, FormatCosts
from fpharness.run.validation import Validated
from fpharness.torch_compat import without_function_modes

_SNAPSHOTS_KEPT = 3
_MOST_VALUES = 2**30  # a larger model is not measured, since its snapshots would take minutes and fill the disk


def _save(tensors: Sequence[Tensor], file: IO[bytes]) -> None:
    for tensor in tensors:
        np.save(file, local(tensor.data).cpu().reshape(-1).view(torch.uint8).numpy())


def _load(tensors: Sequence[Tensor], file: IO[bytes]) -> None:
    file.seek(0)
    for values in (local(tensor.data) for tensor in tensors):
        values.copy_(torch.from_numpy(np.load(file)).view(values.dtype).view(values.shape))


class TrendProbe:
    def __init__(self, plans: Mapping[str, Plan], wrappers: Sequence[Wrapper], undo: ExitStack) -> None:
        self._plans, self._wrappers, self._undo = plans, wrappers, undo
        self._snapshots: dict[int, tuple[list[Tensor], IO[bytes]]] = {}  # by update
        self.costs = FormatCosts(by_arm={})

    def is_due(self, update: int) -> bool:
        return bool(self._plans) and update.bit_count() == 1 and update not in self._snapshots

    def take_snapshot(self, update: int) -> None:
        models = [wrapper.model for wrapper in self._wrappers]
        tensors = [
            t for model in models for t in (*(p for p in model.parameters() if p.requires_grad), *model.buffers())
        ]
        tensors = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.layout == torch.strided]
        if len(self._snapshots) == _SNAPSHOTS_KEPT:
            self._snapshots.pop(min(self._snapshots))[1].close()
        if sum(tensor.numel() for tensor in tensors) <= _MOST_VALUES:
            with suppress(OSError), without_function_modes():  # a full disk must not end the training
                file = self._undo.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the run's end closes it)
                _save(tensors, file)
                self._snapshots[update] = tensors, file

    def measure(self, validated: Validated, update: int) -> None:
        """Score the validation's first batches in each arm's precision, with the current and with the early weights."""
        if not (earlier := [each for each in self._snapshots if each <= update / 2]):
            return
        early = min(earlier, key=lambda each: abs(math.log(each / (EARLY * update))))
        # The script's loss function may fail here, say if it has converted its model. The trend is then unknown.
        with suppress(Exception):
            at_end = self._costs_now(validated, update)
            with self._weights_of(early):
                at_first = self._costs_now(validated, early)
            self.costs = FormatCosts(by_arm={label: (at_first[label], at_end[label]) for label in self._plans})

    @contextmanager
    def _weights_of(self, update: int) -> Iterator[None]:
        tensors, snapshot = self._snapshots[update]
        with tempfile.TemporaryFile() as present:
            _save(tensors, present)
            try:
                _load(tensors, snapshot)
                yield
            finally:
                _load(tensors, present)

    def _costs_now(self, validated: Validated, update: int) -> dict[str, FormatCost]:
        costs, (own, tokens) = {}, validated.score_again()
        for label, plan in self._plans.items():
            with ExitStack() as stack:
                for wrapper in self._wrappers:
                    names = [name for name, _ in wrapper.model.named_modules(remove_duplicate=False)]
                    stack.enter_context(wrapper.following(plan_for(wrapper.model, plan.within(names))))
                costs[label] = FormatCost.between(own, validated.score_again()[0], tokens, update)
        return costs
