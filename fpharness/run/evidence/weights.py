"""Checks that a run validates weights from its own training, and not from another run.

We follow a fixed sample of each optimizer's weights, and keep the lowest and the highest value that each has had. A
checkpoint of this run lies within those ranges, and so does any average of its checkpoints. Another run's weights do
not. The check allows for pruning, and for a change of about one step's size, such as from clamping the weights.

We also keep a checksum of the sample after each step, which tells us from which update a restored checkpoint comes.
"""

from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from fpharness.numerics.tensors import is_sharded, local
from fpharness.optim.rules import params_of
from fpharness.run.files.evidence import Weights
from fpharness.torch_compat import version_of, without_function_modes

_TENSORS, _VALUES = 4, 96  # a sample has this many tensors, and this many values from each
_STEPS_AT_ONCE = 64
_MOST_OPTIMIZERS = 4
_MOST_OUTSIDE = 0.2  # the share of a sample that may lie outside its ranges


class _Trail:
    """The lowest and highest values that one optimizer's sampled weights have had. Tensors are [parameter, value]."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        usable = [param for param in params if param.dim() > 1] or params
        usable = [param for param in usable if param.device == usable[0].device]
        self.params = [usable[i] for i in sorted({(len(usable) - 1) * n // (_TENSORS - 1) for n in range(_TENSORS)})]
        generator = torch.Generator().manual_seed(0)
        places = (torch.randint(local(p).numel(), (_VALUES,), generator=generator, device="cpu") for p in self.params)
        self._places = [own.to(usable[0].device) for own in places]
        self._sizes, self._rows = [local(param).numel() for param in self.params], range(len(self.params))
        self.initial = self._low = self._high = self.sample(self.params)
        self._recent = [list(self.initial)] * 2  # the latest samples, which the ranges do not include yet
        self._versions = list(map(version_of, self.params))
        factors = torch.randint(2**31, self.initial.shape, generator=generator, device="cpu")
        self._factors = factors.to(self.initial.device)
        self._checksums, self._updates = list[Tensor](), list[int]()  # for each step

    def _take(self, tensor: Tensor, row: int) -> Tensor:
        values, places = local(tensor).data, self._places[row]
        if values.numel() < self._sizes[row]:  # it has been pruned
            return values.new_full(places.shape, torch.inf, device=places.device)
        return values.flatten().index_select(0, places.to(values.device)).to(places.device)  # MPS has no take

    def sample(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(map(self._take, tensors, self._rows))).float()

    @property
    def last(self) -> Tensor:
        return torch.stack(self._recent[-1]).float()

    def record(self, update: int) -> None:
        self._updates.append(update)
        self._recent.append(list(map(self._take, self.params, self._rows)))
        self._versions = list(map(version_of, self.params))
        if len(self._recent) > _STEPS_AT_ONCE:
            self._extend_ranges()

    def _extend_ranges(self) -> Tensor:
        """Extend the ranges to include the recent samples, and return the change made by the last step."""
        recent = torch.stack([row for sample in self._recent for row in sample]).float().view(-1, *self.initial.shape)
        self._low, self._high = self._low.minimum(recent.amin(0)), self._high.maximum(recent.amax(0))
        self._checksums.append(self._checksum(recent[2:]))
        del self._recent[:-2]
        return recent[-1] - recent[-2]

    def _checksum(self, samples: Tensor) -> Tensor:
        return (samples.view(torch.int32) * self._factors).sum((-2, -1))

    def earlier_update_with(self, sample: Tensor) -> int | None:
        """Return the update that gave the weights exactly these values, or None if that is the last one or none did."""
        self._extend_ranges()
        matches = (torch.cat(self._checksums) == self._checksum(sample)).nonzero()
        return self._updates[int(matches[0])] if len(matches) and not torch.equal(sample, self.last) else None

    def was_written(self) -> bool:
        return self._versions != list(map(version_of, self.params))

    def outside(self, sample: Tensor) -> Tensor:
        """Return, for each sampled tensor, the share of its values that lie outside their ranges."""
        saved_in_half = (sample == sample.bfloat16()) | (sample == sample.half())
        step = self._extend_ranges().square().mean(1, keepdim=True).sqrt()
        slack = 2 * step + sample.abs() * torch.where(saved_in_half, 2**-8, 2**-16)
        beyond = (sample < self._low - slack) | (sample > self._high + slack) | sample.isinf()
        return (beyond & (sample != 0)).float().mean(1)

    def sample_of_copy(self, tensors: Collection[Tensor]) -> Tensor:
        """Sample the weights of a copy of the model, given its ``tensors``.

        Each followed parameter is matched with the closest tensor of the same shape. If there is none, its row is inf.
        """
        rows = []
        for param, row, last in zip(self.params, self._rows, self.last, strict=True):
            found = [self._take(tensor, row).float() for tensor in tensors if tensor.shape == param.shape]
            nearest = min(found, key=lambda values: float((values - last).norm()), default=None)
            rows.append(torch.full_like(last, torch.inf) if nearest is None else nearest)
        return torch.stack(rows)


def _values(samples: Sequence[Tensor]) -> list[float]:
    return [value for sample in samples for value in sample.flatten().tolist()]


class WeightHistory:
    def __init__(self) -> None:
        self._trails: list[_Trail] = []
        self._trails_of: WeakKeyDictionary[Optimizer, list[_Trail]] = WeakKeyDictionary()
        self._trained: set[Tensor] = set()
        self._replaced_at: int | None = None
        self._overwritten = False
        self._scored = Weights(initial=[], last=[], scored=[], scored_are_last=True, replaced_at=None)

    def add(self, optimizer: Optimizer) -> None:
        """Follow the weights of an optimizer that is about to take its first step."""
        params = [p for p in params_of(optimizer) if p.requires_grad and p.is_floating_point() and local(p).numel()]
        if (new := [param for param in params if param not in self._trained]) and len(self._trails) < _MOST_OPTIMIZERS:
            with without_function_modes():
                self._trails.append(_Trail(new))
        self._trained.update(params)
        self._trails_of[optimizer] = [trail for trail in self._trails if not set(params).isdisjoint(trail.params)]

    def before_step(self, update: int) -> None:
        """Check the weights if the script has written to them since the last step, for example by loading a checkpoint.

        A write between the first two steps is not checked, because a script that clamps its weights may move them a
        long way the first time.
        """
        with without_function_modes():
            for trail in self._trails if update > 1 else ():
                if trail.was_written():
                    self._overwritten |= not torch.equal(sample := trail.sample(trail.params), trail.last)
                    if trail.outside(sample).mean() > _MOST_OUTSIDE:
                        self._replaced_at = self._replaced_at or update

    def after_step(self, optimizer: Optimizer, update: int) -> None:
        with without_function_modes():
            for trail in self._trails_of.get(optimizer, ()):
                trail.record(update)

    def trained_among(self, used: Collection[Tensor]) -> list[Tensor]:
        """Return the trained parameters in ``used``. If ``used`` is from a copy of the model, match them by shape."""
        shapes = {param.shape for param in self._trained}
        own = [param for param in used if param in self._trained]
        copies = [param for param in used if param.shape in shapes and param.is_floating_point()]
        return (own if own and not any(map(is_sharded, own)) else copies) if used else list(self._trained)

    def note_scored(self, used: Collection[Tensor], update: int) -> None:
        """Check the parameters that a validation has used, which are either the trained ones or those of a copy."""
        if not (trails := self._trails):
            return
        if not used or not self._trained.isdisjoint(used) or any(map(is_sharded, self._trained)):
            samples = [trail.sample(trail.params) for trail in trails]
            outside = max(float(trail.outside(sample).mean()) for trail, sample in zip(trails, samples, strict=True))
            self._overwritten |= not all(map(torch.equal, samples, (trail.last for trail in trails)))
        else:  # the copy may hold only one of several models, or part of one, so a single matching tensor is enough
            samples = [trail.sample_of_copy(used) for trail in trails]
            outside = min(float(trail.outside(sample).min()) for trail, sample in zip(trails, samples, strict=True))
        restored = filter(None, map(_Trail.earlier_update_with, trails, samples))
        self._scored = self._scored.model_copy(
            update={
                "restored_from": min(restored, default=None),
                "scored": _values(samples),
                "scored_are_last": all(torch.equal(t.last, sample) for t, sample in zip(trails, samples, strict=True)),
                "overwritten": self._overwritten,
                "replaced_at": self._replaced_at or (update if outside > _MOST_OUTSIDE else None),
            }
        )

    def described(self) -> Weights:
        initial, last = [trail.initial for trail in self._trails], [trail.last for trail in self._trails]
        return self._scored.model_copy(update={"initial": _values(initial), "last": _values(last)})
