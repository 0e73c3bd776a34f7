"""A precision plugin for Lightning's ``Trainer``."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, plugins
from torch import Tensor, nn

from fpharness.kernels.dispatch.scope import as_written
from fpharness.numerics.modes import find_mode
from fpharness.numerics.nested import map_floats
from fpharness.optim.rules import rule_for
from fpharness.precision.grad_hooks import hook_for
from fpharness.precision.ranks import find_ddp
from fpharness.precision.update import Wrapper
from fpharness.precision.wrappers import wrap
from fpharness.run.run import Run


class Precision(plugins.Precision):
    """Trains under a ``Run``, or in a mode that is given by name. ``options`` are passed to ``wrap``."""

    def __init__(self, precision: Run | str, **options: Any) -> None:
        self._wrap: Callable[[nn.Module], Wrapper]
        if isinstance(precision, Run):
            self._wrap = partial(precision.start().wrap, **options)
        else:
            self._wrap = partial(wrap, precision=find_mode(precision, options.get("modes")).name, **options)
        self._wrapper: Wrapper | None = None
        self._batch: Any = None

    @property
    def wrapper(self) -> Wrapper:
        if self._wrapper is None:
            raise ValueError("The model is wrapped when the Trainer begins to fit or to evaluate it.")
        return self._wrapper

    def connect(self, model: nn.Module, optimizers: list[Any], lr_schedulers: list[Any]) -> tuple[Any, Any, Any]:
        """Wrap the model.

        Each distributed ``fit`` builds a new DDP, which needs a new wrapper. That wrapper takes over the earlier
        wrapper's loss scale.
        """
        if self._wrapper is None or self._wrapper.model is not model:
            earlier, self._wrapper = self._wrapper, self._wrap(model)
            if earlier is not None and (ddp := find_ddp(model)) is not None and earlier.model is ddp.module:
                self.load_state_dict(earlier.skips.state_dict())
        return model, optimizers, lr_schedulers

    def convert_input(self, data: Any) -> Any:
        self._batch = data
        return map_floats(Tensor.bfloat16, data) if self.wrapper.plan.mode.cast else data

    def forward_context(self) -> AbstractContextManager[None]:
        batch, self._batch = self._batch, None
        return nullcontext() if self._wrapper is None else self._wrapper.compute(batch)

    def backward(self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        # Under manual optimization, this runs inside forward_context. Turn off the scope and autocast for backward.
        with as_written(tensor.device):
            model.backward(self.wrapper.scale(tensor), *args, **kwargs)

    def optimizer_step(self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any) -> Any:  # type: ignore[override]
        if rule_for(optimizer).evaluates_again:
            raise ValueError(
                f"{type(optimizer).__name__} evaluates the loss again, which this plugin cannot do for it."
            )
        loss = closure()
        with as_written(model.device):
            self._after_closure(model, optimizer)  # Lightning clips the gradients here
            if any(param.grad is not None for param in model.parameters()) or torch.distributed.is_initialized():
                with nullcontext() if model.automatic_optimization else _keeping_gradients(model):
                    _pause_schedulers(model, self.wrapper.update(optimizer).skipped)
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {} if self._wrapper is None else self._wrapper.skips.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "scaler" in state_dict:  # Lightning's own plugins save under the same key
            self.wrapper.continue_from(state_dict)

    def teardown(self) -> None:
        if self._wrapper is not None:
            _pause_schedulers(self._wrapper.model, False)


@contextmanager
def _keeping_gradients(model: nn.Module) -> Iterator[None]:
    """Put the gradients back after an update, since another optimizer may need them under manual optimization."""
    kept = {param: param.grad.detach().clone() for param in model.parameters() if param.grad is not None}
    yield
    for param, gradient in kept.items():
        hook_for(param).set_grad(gradient)


def _pause_schedulers(model: Any, paused: bool) -> None:
    """Stop Lightning from stepping the schedulers after a skipped batch. Those that count epochs still step."""
    vars(model).pop("lr_scheduler_step", None)
    if paused:
        model.lr_scheduler_step = partial(_step_if_by_epoch, model)


def _step_if_by_epoch(model: LightningModule, scheduler: Any, metric: Any) -> None:
    if any(each.scheduler is scheduler and each.interval == "epoch" for each in model.trainer.lr_scheduler_configs):
        type(model).lr_scheduler_step(model, scheduler, metric)
