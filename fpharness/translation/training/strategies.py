"""The parallel strategies, which decide how several processes divide a model and its batches."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from fpharness.machine.world import World
from fpharness.numerics.plans import Plan
from fpharness.numerics.rounding import dtype_of
from fpharness.precision.skips import StepResult
from fpharness.precision.update import Wrapper
from fpharness.translation.models.base import TranslationModel
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.checkpoints import Tensors
from fpharness.translation.training.feed import MicroBatch
from fpharness.translation.training.optimizers import build_wrapper


class DataParallel:
    """Every process holds the whole model and takes a share of each batch. A single process uses this too."""

    least_parts = 1  # the fewest micro-batches that an update can have

    def __init__(self, world: World) -> None:
        self.world = world
        self.replica, self.replicas = world.rank, world.size

    def wrap(self, model: TranslationModel, recipe: Recipe, plan: Plan) -> Wrapper:
        return build_wrapper(model, recipe, plan, process_group=dist.group.WORLD if self.world.size > 1 else None)

    def backward(self, wrapper: Wrapper, optimizer: Optimizer, parts: list[MicroBatch]) -> None:
        for part in parts:
            wrapper.step(partial(part.losses, wrapper.model), optimizer, update=False)

    def step(self, wrapper: Wrapper, optimizer: Optimizer, parts: list[MicroBatch]) -> StepResult:
        self.backward(wrapper, optimizer, parts)
        return wrapper.update(optimizer)

    def assemble(self, entries: dict[str, Any]) -> dict[str, Any]:
        """Gather a dict keyed by parameter or layer from all ranks, if each of them holds only a part of the model."""
        return entries

    def own(self, weights: Tensors, model: nn.Module) -> Tensors:
        """Return this process's part of the whole model's weights."""
        return weights


class Sharded(DataParallel):
    """FSDP: each process keeps a shard of the FP32 weights and of the optimizer's state."""

    def wrap(self, model: TranslationModel, recipe: Recipe, plan: Plan) -> Wrapper:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        # If the plan has several modes, FSDP gathers in FP32, and each half-precision layer casts its own weights.
        dtype = dtype_of(plan.mode.storage) if len(plan.modes) == 1 else torch.float32
        mesh = init_device_mesh(self.world.device.type, (self.world.size,))
        fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32))
        return super().wrap(model, recipe, plan)
