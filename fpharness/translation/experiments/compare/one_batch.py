"""Measuring a precision on one batch: its gradient's error against FP32, and its bytes of memory per parameter."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fpharness.compare.results.records import Groups, baseline_of
from fpharness.compare.results.result import BatchMetrics
from fpharness.errors import DivergenceError, InputError, RunError
from fpharness.kernels.dispatch.half_copies import copy_types
from fpharness.machine.memory import explaining_memory
from fpharness.machine.world import World
from fpharness.observer import Observer
from fpharness.optim.rules import StepInputs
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

# These keys turn off everything that would alter the gradient between the backward pass and the optimizer.
_RAW = {"optimizer.grad_clip": "none", "optimizer.sam_rho": 0, "optimizer.balance": False, "train.probe_every": 0}


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if isinstance(t, Tensor) and t.dim())


def observe_update(
    recipe: Recipe, data: TrainingData, device: torch.device, weights: Tensors | None, scale: float
) -> tuple[Tensor, dict[str, float]] | None:
    """Train on the first batch. Return its unscaled gradient, and the bytes per parameter during the optimizer's step.

    Return None if the batch overflows at every loss scale.
    """
    recipe = changed(recipe, _RAW | {"precision.init_scale": scale, "precision.on_overflow": "retry"})
    trainer = Trainer(recipe, data, DataParallel(World(device)))
    if weights is not None:
        trainer.load_weights(weights)
    seen = []

    def record_step(optimizer: Optimizer, args: Any, options: dict[str, Any]) -> None:
        params, copies = trainer.wrapper.fp32_params, copy_types(trainer.wrapper.model)
        inputs: StepInputs | None = options.get("_inputs")  # our Adam unscales the gradients of half weights itself
        scaled, factor = (inputs.scaled_gradients, inputs.factor) if inputs else ({}, 1.0)
        gradients = [scaled.get(p, p.grad) for p in params]
        held = {
            "weights": sum(param.numel() * copies.get(param, param.dtype).itemsize for param in params),
            "gradients": _bytes(gradients),
            "masters": _bytes(copies),
            "moments": _bytes(value for state in optimizer.state.values() for value in state.values()),
        }
        parts = [
            (torch.zeros_like(p) if g is None else g).float().flatten().cpu() * (factor if p in scaled else 1)
            for p, g in zip(params, gradients, strict=True)
            if p.requires_grad
        ]
        per_parameter = {name: size / trainer.parameter_count for name, size in held.items()}
        seen.append((torch.cat(parts), per_parameter))

    trainer.optimizer.register_step_post_hook(record_step)
    try:
        while not trainer.progress.position:
            trainer.attempt()
    except DivergenceError:
        return None
    return seen[0] if seen else None


def _against_fp32(arm: Prepared, device: torch.device, weights: Tensors, scale: float) -> BatchMetrics | None:
    """Compare the arm's precision with FP32, on the same weights and dropout masks.

    ``scale`` is the arm's final loss scale. If the arm switches precision during training, both phases are measured,
    and the one with the larger error is returned.
    """
    if (reference := observe_update(changed(arm.recipe, ALL_FP32), arm.data, device, weights, 1)) is None:
        return None
    exact, phases, measured = reference[0], arm.recipe.precision.plan.phases, []
    if not phases[-1].scaled:  # the final scale then says nothing about an earlier phase in FP16
        scale = arm.recipe.precision.init_scale
    for index in range(len(phases)):
        if (seen := observe_update(arm.recipe.in_phase(index), arm.data, device, weights, scale)) is None:
            return None
        gradient, held = seen
        measured.append(
            BatchMetrics(
                gradient_error=float((gradient - exact).norm() / exact.norm()),
                underflow_share=float(((gradient == 0) & (exact != 0)).sum() / (exact != 0).sum()),
                bytes_per_parameter=sum(held.values()),
            )
        )
    return max(measured, key=lambda metrics: metrics.gradient_error or 0)


def _shape_of(recipe: Recipe) -> tuple[Any, ...]:
    """Return a value that is equal for models with interchangeable weights. A model class counts by its name alone."""
    return recipe.model.arch.rpartition(":")[2], recipe.model.model_dump(exclude={"arch", "dropout"}), recipe.train.lora


def measure_arms(
    groups: Groups, prepared: Mapping[str, Prepared], device: torch.device, observer: Observer
) -> dict[str, BatchMetrics]:
    """Measure each arm at its final loss scale, on the baseline's last weights.

    An arm whose model differs from the baseline's is measured on its own last weights.
    """
    baseline = next((record for record in baseline_of(groups) if record.scores), None)
    if baseline is None:
        return {}
    measured = {}
    for label, arm in prepared.items():
        records = groups[label]
        sources = [each.run for each in (baseline, *records) if _shape_of(recipe_of(each.run)) == _shape_of(arm.recipe)]
        if not (records and sources):
            continue
        with (
            suppress(InputError, RunError),  # the weights may be gone, or the model may fit only when it is sharded
            explaining_memory(""),
            fitting(sources[0].path),
            overflows_named(f"{label}, on one batch at the weights of {sources[0].path.name}"),
        ):
            weights, _ = weights_of(sources[0], "last", arm.recipe, observer)
            if metrics := _against_fp32(arm, device, weights, records[0].metrics.loss_scale or 1):
                measured[label] = metrics
    return measured
