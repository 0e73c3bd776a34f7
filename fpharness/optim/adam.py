"""Adam that computes in FP32, whatever its weights and moments are stored in."""

import math
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from fpharness.errors import DivergenceError
from fpharness.numerics.rounding import round_stochastically
from fpharness.numerics.tensors import widen
from fpharness.optim.rules import Attempt, Rule, rule_for

MOMENT_SCALE_CAP = 2.0**16
MOMENT_SCALE_GROWTH_INTERVAL = 2000
_HALF_MAX = torch.finfo(torch.float16).max

Group = dict[str, Any]


def check_settings(lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> None:
    for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
        if not value >= 0:
            raise ValueError(f"{name} must be zero or more, not {value}")
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers in [0, 1), not {betas}")


def full_moments(state: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """One parameter's m and v in full precision, however they are stored."""
    if "exp_avg_sq" in state:
        return state["exp_avg"], state["exp_avg_sq"]
    scale = state["moment_scale"]
    return state["exp_avg"].float().div_(scale), state["exp_avg_rms"].float().div_(scale).square_()


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015) for FP32 or half weights. With FP32 weights it equals torch's Adam or AdamW.

    Half weights are rounded stochastically. With ``half_moments``, or under the ``fp16-pure`` wrapper, m and
    the root of v are stored in FP16, times a scale that each tensor keeps for itself. The random bits depend only on
    ``seed``, the parameter's position and its step count, so they are equal on all ranks and after a resume.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        decoupled_weight_decay: bool = False,
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        half_moments: bool = False,
        seed: int = 0,
    ) -> None:
        check_settings(lr, betas, eps, weight_decay)
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "bias_correction": bias_correction,
            "eps_inside_sqrt": eps_inside_sqrt,
            "half_moments": half_moments,
            "seed": seed,
        }
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None, *, _attempt: Attempt | None = None) -> Any:
        """Take one step. Given a wrapper's attempt, it unscales half weights' gradients itself, in FP32."""
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        scaled = {} if _attempt is None else _attempt.gradients
        factor = 1.0 if _attempt is None else _attempt.clip_factor / _attempt.loss_scale
        work = []
        for index, (group, param) in enumerate((g, p) for g in self.param_groups for p in g["params"]):
            gradient = scaled.get(param, param.grad)
            if gradient is not None and gradient.is_sparse:
                raise ValueError("Adam does not take sparse gradients; build the embedding with sparse=False")
            if gradient is not None and param.numel():
                work.append((index, group, param, gradient, factor if param in scaled else 1.0))
        by_mode = () if _attempt is None else _attempt.half_moments
        with torch.no_grad():
            half = [job for job in work if job[1]["half_moments"] or (by_mode and job[2] in by_mode)]
            scales = self._choose_moment_scales(half)
            for index, group, param, gradient, factor in work:
                self._step_one(index, group, param, widen(gradient) * factor, scales.get(index))
        return loss

    def _choose_moment_scales(
        self, work: list[tuple[int, Group, Tensor, Tensor, float]]
    ) -> dict[int, tuple[float, int]]:
        """Each tensor's next scale and streak, from a bound on its next moments, before anything is written."""
        if not work:
            return {}
        peaks = []
        for _, _, param, gradient, _ in work:
            state = self.state.get(param, {})
            m, v = full_moments(state) if "exp_avg" in state else (param.new_zeros(1), param.new_zeros(1))
            peaks.append(torch.stack([t.abs().max().float() for t in (gradient, param, m, v)]).to(work[0][2].device))
        scales = {}
        for (index, group, param, _, factor), (g_peak, p_peak, m_peak, v_peak) in zip(
            work, torch.stack(peaks).tolist(), strict=True
        ):
            beta1, beta2 = group["betas"]
            g_peak = g_peak * factor + (0 if group["decoupled_weight_decay"] else group["weight_decay"] * p_peak)
            bound = max(beta1 * m_peak + (1 - beta1) * g_peak, math.sqrt(beta2 * v_peak + (1 - beta2) * g_peak**2))
            state = self.state.get(param, {})
            scale, streak = state.get("moment_scale", MOMENT_SCALE_CAP), state.get("moment_streak", 0) + 1
            if streak >= MOMENT_SCALE_GROWTH_INTERVAL:
                scale, streak = min(2 * scale, MOMENT_SCALE_CAP), 0
            while scale >= 1 and not bound * scale < _HALF_MAX:
                scale, streak = scale / 2, 0
            if scale < 1:
                raise DivergenceError(
                    f"Adam's moments for parameter {index} reach {bound:.3g}, which FP16 cannot hold. "
                    "Clip the gradients, or keep the moments in FP32 (fp16-lean).",
                    [f"parameter {index}"],
                )
            scales[index] = scale, streak
        return scales

    def _step_one(
        self, index: int, group: Group, param: Tensor, gradient: Tensor, storage: tuple[float, int] | None
    ) -> None:
        state = self.state[param]
        weight = widen(param)
        m, v = full_moments(state) if "exp_avg" in state else (torch.zeros_like(weight), torch.zeros_like(weight))
        step = int(state.get("step", 0)) + 1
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

        generator = torch.Generator(param.device).manual_seed(hash((group["seed"], index, step)) % 2**63)
        if weight is not param:
            param.copy_(round_stochastically(weight, param.dtype, generator))
        state.clear()
        state["step"] = torch.tensor(float(step))
        if storage is None:
            state.update(exp_avg=m, exp_avg_sq=v)
            return
        scale, streak = storage
        state.update(
            exp_avg=round_stochastically(m.float() * scale, torch.float16, generator),
            # The root of v has the range of a gradient; v itself would underflow.
            exp_avg_rms=round_stochastically(v.float().sqrt().mul_(scale), torch.float16, generator),
            moment_scale=scale,
            moment_streak=streak,
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            for key, value in self.defaults.items():  # a state from torch's Adam lacks our further settings
                group.setdefault(key, value)
        restore_state_types(self, state_dict)


@rule_for.register(Adam)
class _AdamRule(Rule):
    updates_half_weights = True
    optimizer: Adam

    def step(self, attempt: Attempt) -> None:
        attempt.hand_over()
        self.optimizer.step(_attempt=attempt)

    def leave_mode(self) -> None:
        for group in self.optimizer.param_groups:
            group["half_moments"] = self.optimizer.defaults["half_moments"]  # a stored state may have turned it on
            for state in (self.optimizer.state.get(param, {}) for param in group["params"]):
                if "exp_avg_rms" in state and not group["half_moments"]:
                    state["exp_avg"], state["exp_avg_sq"] = full_moments(state)
                    del state["exp_avg_rms"], state["moment_scale"], state["moment_streak"]


def restore_state_types(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> None:
    """Undo torch's cast of a loaded state to the weights' type, which would round FP32 moments to half."""
    keys = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
    params = chain.from_iterable(group["params"] for group in optimizer.param_groups)
    for key, param in zip(keys, params, strict=True):
        for name, value in state_dict["state"].get(key, {}).items():
            if name != "step" and isinstance(value, Tensor):
                optimizer.state[param][name] = value.to(param.device, copy=True)
