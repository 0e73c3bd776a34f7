"""A pipeline of two stages, the encoder and the decoder, on ``torch.distributed.pipelining``."""

from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.optim import Optimizer

from fpharness.kernels.backends.cuda_switches import cuda_switches
from fpharness.machine.world import World
from fpharness.numerics.plans import Plan
from fpharness.precision.evaluation import total_of
from fpharness.precision.update import Wrapper
from fpharness.translation.models.base import TranslationModel
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.checkpoints import Tensors
from fpharness.translation.training.feed import MicroBatch, seed_generators
from fpharness.translation.training.optimizers import build_wrapper
from fpharness.translation.training.strategies import DataParallel

_ROUND_TO = 8  # a PipelineStage is built for one shape, so we round shapes up and cache the stages
_STAGES_KEPT = 32


class _Stage(nn.Module):
    """One stage of the pipeline.

    Only the encoder's output is sent between the processes. Each process has all the micro-batches, and looks them up
    by index.
    """

    def __init__(self, model: TranslationModel, world: World) -> None:
        super().__init__()
        self.model, self.world = model, world
        self.parts: list[MicroBatch] = []
        self.shape = (0, 0)

    def forward(self, received: Tensor, index: Tensor) -> Tensor:
        part = self.parts[int(index)]
        seed_generators(part.seed + self.world.rank, self.world.device)
        source, target, positions = part.batch.on(self.world.device)
        rows, length = source.shape
        if self.world.leads:
            return F.pad(self.model(source), (0, 0, 0, self.shape[1] - length, 0, self.shape[0] - rows)).contiguous()
        terms = self.model(source, target, positions, received[:rows, :length], **part.options)
        return total_of(part.named_losses(terms))[None]


class Pipeline(DataParallel):
    least_parts = 2  # with one micro-batch, each stage would only ever wait for the other

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.replica, self.replicas = 0, 1
        self._schedule = lru_cache(_STAGES_KEPT)(self._build_schedule)

    def wrap(self, model: TranslationModel, recipe: Recipe, plan: Plan) -> Wrapper:
        for name in ("decoder", "classifier") if self.world.leads else ("encoder",):
            delattr(model, name)
        self._stage, self._width = _Stage(model, self.world), recipe.model.hidden_size
        self._wrapper = build_wrapper(
            model, recipe, plan, process_group=dist.group.WORLD, layout="stages", tied=["embedding.weight"]
        )
        return self._wrapper

    def _build_schedule(self, shape: tuple[int, int], parts: int) -> ScheduleGPipe:
        device = self.world.device
        memory = torch.empty(*shape, self._width, device=device, requires_grad=True)
        index, loss = torch.zeros(1, dtype=torch.long), torch.zeros(1, device=device, requires_grad=True)
        takes, gives = (index, memory) if self.world.leads else (memory, loss)
        stage = PipelineStage(self._stage, self.world.rank, 2, device, takes, gives)
        # Only the last stage scales the loss. The first receives gradients that are already scaled.
        return ScheduleGPipe(stage, parts, lambda loss, _: self._wrapper.scale(loss.sum()), scale_grads=False)

    def backward(self, wrapper: Wrapper, optimizer: Optimizer, parts: list[MicroBatch]) -> None:
        rows, length = (-(-max(p.batch.source.shape[d] for p in parts) // _ROUND_TO) * _ROUND_TO for d in (0, 1))
        self._stage.parts, self._stage.shape = parts, (rows, length)
        schedule, indices = self._schedule((rows, length), len(parts)), torch.arange(len(parts))
        with cuda_switches(wrapper.plan, self.world.device):  # the schedule runs the backward pass itself
            if self.world.leads:
                schedule.step(indices, index=indices)
            else:
                schedule.step(target=indices, index=indices)

    def assemble(self, entries: dict[str, Any]) -> dict[str, Any]:
        first, second = self.world.share(entries)
        return first | second

    def own(self, weights: Tensors, model: nn.Module) -> Tensors:
        return {name: weights[name] for name in model.state_dict()}
