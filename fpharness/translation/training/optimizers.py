"""Building a recipe's wrapper, optimizer and learning rate, and saving the optimizer's state by parameter name."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fpharness.numerics.plans import Plan
from fpharness.numerics.tensors import shard_like, whole
from fpharness.optim.adam import Adam
from fpharness.optim.adam_state import HALF_SCALING, format_for, stored_in, with_full_moments
from fpharness.optim.balancer import GradBalancer
from fpharness.optim.lamb import LAMB
from fpharness.optim.sam import SAM
from fpharness.optim.schedules import SCHEDULES, default_warmup
from fpharness.precision.scaler import LossScaler
from fpharness.precision.settings import SCALER_KEYS
from fpharness.precision.skips import SkipRecord
from fpharness.precision.update import Wrapper
from fpharness.precision.wrappers import default_max_scale
from fpharness.translation.recipe.schema import Recipe

# With a moving average, a checkpoint's weights are the average. The raw weights that the optimizer updates are then
# saved with the optimizer's state, under this prefix.
TRAINED = "trained"


def build_wrapper(model: nn.Module, recipe: Recipe, plan: Plan, **options: Any) -> Wrapper:
    precision, settings = recipe.precision, recipe.optimizer
    cap = precision.max_scale or default_max_scale(plan, precision.init_scale)
    scaling = precision.model_dump(include={*SCALER_KEYS} - {"max_scale"})
    skips = SkipRecord(LossScaler(**scaling, max_scale=max(cap, precision.min_scale)) if plan.scaled else None)
    balancer = GradBalancer() if settings.balance else None
    # A user's model or a pretrained one may hide an overflow by clamping its activations. Our own models never clamp.
    options["watched"] = recipe.model.is_users_class or bool(recipe.model.pretrained)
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
    elif recipe.precision.plan.masterless or settings.beyond_torchs_adam:
        adam |= settings.model_dump(include={"bias_correction", "eps_inside_sqrt", "moments"})
        optimizer = Adam(params, **adam, decoupled_weight_decay=settings.name == "adamw", seed=recipe.seed)
    else:
        optimizer = torch.optim.Adam(params, **adam, decoupled_weight_decay=settings.name == "adamw", fused=True)
    return SAM(optimizer, settings.sam_rho, interval=settings.sam_interval) if settings.sam_rho else optimizer


def learning_rate(recipe: Recipe, update: int, planned: int) -> float:
    """Return the learning rate for ``update``. After the end of the schedule, it stays at the final value."""
    schedule = recipe.schedule
    planned = schedule.updates or planned
    if update > planned and schedule.final_lr:
        return schedule.final_lr
    warmup = default_warmup(planned) if schedule.warmup is None else schedule.warmup
    return recipe.optimizer.lr * SCHEDULES[schedule.name](min(update, planned), planned, warmup)


def export_state(optimizer: Optimizer, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the state as unsharded tensors named ``kind/parameter``, which every mode and strategy can load."""
    return {
        f"{kind}/{name}": whole(torch.as_tensor(value)).cpu()
        for name, param in params.items()
        for kind, value in optimizer.state.get(param, {}).items()
        if value is not None
    }


def saved_states(saved: Mapping[str, Tensor], params: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """Yield each parameter with its state from ``saved``, which ``export_state`` made."""
    keys = defaultdict[str, dict[str, str]](dict)
    for key in saved:
        kind, name = key.split("/", 1)
        keys[name][kind] = key
    for name in (name for name in params if name in keys):
        state = {kind: saved[key] for kind, key in keys[name].items() if kind != TRAINED}
        yield params[name], state | {kind: state[kind].item() for kind in HALF_SCALING if kind in state}


def import_state(optimizer: Optimizer, params: Mapping[str, Tensor], saved: Mapping[str, Tensor], updates: int) -> None:
    if isinstance(optimizer, SAM):
        optimizer.updates = updates
    asked = optimizer.defaults.get("moments")  # only our Adam accepts moments that are not FP32
    for param, state in saved_states(saved, params):
        stored = stored_in(state)
        if stored and not (asked and (stored.format.bits is None or stored.format is format_for(param, asked, False))):
            state = with_full_moments(state)
        for kind, value in state.items():
            if kind == "step":
                value = value.to(param.device if optimizer.defaults.get("fused") else "cpu", copy=True)
            elif isinstance(value, Tensor):
                value = shard_like(value.clone(), param)
            optimizer.state[param][kind] = value
