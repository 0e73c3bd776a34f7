"""Each held-out example's loss, in the run's precision and with the same weights in FP32."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import tee
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fpharness.advice.losses import LossFunction, own_copy, sums_and_counts
from fpharness.errors import InputError
from fpharness.machine.generators import generators_kept, seed_all
from fpharness.machine.world import World
from fpharness.numerics.modes import FP32
from fpharness.numerics.plans import Plan
from fpharness.precision.update import Wrapper
from fpharness.run.example_losses import ExampleLosses
from fpharness.tracking.fingerprints import fingerprint


class _Scored(NamedTuple):
    """One batch."""

    fingerprint: str
    sums: Tensor
    counts: Tensor


@contextmanager
def _evaluating(wrappers: Sequence[Wrapper]) -> Iterator[None]:
    """Every module that runs is in ``eval()`` mode, also of a model that was not wrapped, such as a moving average."""
    before: dict[nn.Module, bool] = {}

    def evaluate(model: nn.Module, *_: Any) -> None:
        if model not in before:
            before.update({module: module.training for module in model.modules() if module not in before})
            model.eval()

    with (
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        register_module_forward_pre_hook(evaluate),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*when there are global hooks")
        try:
            for wrapper in wrappers:
                evaluate(wrapper.model)
            yield
        finally:
            for module, training in before.items():
                if module.training != training:
                    module.train(training)  # its children come later, and are put right in their turn


def _score(losses: LossFunction, batches: Iterable[Any]) -> list[_Scored]:
    """Every run draws the same random numbers here, and its training draws go on as if nothing had happened."""
    with generators_kept():
        seed_all(0)
        return [
            _Scored(fingerprint(batch), *(part.double().cpu() for part in sums_and_counts(losses(own_copy(batch)))))
            for batch in batches
        ]


def _score_in_fp32(losses: LossFunction, batches: Iterable[Any], wrappers: Sequence[Wrapper]) -> list[_Scored]:
    """Empty if ``losses`` runs none of the wrapped models, but a copy, which keeps its own precision."""
    entered = False

    def note_pass(inputs: Any) -> AbstractContextManager[None]:
        nonlocal entered
        entered = True
        return nullcontext()

    with ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(wrapper.following(Plan(FP32))).setting.watching = note_pass
        scored = _score(losses, batches)
    return scored if entered else []


def _of_all_processes(own: list[_Scored], world: World) -> list[_Scored]:
    """If they have the same batches, those count once."""
    shares = {tuple(batch.fingerprint for batch in share): share for share in world.share(own)}
    return [batch for share in shares.values() for batch in share]


def example_losses(
    losses: LossFunction, batches: Iterable[Any], wrappers: Sequence[Wrapper], twice: bool, world: World
) -> ExampleLosses:
    """With ``twice``, FP32 follows in a sweep of its own, since ``losses`` may carry a state from batch to batch."""
    first, second = tee(batches) if twice and isinstance(batches, Iterator) else (batches, batches)
    with _evaluating(wrappers):
        own = _of_all_processes(_score(losses, first), world)
        wide = _of_all_processes(_score_in_fp32(losses, second, wrappers), world) if twice else own
    if not any(batch.counts.any() for batch in own):
        raise InputError("validate got no examples. If the batches are a generator, it may have been used up.")
    identity, counts = [batch.fingerprint for batch in own], torch.cat([batch.counts for batch in own])

    def sums(scored: list[_Scored]) -> list[float]:
        return torch.cat([batch.sums for batch in scored])[counts > 0].tolist()

    return ExampleLosses(
        tokens=counts[counts > 0].tolist(),
        own_precision=sums(own),
        in_fp32=sums(wide) if [batch.fingerprint for batch in wide] == identity else None,
        examples=fingerprint([identity, counts]),
    )
