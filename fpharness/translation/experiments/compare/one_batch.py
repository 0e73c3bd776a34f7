"""What a mode does to one batch: how far its gradient is from FP32's, and what it holds for each parameter."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fpharness.compare.results.records import Groups
from fpharness.compare.results.result import BatchMetrics
from fpharness.errors import DivergenceError, InputError, RunError
from fpharness.kernels.dispatch.half_copies import copy_types
from fpharness.machine.memory import explaining_memory
from fpharness.machine.world import World
from fpharness.observer import Observer
from fpharness.precision.diagnostics.overflow import overflows_named
from fpharness.translation.experiments.compare.preparation import Prepared
from fpharness.translation.recipe.files import changed
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.checkpoints import Tensors, fitting
from fpharness.translation.stored.opening import recipe_of, weights_of
from fpharness.translation.training.evaluation import ALL_FP32
from fpharness.translation.training.feed import TrainingData
from fpharness.translation.training.strategies import DataParallel
from fpharness.translation.training.trainer import Trainer

_PLAIN = {"optimizer.grad_clip": "none", "optimizer.sam_rho": 0, "optimizer.balance": False, "train.probe_every": 0}


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if isinstance(t, Tensor) and t.dim())


def observe_update(
    recipe: Recipe, data: TrainingData, device: torch.device, weights: Tensors | None, scale: float
) -> tuple[Tensor, dict[str, float]] | None:
    """The unscaled gradient that the optimizer gets for the first batch, and the bytes per parameter as it steps.

    None if that batch overflows at every scale.
    """
    recipe = changed(recipe, _PLAIN | {"precision.init_scale": scale, "precision.on_overflow": "retry"})
    trainer = Trainer(recipe, data, DataParallel(World(device)))
    if weights is not None:
        trainer.load_weights(weights)
    seen = []

    def look(optimizer: Optimizer, args: Any, options: dict[str, Any]) -> None:
        params, copies = trainer.wrapper.fp32_params, copy_types(trainer.wrapper.model)
        attempt: Any = options.get("_attempt")  # the optimizer unscales the gradients of half weights itself
        scaled = attempt.gradients if attempt else {}
        gradients = [scaled.get(p, p.grad) for p in params]
        held = {
            "weights": sum(param.numel() * copies.get(param, param.dtype).itemsize for param in params),
            "gradients": _bytes(gradients),
            "masters": _bytes(copies),
            "moments": _bytes(value for state in optimizer.state.values() for value in state.values()),
        }
        parts = [
            (torch.zeros_like(p) if g is None else g).float().flatten().cpu()
            / (attempt.loss_scale if p in scaled else 1)
            for p, g in zip(params, gradients, strict=True)
            if p.requires_grad
        ]
        per_parameter = {name: size / trainer.parameter_count for name, size in held.items()}
        seen.append((torch.cat(parts), per_parameter))

    trainer.optimizer.register_step_post_hook(look)
    try:
        while not trainer.progress.position:
            trainer.attempt()
    except DivergenceError:
        return None
    return seen[0] if seen else None


def against_fp32(
    recipe: Recipe, data: TrainingData, device: torch.device, weights: Tensors, scale: float
) -> BatchMetrics | None:
    """A recipe's precision at a loss scale against FP32, at the same ``weights`` and with the same dropout."""
    reference = observe_update(changed(recipe, ALL_FP32), data, device, weights, 1)
    if reference is None or (seen := observe_update(recipe, data, device, weights, scale)) is None:
        return None
    exact, (gradient, held) = reference[0], seen
    return BatchMetrics(
        gradient_error=float((gradient - exact).norm() / exact.norm()),
        underflow_share=float(((gradient == 0) & (exact != 0)).sum() / (exact != 0).sum()),
        bytes_per_parameter=sum(held.values()),
    )


def _shape_of(recipe: Recipe) -> tuple[Any, ...]:
    """A run has its own copy of a model's file, so only the class's name counts."""
    return recipe.model.arch.rpartition(":")[2], recipe.model.model_dump(exclude={"arch", "dropout"}), recipe.train.lora


def measure_arms(
    groups: Groups, prepared: Mapping[str, Prepared], device: torch.device, observer: Observer
) -> dict[str, BatchMetrics]:
    """Each arm at its final scale, and at the baseline's last weights, or at its own if its model is another."""
    baseline, measured = [record for record in next(iter(groups.values())) if record.scores][:1], {}
    for label, own in prepared.items() if baseline else ():
        sources = [
            record
            for record in (*baseline, *groups[label])
            if _shape_of(recipe_of(record.run)) == _shape_of(own.recipe)
        ]
        if not (groups[label] and sources):
            continue
        # The weights may be gone, or the model may fit only when it is sharded.
        with (
            suppress(InputError, RunError),
            explaining_memory(""),
            fitting(sources[0].run.path),
            overflows_named(f"{label}, on one batch at the weights of {sources[0].run.path.name}"),
        ):
            weights, _ = weights_of(sources[0].run, "last", own.recipe, observer)
            if metrics := against_fp32(own.recipe, own.data, device, weights, groups[label][0].metrics.loss_scale or 1):
                measured[label] = metrics
    return measured
