"""Choosing a scale for each tensor's FP16 moments, so that they neither underflow nor overflow.

The scale works like a dynamic loss scale. But we compute an upper bound on the new moments before the step, and lower
the scale first if need be, so no step is ever skipped.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fpharness.errors import DivergenceError
from fpharness.kernels.backends.hardware import is_accelerator
from fpharness.numerics.moments import HALF
from fpharness.numerics.tensors import local
from fpharness.optim.adam_state import full_moments, stored_in
from fpharness.optim.adam_step import Job
from fpharness.torch_compat import foreach_norm

SCALE_CAP = 2.0**16
GROWTH_INTERVAL = 2000
_HALF_MAX = torch.finfo(torch.float16).max


def _peaks(tensors: list[Tensor]) -> list[float]:
    """Return each tensor's largest magnitude, with only one GPU sync."""
    peaks = foreach_norm(tensors, math.inf) if is_accelerator(tensors[0].device) else [t.abs().max() for t in tensors]
    return torch.stack([local(peak).to(tensors[0].device) for peak in peaks]).tolist()


def _moments(state: Mapping[str, Any]) -> Sequence[Tensor]:
    """Return m and the square root of v. FP16 moments are still multiplied by their scale."""
    if (stored := stored_in(state)) is None:
        return ()
    if stored.format is HALF:
        return stored.first, stored.second
    m, v = full_moments(state)
    return m, v.sqrt()


def choose_scales(jobs: Sequence[Job]) -> None:
    """Set each job's ``scaling``. If any moments cannot fit in FP16, raise before a weight or state has changed."""
    tensors = [tensor for job in jobs for tensor in (job.gradient, job.param, *_moments(job.state))]
    peaks = iter(_peaks(tensors) if jobs else ())
    for job in jobs:
        group, state, stored = job.group, job.state, stored_in(job.state)
        g_peak, p_peak = next(peaks), next(peaks)
        m_peak, root_peak = (next(peaks) / stored.scale, next(peaks) / stored.scale) if stored else (0.0, 0.0)
        beta1, beta2 = group["betas"]
        g_peak = g_peak * job.factor + (0 if group["decoupled_weight_decay"] else group["weight_decay"] * p_peak)
        bound = max(beta1 * m_peak + (1 - beta1) * g_peak, math.sqrt(beta2 * root_peak**2 + (1 - beta2) * g_peak**2))
        scale, streak = state.get("moment_scale", SCALE_CAP), state.get("moment_streak", 0) + 1
        if streak >= GROWTH_INTERVAL:
            scale, streak = min(2 * scale, SCALE_CAP), 0
        while scale >= 1 and not bound * scale < _HALF_MAX:
            scale, streak = scale / 2, 0
        if scale < 1:
            raise DivergenceError(
                f"Adam's moments for parameter {job.index} reach {bound:.3g}, which FP16 cannot hold. "
                "Clip the gradients, or keep the moments in FP32 (fp16-lean).",
                [f"parameter {job.index}"],
            )
        job.scaling = {"moment_scale": scale, "moment_streak": streak}
