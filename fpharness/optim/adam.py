"""Adam that computes in FP32, whichever formats its weights and moments are stored in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from fpharness.numerics.moments import HALF, MOMENT_FORMATS
from fpharness.numerics.tensors import rounds_to_nearest
from fpharness.optim.adam_state import format_for, full_moments, stored_in, with_full_moments
from fpharness.optim.adam_step import Job, step_all
from fpharness.optim.half_moments import choose_scales
from fpharness.optim.rules import StepInputs, UpdateRule, params_of, rule_for
from fpharness.torch_compat import Optimizer, uncompiled


def check_settings(lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> None:
    for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
        if not value >= 0:
            raise ValueError(f"{name} must be zero or more, not {value}")
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers in [0, 1), not {betas}")


@torch.no_grad()
def _step_like_torch(param: Tensor, gradient: Tensor, group: dict[str, Any], state: dict[str, Any]) -> None:
    """Step with torch's own Adam, in the weight's dtype, as the ``bf16-cast`` mode requires."""
    if group["moments"] != "fp32" or group["eps_inside_sqrt"] or not group["bias_correction"]:
        raise ValueError("bf16-cast steps as torch's Adam does, without moments=, eps_inside_sqrt= or bias_correction=")
    moments = full_moments(state) if stored_in(state) else (torch.zeros_like(param), torch.zeros_like(param))
    m, v = (moment.to(param.dtype) for moment in moments)
    step, (beta1, beta2) = torch.tensor(float(state.get("step", 0)), device="cpu"), group["betas"]
    options = {name: group[name] for name in ("eps", "weight_decay", "decoupled_weight_decay")}
    options |= {"lr": float(group["lr"]), "beta1": beta1, "beta2": beta2}
    adam([param], [gradient], [m], [v], [], [step], foreach=False, amsgrad=False, maximize=False, **options)
    state.clear()
    state.update(step=step, exp_avg=m, exp_avg_sq=v)


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015) for FP32 or half weights. With FP32 weights it equals torch's Adam or AdamW.

    ``moments`` is the format of m and v: ``fp32``, ``int8`` or ``int4``. With ``half_moments``, or under the
    ``fp16-pure`` wrapper, FP16 takes the place of ``fp32``. Whatever is stored in less than FP32 is rounded
    stochastically. The random bits depend only on ``seed``, the value's position and the step count, so they are equal
    on all ranks and after a resume.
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
        moments: str = "fp32",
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
            "moments": moments,
            "half_moments": half_moments,
            "seed": seed,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        choices = [name for name, fmt in MOMENT_FORMATS.items() if fmt is not HALF]
        if (moments := param_group.get("moments", self.defaults["moments"])) not in choices:
            raise ValueError(f"moments must be one of {', '.join(choices)}, not {moments!r}")
        super().add_param_group(param_group)

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None, *, _inputs: StepInputs | None = None) -> Any:
        """Take one step. A wrapper passes ``_inputs``, so that the gradients of half weights are unscaled in FP32."""
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        scaled, factor, half_by_mode, _ = _inputs or StepInputs({}, 1.0, (), None)
        jobs = []
        for index, (group, param) in enumerate((g, p) for g in self.param_groups for p in g["params"]):
            gradient = scaled.get(param, param.grad)
            if gradient is None:
                continue
            if gradient.is_sparse:
                raise ValueError("Adam does not take sparse gradients; build the embedding with sparse=False")
            if rounds_to_nearest(param):
                _step_like_torch(param, gradient, group, self.state[param])
            elif param.numel():
                fmt = format_for(param, group["moments"], group["half_moments"] or param in half_by_mode)
                own_factor = factor if param in scaled else 1.0
                jobs.append(Job(index, group, param, gradient, own_factor, fmt, self.state[param]))
        with torch.no_grad():
            choose_scales([job for job in jobs if job.format is HALF])
            step_all(jobs)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state, but keep this optimizer's ``moments`` option. The next step converts the loaded moments."""
        for option in ("amsgrad", "maximize"):
            if any(group.get(option) for group in state_dict["param_groups"]):
                raise ValueError(f"This state is from an optimizer with {option}=True, which fpharness.Adam lacks")
        formats = [group["moments"] for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, moments in zip(self.param_groups, formats, strict=True):
            group["moments"] = moments
            for key, value in self.defaults.items():  # a state from torch's Adam lacks our extra settings
                group.setdefault(key, value)
        # Undo torch's cast of the loaded state to the weights' dtype, which would round FP32 moments to half.
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        for key, param in zip(keys, params_of(self), strict=True):
            for name, value in state_dict["state"].get(key, {}).items():
                if name != "step" and isinstance(value, Tensor):
                    self.state[param][name] = value.to(param.device, copy=True)


@rule_for.register(Adam)
class _AdamRule(UpdateRule):
    updates_half_weights = True
    optimizer: Adam

    def step(self, inputs: StepInputs) -> None:
        self.optimizer.step(_inputs=inputs)

    def leave_mode(self) -> None:
        for group in self.optimizer.param_groups:
            group["half_moments"] = self.optimizer.defaults["half_moments"]  # a loaded state may have turned it on
            for param in () if group["half_moments"] else group["params"]:
                if "moment_scale" in self.optimizer.state.get(param, {}):
                    self.optimizer.state[param] = with_full_moments(self.optimizer.state[param])
