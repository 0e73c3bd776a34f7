"""Reducing gradients across the processes that train one model, so that they all make the same decision.

A ``ProcessLayout`` says how the user has divided the model. At the first update it picks the matching ``Ranks``:
``Replicas`` for data parallelism, ``Shards`` for ``fully_shard``, or ``Stages`` for a pipeline.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fpharness.kernels.ops.gradient_norm import norms
from fpharness.numerics.tensors import is_sharded, stored

Gradients = dict[str, Tensor]


class Ranks:
    """The processes in ``group``, or just this one if it is None. Each subclass handles one kind of parallelism."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.size = 1 if group is None else dist.get_world_size(group)

    def reduce(self, gradients: Gradients, params: Mapping[str, Tensor]) -> Gradients:
        """Combine this process's gradients with those of the other ranks, and return the whole batch's gradients."""
        return gradients

    def copies(self, name: str, gradient: Tensor) -> int:
        """Return how many ranks hold this same gradient, so that the norm can count it once."""
        return self.size

    def total_loss(self, losses: list[float]) -> float:
        return sum(losses) / len(losses)

    def share(self, value: Any) -> list[Any]:
        """Return every rank's ``value``."""
        if self.group is None:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def union(self, names: list[str]) -> list[str]:
        return list(dict.fromkeys(name for part in self.share(names) for name in part))

    def with_equal_norms(self, gradients: Gradients, params: Mapping[str, Tensor]) -> set[str]:
        """Return the names in ``params`` whose gradient has the same norm on every rank."""
        if not params:
            return set()
        found = dict(zip(gradients, norms(list(gradients.values()), 2), strict=True))
        own = torch.stack([found.get(name, param.new_tensor(-1)).float() for name, param in params.items()])
        rows = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(rows, own, group=self.group)
        return set(compress(params, (torch.stack(rows) == own).all(0).tolist()))

    def loss_and_norm(self, gradients: Gradients, loss: Tensor, p: float, exact: bool = False) -> tuple[float, float]:
        """Return the loss and the gradients' p-norm over all ranks, with one all-gather and one GPU sync.

        An overflow on any rank makes the result non-finite on every rank, so no separate flag is needed.
        """
        parts = {name: part for name, gradient in gradients.items() if (part := stored(gradient)).numel()}
        by_copies: dict[int, list[Tensor]] = {1: [loss.new_zeros(())]}
        for name, norm in zip(parts, norms(list(parts.values()), p, exact), strict=True):
            by_copies.setdefault(self.copies(name, gradients[name]), []).append(norm.to(loss.device))
        dtype = torch.float32 if loss.is_mps else torch.float64  # Apple's GPUs have no float64
        shares = [torch.stack(own).to(dtype) / copies ** (1 / p) for copies, own in by_copies.items()]
        pair = torch.stack([loss.to(dtype), torch.linalg.vector_norm(torch.cat(shares), p)])
        rows = [pair]
        if self.group is not None:
            rows = [torch.empty_like(pair) for _ in range(self.size)]
            dist.all_gather(rows, pair, group=self.group)
        table = torch.stack(rows).cpu()
        return self.total_loss(table[:, 0].tolist()), float(torch.linalg.vector_norm(table[:, 1], p))


def _sum_across(group: Any, gradients: Gradients, params: Mapping[str, Tensor], divisor: int) -> Gradients:
    """Sum the gradients of ``params`` with one FP32 all-reduce. A gradient that no rank has is left out."""
    if not params:
        return {}
    sizes = [param.numel() for param in params.values()]
    first = next(iter(params.values()))
    dtype = torch.promote_types(first.dtype, torch.float32)
    flat = torch.zeros(sum(sizes) + len(sizes), dtype=dtype, device=first.device)
    *parts, present = flat.split([*sizes, len(sizes)])  # present has a flag for each parameter that has a gradient
    views = {name: part.view(param.shape) for (name, param), part in zip(params.items(), parts, strict=True)}
    had = [name in gradients for name in params]
    present.copy_(torch.tensor(had), non_blocking=True)
    for name in views.keys() & gradients.keys():
        views[name].copy_(gradients.pop(name))
    dist.all_reduce(flat.div_(divisor), group=group)
    anywhere = had if all(had) else present.tolist()
    return {name: view for (name, view), found in zip(views.items(), anywhere, strict=True) if found}


class Replicas(Ranks):
    """Data parallel: every rank holds the whole model, and gradients are averaged."""

    def reduce(self, gradients: Gradients, params: Mapping[str, Tensor]) -> Gradients:
        return _sum_across(self.group, gradients, {n: p for n, p in params.items() if p.requires_grad}, self.size)


class Shards(Ranks):
    """Each rank holds a slice of each weight, and ``fully_shard`` has already reduced the gradients."""

    def copies(self, name: str, gradient: Any) -> int:
        if not is_sharded(gradient):
            return self.size
        split_dims = (dim for dim, place in enumerate(gradient.placements) if not place.is_replicate())
        return self.size // math.prod(map(gradient.device_mesh.size, split_dims))


class Stages(Ranks):
    """A pipeline: each rank holds different layers, and every rank holds the ``tied`` weights."""

    def __init__(self, group: Any, tied: Collection[str]) -> None:
        super().__init__(group)
        self.tied = tied

    def reduce(self, gradients: Gradients, params: Mapping[str, Tensor]) -> Gradients:
        summed = _sum_across(self.group, gradients, {name: params[name] for name in self.tied}, 1)
        return gradients | summed

    def copies(self, name: str, gradient: Tensor) -> int:
        return self.size if name in self.tied else 1

    def total_loss(self, losses: list[float]) -> float:
        return sum(losses)


def find_ddp(model: nn.Module) -> DistributedDataParallel | None:
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise ValueError("nn.DataParallel is not supported: use one process for each GPU, and process_group=")
    ddp = next((module for module in model.modules() if isinstance(module, DistributedDataParallel)), None)
    if ddp is not None and len(list(ddp.parameters())) != len(list(model.parameters())):
        raise ValueError("DistributedDataParallel must hold the whole model")
    return ddp


class DDPReduction:
    """Tracks whether the user's DDP has averaged the gradients. With ``enabled=False``, we average them instead.

    We prefer DDP where it works, because its communication overlaps the backward pass.
    """

    def __init__(self, ddp: DistributedDataParallel, enabled: bool) -> None:
        self._ddp, ddp.require_backward_grad_sync = ddp, enabled
        self._params = {param for param in ddp.parameters() if param.requires_grad}
        self._hook = ddp.register_forward_hook(self._note_forward)
        self._prepared = False  # the last forward pass has set DDP up to reduce
        self._reduced = False

    def _note_forward(self, *_: Any) -> None:
        if torch.is_grad_enabled():
            self._prepared = self._ddp.require_backward_grad_sync

    def note_backward(self) -> None:
        self._reduced, self._prepared = self._prepared, False

    def take_reduced(self) -> Collection[Tensor]:
        """Return the parameters whose gradients DDP should have averaged. After ``no_sync``, there are none."""
        reduced, self._reduced = self._reduced, False
        self._ddp.require_forward_param_sync = True  # DDP must broadcast the buffers even when it does not reduce
        return self._params if reduced else ()

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """Call the model without DDP. Use this for passes outside training, which other ranks may not run."""
        prepared = self._prepared
        vars(self._ddp)["forward"] = self._ddp.module
        try:
            yield
        finally:
            del vars(self._ddp)["forward"]
            self._prepared = prepared

    def release(self) -> None:
        self._ddp.require_backward_grad_sync = True
        self._hook.remove()


@dataclass(frozen=True)
class ProcessLayout:
    """How the model is divided among processes.

    Without a ``name``, a sharded model means shards, ``tied`` weights mean pipeline stages, and anything else means
    replicas.
    """

    group: Any = None
    name: str | None = None
    tied: Collection[str] = ()
    sharded: bool = False

    def __post_init__(self) -> None:
        if self.name not in (None, "replicas", "shards", "stages"):
            raise ValueError(f"layout is replicas, shards or stages, not {self.name!r}")
        if self.name is not None and self.sharded != (self.name == "shards"):
            raise ValueError(
                f"layout is {self.name}, but the model is {'' if self.sharded else 'not '}sharded by fully_shard"
            )
        if self.name == "replicas" and self.tied:
            raise ValueError("tied= applies only to pipeline stages, since replicas already share all their weights")
        if self.name not in (None, "stages") and self.group is None and not dist.is_initialized():
            raise ValueError("layout= needs a process group to divide the model across: pass process_group= too")

    @property
    def distributed(self) -> bool:
        """True if other processes take part. A pipeline can also run all its stages in a single process."""
        return self.group is not None or (self.name is not None and dist.is_initialized()) or self.sharded

    @property
    def is_pipeline(self) -> bool:
        return self.name == "stages" or (self.distributed and not self.sharded and bool(self.tied))

    def connect(self, params: Mapping[str, Tensor], scale: float, saw_loss: bool, has_gradients: bool) -> Ranks:
        """Check that the ranks agree, and return the ``Ranks`` for them. Every rank calls this at its first update."""
        if not self.distributed:
            return Ranks()
        group = self.group or dist.group.WORLD
        shapes = [(name, tuple(param.shape)) for name, param in params.items()]
        all_shapes, names, scales, losses, gradients = zip(
            *Ranks(group).share((shapes, self.name, scale, saw_loss, has_gradients)), strict=True
        )
        if len(set(scales)) > 1 or len(set(names)) > 1:
            raise ValueError(
                f"The ranks have the loss scales {scales} and the layouts {names}, and must all have the same. Give "
                "every rank the same options. If any rank has a layer in FP16, every rank needs such a layer."
            )
        if self.sharded:
            return Shards(group)
        if self.is_pipeline:
            return Stages(group, self.tied)
        if any(theirs != shapes for theirs in all_shapes):
            raise ValueError(
                'The ranks hold different parameters, so they are not replicas. For a pipeline, pass layout="stages".'
            )
        lacks_loss = (has_grads and not has_loss for has_loss, has_grads in zip(losses, gradients, strict=True))
        if not self.name and any(losses) and any(lacks_loss):
            raise ValueError(
                'A rank has gradients and no loss. Pass layout="stages" for a pipeline, or layout="replicas".'
            )
        return Replicas(group)
