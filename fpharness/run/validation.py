"""``run.validate``: the loss of each held-out example, in the run's precision and again in FP32."""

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
from fpharness.torch_compat import running_eagerly, uncompiled

_BATCHES_KEPT = 4  # this many batches are scored again, with perturbed weights and in the other arms' precisions
_MOST_SPOOLED_BYTES = 2**30


class _Scored(NamedTuple):
    """The losses of one batch, with a hash of that batch."""

    fingerprint: str
    losses: BatchLosses


@contextmanager
def _evaluating(wrappers: Sequence[Wrapper]) -> Iterator[dict[nn.Module, list[Tensor]]]:
    """Put every module that is called into ``eval()`` mode, even one of an unwrapped model such as a moving average.

    The context yields a dictionary that collects the called modules, each with the parameters that it had at the call.
    """
    called: dict[nn.Module, list[Tensor]] = {}
    before: dict[nn.Module, bool] = {}

    @uncompiled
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
        running_eagerly(),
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
                    module.train(training)  # this also sets its children, which the loop corrects later


def _score(losses: LossFunction, batches: Iterable[Any]) -> list[_Scored]:
    """Score the batches with a fixed seed, and restore the generators so that training is not disturbed."""
    scored = []
    with generators_kept():
        seed_all(0)
        for batch in batches:
            found = batch_losses(losses, batch)
            found = found._replace(sums=found.sums.cpu().double(), counts=found.counts.cpu().double())
            scored.append(_Scored(fingerprint(batch), found))
    return scored


def _score_in_fp32(losses: LossFunction, batches: Iterable[Any], wrappers: Sequence[Wrapper]) -> list[_Scored]:
    """Score the batches in FP32.

    Return [] if ``losses`` never calls a wrapped model. It may call only a copy, whose precision we cannot change.
    """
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
    """Gather the batches of all processes. Processes that scored the same batches count once."""
    shares = {tuple(batch.fingerprint for batch in share): share for share in world.share(own)}
    return [batch for share in shares.values() for batch in share]


def _keeping(batches: Iterable[Any], first: list[Any], spool: IO[bytes] | None) -> Iterator[Any]:
    """Yield the batches, while keeping the first few in ``first`` and pickling all of them to ``spool``.

    The spool lets us go over a generator twice. It is closed if the batches are too large or cannot be pickled.
    """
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
            "losses(batch) gave one mean, and the batch has no tensors that share a first dimension, so the batch "
            "size is unknown. Give each example's loss. If all batches are of one size, give (mean, 1)."
        )


@dataclass(frozen=True)
class Validated:
    """The result of a validation, with what is needed to score a few of its batches again."""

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
        """Score one batch, and return the parameters of the modules that it called.

        FSDP swaps a module's parameters during a call, so we return both the parameters that it had during the call and
        those that it has afterwards.
        """
        with _evaluating(self._wrappers) as called:
            _score(self._function, self._batches[:1])
        return list({param: None for module, own in called.items() for param in (*own, *module.parameters())})

    @property
    def used_wrapped_model(self) -> bool:
        """Return True if validation called a wrapped model or a copy of one, or if it called no module at all."""
        return not self._called or any(map(is_wrapped, self._called))

    def score_again(self, batches: int = _BATCHES_KEPT) -> tuple[list[float], float]:
        """Return the summed loss of each example in the first few batches, and their number of tokens."""
        with _evaluating(self._wrappers):
            scored = _of_all_processes(_score(self._function, self._batches[:batches]), self._world)
        sums = torch.cat([batch.losses.sums for batch in scored])
        return sums.tolist(), sum(float(batch.losses.counts.sum()) for batch in scored)


def validate(
    losses: LossFunction, batches: Iterable[Any], wrappers: Sequence[Wrapper], also_in_fp32: bool, world: World
) -> Validated:
    """Score the batches. With ``also_in_fp32``, score them again in FP32.

    FP32 gets a separate loop over the batches, because ``losses`` may carry a state from one batch to the next.
    """
    first: list[Any] = []
    one_shot = also_in_fp32 and isinstance(batches, Iterator)
    with _evaluating(wrappers) as called, tempfile.TemporaryFile() if one_shot else nullcontext() as spool:
        own = _of_all_processes(_score(losses, _keeping(batches, first, spool)), world)
        _check_forms(own)
        again = _spooled(spool) if spool else batches
        in_fp32 = _of_all_processes(_score_in_fp32(losses, again, wrappers), world) if also_in_fp32 else own
    identity, counts = [batch.fingerprint for batch in own], torch.cat([batch.losses.counts for batch in own])

    def sums(scored: list[_Scored]) -> list[float]:
        return torch.cat([batch.losses.sums for batch in scored])[counts > 0].tolist()

    found = ExampleLosses(
        tokens=counts[counts > 0].tolist(),
        own_precision=sums(own),
        in_fp32=sums(in_fp32) if [batch.fingerprint for batch in in_fp32] == identity else None,
        examples=fingerprint([identity, counts]),
        by_batch=any(batch.losses.whole_batch for batch in own),
    )
    return Validated(found, called, losses, first, wrappers, world)
