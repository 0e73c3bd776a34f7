"""Each held-out example's loss, in the run's precision and with the same weights in FP32."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fpharness.advice.losses import LossFunction, own_copy, sums_and_counts
from fpharness.errors import InputError
from fpharness.machine.generators import generators_kept, seed_all
from fpharness.machine.world import World
from fpharness.numerics.modes import FP32
from fpharness.numerics.plans import Plan
from fpharness.precision.update import Wrapper
from fpharness.run.example_losses import ExampleLosses
from fpharness.tracking.fingerprints import fingerprint


@dataclass(frozen=True)
class _Scored:
    """One batch."""

    fingerprint: str
    counts: Tensor
    own_precision: Tensor
    in_fp32: Tensor | None


@contextmanager
def _evaluating(wrappers: Sequence[Wrapper]) -> Iterator[None]:
    """Every run draws the same random numbers here, and its training draws go on as if nothing had happened."""
    before = {module: module.training for wrapper in wrappers for module in wrapper.model.modules()}
    try:
        for wrapper in wrappers:
            wrapper.model.eval()
        with torch.no_grad(), generators_kept():
            seed_all(0)
            yield
    finally:
        for module, training in before.items():
            if module.training != training:
                module.train(training)  # its children come later, and are put right in their turn


def _in_fp32(losses: LossFunction, batch: Any, wrappers: Sequence[Wrapper]) -> Tensor | None:
    """None if ``losses`` runs none of the wrapped models, but a copy, which keeps its own precision."""
    entered = False

    def note_pass(inputs: Any) -> AbstractContextManager[None]:
        nonlocal entered
        entered = True
        return nullcontext()

    with ExitStack() as stack:
        for wrapper in wrappers:
            passes = stack.enter_context(wrapper.following(Plan(FP32)))
            passes.setting.watching = note_pass
        sums, _ = sums_and_counts(losses(batch))
    return sums.double().cpu() if entered else None


def _score(losses: LossFunction, batch: Any, wrappers: Sequence[Wrapper], all_fp32: bool) -> _Scored:
    identity, wide = fingerprint(batch), None
    if not all_fp32:
        with generators_kept():
            wide = _in_fp32(losses, own_copy(batch), wrappers)
    sums, counts = (values.double().cpu() for values in sums_and_counts(losses(batch)))
    return _Scored(identity, counts, sums, sums if all_fp32 else wide)


def example_losses(
    losses: LossFunction, batches: Iterable[Any], wrappers: Sequence[Wrapper], all_fp32: bool, world: World
) -> ExampleLosses:
    """Over all processes. If they all have the same batches, those count once."""
    with _evaluating(wrappers):
        own = [_score(losses, batch, wrappers, all_fp32) for batch in batches]
    shares = {tuple(batch.fingerprint for batch in share): share for share in world.share(own)}
    scored = [batch for share in shares.values() for batch in share]
    if not any(batch.counts.any() for batch in scored):
        raise InputError("validate got no examples. If the batches are a generator, it may have been used up.")
    counts = torch.cat([batch.counts for batch in scored])
    wide = [batch.in_fp32 for batch in scored if batch.in_fp32 is not None]
    return ExampleLosses(
        tokens=counts[counts > 0].tolist(),
        own_precision=torch.cat([batch.own_precision for batch in scored])[counts > 0].tolist(),
        in_fp32=torch.cat(wide)[counts > 0].tolist() if len(wide) == len(scored) else None,
        examples=fingerprint([[batch.fingerprint for batch in scored], counts]),
    )
