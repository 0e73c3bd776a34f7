"""The recipe's wrapper, optimizer and learning rate, and the optimizer's state by parameter name."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fpharness.numerics.plans import Plan
from fpharness.numerics.tensors import shard_like, whole
from fpharness.optim.adam import Adam
from fpharness.optim.adam_step import full_moments
from fpharness.optim.balancer import GradBalancer
from fpharness.optim.lamb import LAMB
from fpharness.optim.sam import SAM
from fpharness.optim.schedules import SCHEDULES, default_warmup
from fpharness.precision.scaler import LossScaler
from fpharness.precision.skips import SkipRecord
from fpharness.precision.update import Wrapper
from fpharness.precision.wrappers import default_max_scale
from fpharness.recipe.schema import SCALER_KEYS, Recipe


def build_skip_record(recipe: Recipe, plan: Plan) -> SkipRecord:
    precision = recipe.precision
    cap = precision.max_scale or default_max_scale(plan, precision.init_scale)
    settings = precision.model_dump(include={*SCALER_KEYS} - {"max_scale"})
    return SkipRecord(LossScaler(**settings, max_scale=max(cap, precision.min_scale)) if plan.scaled else None)


def build_wrapper(model: nn.Module, recipe: Recipe, plan: Plan, skips: SkipRecord, **options: Any) -> Wrapper:
    settings = recipe.optimizer
    balancer = GradBalancer() if settings.balance else None
    options["watched"] = recipe.model.is_users_class or bool(recipe.model.pretrained)  # our own models never clamp
    options["exposed"] = False
    return Wrapper(model, plan, settings.grad_clip, skips, norm_type=settings.norm_type, balancer=balancer, **options)


def build_optimizer(params: list[nn.Parameter], recipe: Recipe) -> Optimizer:
    settings = recipe.optimizer
    decay = settings.weight_decay
    decay = (0.01 if settings.name in ("adamw", "lamb") else 0.0) if decay is None else decay
    adam: dict[str, Any] = {
        "lr": settings.lr,
        "betas": settings.betas,
        "eps": settings.eps or (1e-6 if settings.name == "lamb" else 1e-8),
        "weight_decay": decay,
    }
    optimizer: Optimizer
    if settings.name == "sgd":
        optimizer = torch.optim.SGD(params, settings.lr, settings.momentum, weight_decay=decay)
    elif settings.name == "lamb":
        optimizer = LAMB(params, **adam)
    elif recipe.precision.plan.masterless or settings.eps_inside_sqrt or not settings.bias_correction:
        adam |= settings.model_dump(include={"bias_correction", "eps_inside_sqrt"})
        optimizer = Adam(params, **adam, decoupled_weight_decay=settings.name == "adamw", seed=recipe.seed)
    else:
        optimizer = torch.optim.Adam(params, **adam, decoupled_weight_decay=settings.name == "adamw", fused=True)
    return SAM(optimizer, settings.sam_rho, interval=settings.sam_interval) if settings.sam_rho else optimizer


def learning_rate(recipe: Recipe, update: int, planned: int) -> float:
    """The rate of an applied update. Past the end of the schedule, it stays at the final one."""
    schedule = recipe.schedule
    planned = schedule.updates or planned
    if update > planned and schedule.final_lr:
        return schedule.final_lr
    warmup = default_warmup(planned) if schedule.warmup is None else schedule.warmup
    return recipe.optimizer.lr * SCHEDULES[schedule.name](min(update, planned), planned, warmup)


def export_state(optimizer: Optimizer, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state as whole tensors named ``kind/parameter``, in a form that every mode and strategy can load."""
    exported: dict[str, Tensor] = {}
    for name, param in params.items():
        state = dict(optimizer.state.get(param, {}))
        if "exp_avg_rms" in state:  # half moments widen without loss
            state["exp_avg"], state["exp_avg_sq"] = full_moments(state)
            del state["exp_avg_rms"]
        exported |= {f"{kind}/{name}": whole(torch.as_tensor(v)).cpu() for kind, v in state.items() if v is not None}
    return exported


def import_state(optimizer: Optimizer, params: Mapping[str, Tensor], saved: Mapping[str, Tensor], updates: int) -> None:
    if isinstance(optimizer, SAM):
        optimizer.updates = updates
    for key, value in saved.items():
        kind, name = key.split("/", 1)
        if name not in params:  # it belongs to another pipeline stage
            continue
        param = params[name]
        if kind == "step":
            optimizer.state[param][kind] = value.to(
                param.device if optimizer.defaults.get("fused") else "cpu", copy=True
            )
        elif kind in ("moment_scale", "moment_streak"):
            optimizer.state[param][kind] = value.item()
        else:
            optimizer.state[param][kind] = shard_like(value.clone(), param)
