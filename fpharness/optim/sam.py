"""Sharpness-aware minimization."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fpharness.numerics.tensors import global_norm, upcast
from fpharness.optim.rules import StepInputs, UpdateRule, params_of, rule_for


class SAM(Optimizer):
    """SAM (Foret et al., 2021): step ``base_optimizer`` with the gradient taken a distance ``rho`` uphill.

    Every ``interval``-th update uses SAM, and the other updates are plain steps. SAM shares the base optimizer's
    parameter groups and state, so a scheduler may be built on either optimizer.
    """

    def __init__(
        self, base_optimizer: Optimizer, rho: float = 0.05, *, epsilon: float = 1e-12, interval: int = 1
    ) -> None:
        if not isinstance(base_optimizer, Optimizer):
            raise TypeError("SAM takes an optimizer that is already built, as in SAM(torch.optim.SGD(params, lr=0.1))")
        if not (rho >= 0 and epsilon >= 0 and interval >= 1):
            raise ValueError(f"SAM needs rho >= 0, epsilon >= 0 and interval >= 1, not {rho}, {epsilon} and {interval}")
        super().__init__([dict(group) for group in base_optimizer.param_groups], base_optimizer.defaults)
        self.base_optimizer = base_optimizer
        self.rho, self.epsilon, self.interval = rho, epsilon, interval
        self.updates = 0
        # Loading a state replaces the base optimizer's groups and state, so __getattr__ looks them up there each time.
        del self.param_groups, self.state

    def __getattr__(self, name: str) -> Any:
        if name in ("param_groups", "state"):
            return getattr(self.base_optimizer, name)
        raise AttributeError(name)

    def __getstate__(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("defaults", "base_optimizer", *self._own_state())}

    def _own_state(self) -> dict[str, Any]:
        return {"rho": self.rho, "epsilon": self.epsilon, "interval": self.interval, "updates": self.updates}

    def _perturbs_next_step(self) -> bool:
        return (self.updates + 1) % self.interval == 0

    @contextmanager
    def _perturbed(self, gradients: Mapping[Tensor, Tensor], norm: float, factor: float = 1.0) -> Iterator[None]:
        """Move the weights to w + rho g / |g| inside the context. g is ``factor * gradients``, and |g| is ``norm``."""
        params = [param for param in params_of(self) if param in gradients]
        saved = [param.detach().clone() for param in params]
        length = self.rho * factor / (norm + self.epsilon) if norm else 0.0
        try:
            with torch.no_grad():
                for param in params:
                    param.copy_(upcast(param).add(upcast(gradients[param]), alpha=length))
            del gradients  # the next evaluation needs their memory
            yield
        finally:
            with torch.no_grad():
                for param, value in zip(params, saved, strict=True):
                    param.copy_(value)  # subtracting the perturbation instead would leave rounding errors

    def step(
        self, closure: Callable[[], Any] | None = None, *, _step: Callable[[], None] | None = None, **options: Any
    ) -> Any:
        """Take one step, and return the loss at the unperturbed weights.

        ``closure`` computes the loss and calls ``backward``. A wrapper computes the gradients itself, and instead
        passes ``_step``, which steps the base optimizer.
        """
        loss = None
        if closure is not None:
            loss = self._evaluate(closure)
            if self._perturbs_next_step():
                gradients = {param: param.grad for param in params_of(self) if param.grad is not None}
                with self._perturbed(gradients, global_norm(gradients.values())):
                    self._evaluate(closure)
        elif _step is None:
            raise TypeError("SAM evaluates the loss twice: pass a function that computes it")
        if _step is None:
            self.base_optimizer.step(**options)
        else:
            _step()
        self.updates += 1
        return loss

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self.zero_grad()
        with torch.enable_grad():
            return closure()

    def state_dict(self) -> dict[str, Any]:
        return {**self.base_optimizer.state_dict(), "sam": self._own_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.base_optimizer.load_state_dict({key: value for key, value in state_dict.items() if key != "sam"})
        for key, value in state_dict.get("sam", {}).items():
            setattr(self, key, value)


@rule_for.register(SAM)
class _SAMRule(UpdateRule):
    evaluates_again = True
    optimizer: SAM

    def __init__(self, optimizer: SAM) -> None:
        super().__init__(optimizer)
        self._base = rule_for(optimizer.base_optimizer)
        if self._base.searches:
            raise ValueError(f"{self._base.name} runs its own line search, so it cannot work under SAM")
        self.perturbs_weights = optimizer._perturbs_next_step()
        self.needs_global_norm = self._base.needs_global_norm
        self.updates_half_weights = self._base.updates_half_weights

    @property
    def name(self) -> str:
        return f"SAM around {self._base.name}"

    def perturbed(self, gradients: Mapping[Tensor, Tensor], norm: float, scale: float) -> AbstractContextManager[None]:
        return self.optimizer._perturbed(gradients, norm, 1 / scale)

    def step(self, inputs: StepInputs) -> None:
        self.optimizer.step(_step=lambda: self._base.step(inputs))

    def leave_mode(self) -> None:
        self._base.leave_mode()
