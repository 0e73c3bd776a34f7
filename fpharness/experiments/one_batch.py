"""What a mode does to one batch: how far its gradient is from FP32's, and what it holds for each parameter."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fpharness.errors import DivergenceError
from fpharness.experiments.comparison_result import BatchFigures
from fpharness.machine.world import World
from fpharness.recipe.files import changed
from fpharness.recipe.schema import Recipe
from fpharness.run.checkpoints import Tensors
from fpharness.training.feed import TrainingData
from fpharness.training.strategies import DataParallel
from fpharness.training.trainer import Trainer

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
        params, working = trainer.wrapper.fp32_params, set(trainer.wrapper.model.parameters())
        attempt: Any = options.get("_attempt")  # the optimizer unscales the gradients of half weights itself
        scaled = attempt.gradients if attempt else {}
        gradients = [scaled.get(p, p.grad) for p in params]
        held = {
            "weights": _bytes(working),
            "gradients": _bytes(gradients),
            "masters": _bytes(set(params) - working),
            "moments": _bytes(value for state in optimizer.state.values() for value in state.values()),
        }
        parts = [
            (torch.zeros_like(p) if g is None else g).float().flatten().cpu()
            / (attempt.loss_scale if p in scaled else 1)
            for p, g in zip(params, gradients, strict=True)
        ]
        per_parameter = {name: size / trainer.parameter_count for name, size in held.items()}
        seen.append((torch.cat(parts), per_parameter))

    trainer.optimizer.register_step_post_hook(look)
    try:
        while not trainer.progress.position:
            list(trainer.attempt())
    except DivergenceError:
        return None
    return seen[0] if seen else None


def against_fp32(
    recipe: Recipe, data: TrainingData, device: torch.device, weights: Tensors, scales: dict[str, float]
) -> dict[str, BatchFigures]:
    """For each mode at its loss scale, all at the same ``weights`` and with the same dropout."""

    def observe(mode: str, scale: float) -> tuple[Tensor, dict[str, float]] | None:
        return observe_update(changed(recipe, {"precision.mode": mode}), data, device, weights, scale)

    all_fp32 = changed(recipe, {"precision.mode": "fp32", "precision.layers": None})
    reference, figures = observe_update(all_fp32, data, device, weights, 1), {}
    for mode, scale in scales.items():
        if reference is not None and (seen := observe(mode, scale)) is not None:
            exact, (gradient, held) = reference[0], seen
            figures[mode] = BatchFigures(
                gradient_error=float((gradient - exact).norm() / exact.norm()),
                underflow_share=float(((gradient == 0) & (exact != 0)).sum() / (exact != 0).sum()),
                bytes_per_parameter=sum(held.values()),
            )
    return figures
