"""LAMB: Adam with a trust ratio for each tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fpharness.numerics.tensors import global_norm, norm
from fpharness.optim.adam import check_settings
from fpharness.optim.rules import StepInputs, UpdateRule, rule_for
from fpharness.torch_compat import Optimizer, uncompiled


class LAMB(Optimizer):
    """LAMB (You et al., 2020). It first clips the gradients to a global norm of ``max_grad_norm``.

    Groups without weight decay take plain Adam steps, unless ``always_adapt`` is set. The weights must be FP32, so
    under a wrapper the mode must have master weights.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        max_grad_norm: float | None = 1.0,
        always_adapt: bool = False,
    ) -> None:
        check_settings(lr, betas, eps, weight_decay)
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, not {max_grad_norm}")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
            "always_adapt": always_adapt,
        }
        super().__init__(params, defaults)

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None, *, global_grad_norm: float | Tensor | None = None) -> Any:
        """Take one step. Give ``global_grad_norm`` when this optimizer sees only part of the model."""
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        work = [(group, param) for group in self.param_groups for param in group["params"] if param.grad is not None]
        if any(param.grad.is_sparse for _, param in work):
            raise ValueError("LAMB does not take sparse gradients; build the embedding with sparse=False")
        if any(param.element_size() < 4 for _, param in work):
            raise ValueError("LAMB needs FP32 weights; build it on wrapper.parameters() in a mode with master weights")
        if global_grad_norm is None:
            global_grad_norm = global_norm(param.grad for _, param in work)
        with torch.no_grad():
            for group, param in work:
                self._step_one(group, param, float(global_grad_norm))
        return loss

    def _step_one(self, group: dict[str, Any], param: Any, grad_norm: float) -> None:
        state = self.state[param]
        if not state:
            state.update(step=torch.tensor(0.0), exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
        state["step"] = state["step"] + 1
        step, (beta1, beta2), decay = int(state["step"]), group["betas"], group["weight_decay"]

        limit = group["max_grad_norm"]
        gradient = param.grad / max(1.0, grad_norm / limit) if limit else param.grad
        m = state["exp_avg"].lerp_(gradient, 1 - beta1)
        v = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        update = (m / (1 - beta1**step)).div_((v / (1 - beta2**step)).sqrt_().add_(group["eps"]))
        update.add_(param, alpha=decay)
        if decay or group["always_adapt"]:
            weight_norm, update_norm = norm(param), norm(update)
            update.mul_(torch.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1.0))
        param.add_(update, alpha=-float(group["lr"]))


@rule_for.register(LAMB)
class _LAMBRule(UpdateRule):
    needs_global_norm = True
    optimizer: LAMB

    def step(self, inputs: StepInputs) -> None:
        self.optimizer.step(global_grad_norm=inputs.clipped_norm)
