"""One step of Adam: the rule in FP32, and the storing of its results in the weights' and the moments' own types."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fpharness.errors import DivergenceError
from fpharness.kernels.backends.hardware import is_accelerator
from fpharness.numerics.rounding import round_stochastically
from fpharness.numerics.tensors import is_sharded, widen
from fpharness.torch_compat import flatten_together, foreach_copy_, foreach_norm, unflatten_like

MOMENT_SCALE_CAP = 2.0**16
MOMENT_SCALE_GROWTH_INTERVAL = 2000
BUCKET_VALUES = 2**24
_HALF_MAX = torch.finfo(torch.float16).max

Group = dict[str, Any]


def full_moments(state: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """One parameter's m and v in full precision, however they are stored."""
    if "exp_avg_sq" in state:
        return state["exp_avg"], state["exp_avg_sq"]
    scale = state["moment_scale"]
    return state["exp_avg"].float().div_(scale), state["exp_avg_rms"].float().div_(scale).square_()


@dataclass
class Job:
    """One parameter's step."""

    index: int
    group: Group
    param: Tensor
    gradient: Tensor
    factor: float  # that unscales and clips the gradient
    half_moments: bool
    state: dict[str, Any]
    next_scale: tuple[float, int] = (1.0, 0)  # of its half moments, with the streak

    @property
    def step(self) -> int:
        done: Any = self.state.get("step", 0)
        return int(done.tolist() if hasattr(done, "tolist") else done) + 1


def _peaks(tensors: list[Tensor]) -> list[float]:
    """The largest magnitude of each, for one wait on the device."""
    peaks = foreach_norm(tensors, math.inf) if is_accelerator(tensors[0].device) else [t.abs().max() for t in tensors]
    return torch.stack([peak.to(tensors[0].device) for peak in peaks]).tolist()


def _choose_moment_scales(jobs: list[Job]) -> None:
    """Each tensor's next scale and streak, from a bound on its next moments, before anything is written."""
    names = ("exp_avg", "exp_avg_sq", "exp_avg_rms")
    tensors = [t for job in jobs for t in (job.gradient, job.param, *(job.state[n] for n in names if n in job.state))]
    peaks = iter(_peaks(tensors) if jobs else ())
    for job in jobs:
        group, state = job.group, job.state
        g_peak, p_peak = next(peaks), next(peaks)
        m_peak, v_peak = (next(peaks), next(peaks)) if "exp_avg" in state else (0.0, 0.0)
        if "exp_avg_rms" in state:
            m_peak, v_peak = m_peak / state["moment_scale"], (v_peak / state["moment_scale"]) ** 2
        beta1, beta2 = group["betas"]
        g_peak = g_peak * job.factor + (0 if group["decoupled_weight_decay"] else group["weight_decay"] * p_peak)
        bound = max(beta1 * m_peak + (1 - beta1) * g_peak, math.sqrt(beta2 * v_peak + (1 - beta2) * g_peak**2))
        scale, streak = state.get("moment_scale", MOMENT_SCALE_CAP), state.get("moment_streak", 0) + 1
        if streak >= MOMENT_SCALE_GROWTH_INTERVAL:
            scale, streak = min(2 * scale, MOMENT_SCALE_CAP), 0
        while scale >= 1 and not bound * scale < _HALF_MAX:
            scale, streak = scale / 2, 0
        if scale < 1:
            raise DivergenceError(
                f"Adam's moments for parameter {job.index} reach {bound:.3g}, which FP16 cannot hold. "
                "Clip the gradients, or keep the moments in FP32 (fp16-lean).",
                [f"parameter {job.index}"],
            )
        job.next_scale = scale, streak


def _buckets(jobs: list[Job]) -> list[list[Job]]:
    """The tensors that step as one. On an accelerator: all that are alike, up to a size that bounds the copies."""
    buckets: list[list[Job]] = []
    filling: dict[Any, tuple[list[Job], int]] = {}
    for job in jobs:
        param = job.param
        kind = (
            id(job.group),
            param.device,
            param.dtype,
            job.gradient.dtype,
            job.factor,
            job.half_moments,
            job.step,
            *sorted(job.state),
        )
        bucket, size = filling.get(kind, ([], 0))
        if not bucket or size + param.numel() > BUCKET_VALUES or not is_accelerator(param.device) or is_sharded(param):
            buckets.append(bucket := [])
            size = 0
        bucket.append(job)
        filling[kind] = bucket, size + param.numel()
    return buckets


def _step_bucket(jobs: list[Job]) -> None:
    first, params = jobs[0], [job.param for job in jobs]
    group, step = first.group, first.step

    def joined(tensors: list[Tensor]) -> Tensor:
        return tensors[0] if len(jobs) == 1 else flatten_together(tensors)

    def parts(whole: Tensor) -> list[Tensor]:
        return [whole] if len(jobs) == 1 else list(unflatten_like(whole, params))

    def by_value(scales: list[float]) -> float | Tensor:
        if len(set(scales)) == 1:
            return scales[0]
        sizes = [param.numel() for param in params]
        each, counts = (torch.tensor(values).to(first.param.device, non_blocking=True) for values in (scales, sizes))
        return each.repeat_interleave(counts, output_size=sum(sizes))

    stored = joined(params)
    weight, gradient = widen(stored), widen(joined([job.gradient for job in jobs])) * first.factor
    state = {name: joined([job.state[name] for job in jobs]) for name in first.state if name.startswith("exp_avg")}
    if "exp_avg_rms" in state:
        state["moment_scale"] = by_value([job.state["moment_scale"] for job in jobs])  # type: ignore[assignment]
    m, v = full_moments(state) if state else (torch.zeros_like(weight), torch.zeros_like(weight))
    _adam_rule(weight, gradient, m, v, group, step)

    generator = torch.Generator(weight.device).manual_seed(hash((group["seed"], first.index, step)) % 2**63)
    if weight is not first.param:
        foreach_copy_(
            params, parts(weight if weight is stored else round_stochastically(weight, stored.dtype, generator))
        )
    moments = {"exp_avg": m, "exp_avg_sq": v}
    if first.half_moments:  # the root of v has the range of a gradient; v itself would underflow
        scale = by_value([job.next_scale[0] for job in jobs])
        scaled = {"exp_avg": m.float() * scale, "exp_avg_rms": v.float().sqrt().mul_(scale)}
        moments = {name: round_stochastically(values, torch.float16, generator) for name, values in scaled.items()}
    for job, *own in zip(jobs, *map(parts, moments.values()), strict=True):
        job.state.clear()
        job.state.update(zip(moments, own, strict=True), step=torch.tensor(float(step)))
        if job.half_moments:
            job.state["moment_scale"], job.state["moment_streak"] = job.next_scale


def _adam_rule(weight: Tensor, gradient: Tensor, m: Tensor, v: Tensor, group: Group, step: int) -> None:
    """In place, on full-precision values."""
    lr, (beta1, beta2), decay = float(group["lr"]), group["betas"], group["weight_decay"]
    if decay and group["decoupled_weight_decay"]:
        weight.mul_(1 - lr * decay)
    elif decay:
        gradient.add_(weight, alpha=decay)
    m.lerp_(gradient, 1 - beta1)
    v.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    m_bias, v_bias = (1 - beta1**step, 1 - beta2**step) if group["bias_correction"] else (1.0, 1.0)
    if group["eps_inside_sqrt"]:
        denominator = (v / v_bias).add_(group["eps"]).sqrt_()
    else:
        denominator = v.sqrt().div_(math.sqrt(v_bias)).add_(group["eps"])
    weight.addcdiv_(m, denominator, value=-lr / m_bias)


def step_all(jobs: list[Job]) -> None:
    _choose_moment_scales([job for job in jobs if job.half_moments])
    for bucket in _buckets(jobs):
        _step_bucket(bucket)
