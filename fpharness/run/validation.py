"""Each held-out example's loss, in the run's precision and with the same weights in FP32."""

import pickle
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fpharness.advice.losses import BatchLosses, LossFunction, batch_losses, own_copy
from fpharness.errors import InputError
from fpharness.machine.generators import generators_kept, seed_all
from fpharness.machine.world import World
from fpharness.numerics.modes import FP32
from fpharness.numerics.plans import Plan
from fpharness.precision.forward import is_wrapped
from fpharness.precision.update import Wrapper
from fpharness.run.files.example_losses import ExampleLosses
from fpharness.run.fingerprints import fingerprint

_BATCHES_KEPT = 4  # for scoring perturbed weights
_MOST_SPOOLED_BYTES = 2**30


class _Scored(NamedTuple):
    """One batch."""

    fingerprint: str
    losses: BatchLosses


@contextmanager
def _evaluating(wrappers: Sequence[Wrapper]) -> Iterator[dict[nn.Module, list[Tensor]]]:
    """Put every module that runs into ``eval()`` mode, also of a model that was not wrapped, such as a moving average.

    Yields the modules that are called, each with the parameters that it has at that time.
    """
    called: dict[nn.Module, list[Tensor]] = {}
    before: dict[nn.Module, bool] = {}

    def note_call(module: nn.Module, *_: Any) -> None:
        evaluate(module)
        if module not in called:
            called[module] = list(module.parameters())

    def evaluate(model: nn.Module) -> None:
        if model not in before:
            before.update({module: module.training for module in model.modules() if module not in before})
            model.eval()

    with (
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        register_module_forward_pre_hook(note_call),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*when there are global hooks")
        try:
            for wrapper in wrappers:
                evaluate(wrapper.model)
            yield called
        finally:
            for module, training in before.items():
                if module.training != training:
                    module.train(training)  # its children come later, and are put right in their turn


def _score(losses: LossFunction, batches: Iterable[Any]) -> list[_Scored]:
    """Every run draws the same random numbers here, and its training draws go on as if nothing had happened."""
    scored = []
    with generators_kept():
        seed_all(0)
        for batch in batches:
            found = batch_losses(losses, batch)
            found = found._replace(sums=found.sums.cpu().double(), counts=found.counts.cpu().double())
            scored.append(_Scored(fingerprint(batch), found))
    return scored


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


def _keeping(batches: Iterable[Any], first: list[Any], spool: IO[bytes] | None) -> Iterator[Any]:
    """Keep the first few batches in memory, and all in the file. It is closed if they do not fit or do not pickle."""
    for batch in batches:
        if len(first) < _BATCHES_KEPT:
            first.append(own_copy(batch))
        if spool and not spool.closed:
            try:
                pickle.dump(own_copy(batch), spool)
                fits = spool.tell() <= _MOST_SPOOLED_BYTES
            except (pickle.PicklingError, AttributeError, TypeError, RuntimeError, OSError):
                fits = False
            if not fits:
                spool.close()
        yield batch


def _spooled(spool: IO[bytes]) -> Iterator[Any]:
    if not spool.closed:
        end = spool.tell()
        spool.seek(0)
        while spool.tell() < end:
            yield pickle.load(spool)


def _check_forms(scored: Sequence[_Scored]) -> None:
    forms = {batch.losses.form for batch in scored}
    if not any(batch.losses.counts.any() for batch in scored):
        raise InputError("validate got no examples. If the batches are a generator, it may have been used up.")
    if "pair" in forms and len(forms) > 1:
        raise InputError("losses(batch) gave a pair for only some batches. Give each example's loss in one tensor.")
    if "bare mean" in forms and len(scored) > 1:
        raise InputError(
            "losses(batch) gave one mean, and the batch has no tensors that share a first dimension, so that mean "
            "cannot be weighed. Give each example's loss. If all batches are of one size, give (mean, 1)."
        )


@dataclass(frozen=True)
class Validated:
    """A validation's result, and what it takes to score a few of its batches again."""

    losses: ExampleLosses
    _called: dict[nn.Module, list[Tensor]]
    _function: LossFunction
    _batches: list[Any]
    _wrappers: Sequence[Wrapper]
    _world: World

    @property
    def parameters(self) -> list[Tensor]:
        return list({param: None for params in self._called.values() for param in params})

    def parameters_now(self) -> list[Tensor]:
        """Return those that scoring uses now. A sharded model has one set when it is called, and another after."""
        with _evaluating(self._wrappers) as called:
            _score(self._function, self._batches[:1])
        return list({param: None for module, own in called.items() for param in (*own, *module.parameters())})

    @property
    def in_mode(self) -> bool:
        """Whether a wrapped model took part, or a copy of one. A function that calls no module may have."""
        return not self._called or any(map(is_wrapped, self._called))

    def score_again(self) -> float:
        with _evaluating(self._wrappers):
            scored = _of_all_processes(_score(self._function, self._batches), self._world)
        return sum(float(batch.losses.sums.sum()) for batch in scored)


def validate(
    losses: LossFunction, batches: Iterable[Any], wrappers: Sequence[Wrapper], twice: bool, world: World
) -> Validated:
    """With ``twice``, FP32 follows in a sweep of its own, since ``losses`` may carry a state from batch to batch."""
    first: list[Any] = []
    one_shot = twice and isinstance(batches, Iterator)
    with _evaluating(wrappers) as called, tempfile.TemporaryFile() if one_shot else nullcontext() as spool:
        own = _of_all_processes(_score(losses, _keeping(batches, first, spool)), world)
        _check_forms(own)
        again = _spooled(spool) if spool else batches
        wide = _of_all_processes(_score_in_fp32(losses, again, wrappers), world) if twice else own
    identity, counts = [batch.fingerprint for batch in own], torch.cat([batch.losses.counts for batch in own])

    def sums(scored: list[_Scored]) -> list[float]:
        return torch.cat([batch.losses.sums for batch in scored])[counts > 0].tolist()

    found = ExampleLosses(
        tokens=counts[counts > 0].tolist(),
        own_precision=sums(own),
        in_fp32=sums(wide) if [batch.fingerprint for batch in wide] == identity else None,
        examples=fingerprint([identity, counts]),
        by_batch=any(batch.losses.whole_batch for batch in own),
    )
    return Validated(found, called, losses, first, wrappers, world)
