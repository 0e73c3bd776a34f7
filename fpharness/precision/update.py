"""The one update procedure: scale, backpropagate, gather, agree across ranks, unscale, clip, then apply or skip."""

import copy
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fpharness.errors import DivergenceError, MinGradScaleError, NaNError, abridge
from fpharness.numerics.modes import MODES, Mode
from fpharness.numerics.tensors import widen
from fpharness.optim.adam import Adam
from fpharness.optim.balancer import GradBalancer
from fpharness.optim.lamb import LAMB
from fpharness.optim.sam import SAM
from fpharness.precision.allocator import keep_freed_memory
from fpharness.precision.diagnosis import Diagnosis, diagnose
from fpharness.precision.forward import PrecisionForward, check_device, computing_in, device_of, kernels_for
from fpharness.precision.gradients import Accumulator, Evaluation
from fpharness.precision.scaler import LossScaler
from fpharness.precision.weights import Weights

log = logging.getLogger("fpharness")

MAX_SKIPS_IN_A_ROW = 50

Losses = Tensor | Mapping[str, Tensor]
Closure = Callable[[], Losses]


@dataclass(frozen=True)
class StepResult:
    """What one call did. After ``update=False``, it is neither ``applied`` nor ``skipped``."""

    loss_scale: float
    new_scale: float
    applied: bool = False
    skipped: bool = False
    reason: str | None = None  # "loss" or "gradient"
    parameters: list[str] = field(default_factory=list)  # those whose gradients overflowed
    grad_norm: float | None = None  # unscaled, before clipping
    loss: float | None = None  # summed over micro-batches, averaged over ranks
    loss_norms: dict[str, float] = field(default_factory=dict)  # each named loss's gradient norm, under a balancer


class _SearchOverflowError(Exception):
    """Carries an overflow out of LBFGS's line search."""

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation


def total_of(loss: Losses) -> Tensor:
    """The loss, or the sum of the named losses, in at least FP32."""
    parts = list(loss.values()) if isinstance(loss, Mapping) else [loss]
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        raise TypeError(f"The loss must be a tensor or a mapping of named tensors, not {loss!r}")
    return sum(map(widen, parts[1:]), widen(parts[0]))


class Wrapper:
    """Owns a model's precision. The modes differ only in where the weights live and how the forward pass runs."""

    def __init__(
        self,
        model: nn.Module,
        mode: Mode,
        grad_clip: float | None,
        scaler: LossScaler,
        *,
        norm_type: float = 2.0,
        balancer: GradBalancer | None = None,
        fp32_outputs: bool = True,
        process_group: Any = None,
        tied: Collection[str] = (),
    ) -> None:
        self.grad_clip = grad_clip
        if not norm_type >= 1:
            raise ValueError(f"norm_type must be at least 1, not {norm_type}")
        if any(isinstance(module, nn.DataParallel) for module in model.modules()):
            raise ValueError("nn.DataParallel is not supported: use one process for each GPU, and process_group=")
        self._ddp = next((module for module in model.modules() if isinstance(module, DistributedDataParallel)), None)
        if self._ddp is not None:
            if len(list(self._ddp.parameters())) != len(list(model.parameters())):
                raise ValueError("DistributedDataParallel must hold the whole model")
            # Its buckets have the type that the weights had. We reduce in its place: once per update, in FP32.
            self._ddp.require_backward_grad_sync = False
            process_group, model = process_group or self._ddp.process_group, self._ddp.module
        names = dict(model.named_parameters())
        if not names:
            raise ValueError("The model has no parameters")
        if unknown := [name for name in tied if name not in names]:
            raise ValueError(f"tied names {abridge(unknown)}, which the model does not have")
        check_device(mode, device_of(model))
        if device_of(model).type == "cpu":
            keep_freed_memory()
        self.model = model
        self._mode, self._scaler, self._balancer, self._norm_type = mode, scaler, balancer, float(norm_type)
        self._weights = Weights(model, mode)
        self._forward = PrecisionForward(model, mode, fp32_outputs)
        self._accumulator = Accumulator(self._weights.working, self._weights.masters, process_group, tied)
        self._closures: list[Closure | None] = []  # one for each micro-batch; None where we were given a value
        self._skips_in_a_row = 0

    def step(
        self, loss: Losses | Closure, optimizer: Optimizer, scheduler: Any = None, update: bool = True
    ) -> StepResult:
        """Backpropagate ``loss``, then apply the update or skip it. With ``update=False``, only accumulate."""
        self._check(optimizer, scheduler)
        if not callable(loss) and isinstance(optimizer, SAM | LBFGS):
            raise TypeError(f"{type(optimizer).__name__} evaluates the loss again: pass a function that computes it")
        try:
            self._backward(loss)
        except BaseException:
            self.zero_grad()  # part of a backward pass cannot be taken out of the sum again
            raise
        if callable(loss):
            self._closures[-1] = loss
        return self.update(optimizer, scheduler) if update else StepResult(self.loss_scale, self.loss_scale)

    def scale(self, loss: Losses) -> Tensor:
        """The loss times the scale, in FP32, for a caller who runs the backward pass and then calls ``update``."""
        if self._balancer is not None and isinstance(loss, Mapping):
            raise TypeError("A balancer needs each loss's gradient on its own: pass named losses to step, not to scale")
        total = total_of(loss)
        self._accumulator.set_aside()
        self._accumulator.note_loss(total)
        self._closures.append(None)
        return total * self.loss_scale

    def update(self, optimizer: Optimizer, scheduler: Any = None) -> StepResult:
        """Apply the gradients gathered since the last update, or skip them if anything overflowed on any rank."""
        self._check(optimizer, scheduler)
        closures, self._closures = self._closures, []
        first = last = self._settle()
        if not first.gradients and self._accumulator.ranks.size == 1:
            log.warning("This update has no gradients. One call of update uses up all that were gathered.")
        if self._ddp is not None:
            self._ddp.require_forward_param_sync = True  # it goes on sharing buffers
        if first.finite and isinstance(optimizer, SAM) and optimizer._due():
            last = self._evaluate_uphill(optimizer, first, closures)
        if last.finite and isinstance(optimizer, LBFGS):
            last = self._search(optimizer, first, closures)
        elif last.finite:
            self._apply(optimizer, last)
        if last.finite:
            if scheduler is not None:
                scheduler.step()
            self._weights.refresh()
        self._weights.guard_statistics()
        return self._conclude(first, last)

    def _check(self, optimizer: Optimizer, scheduler: Any) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise ValueError("ReduceLROnPlateau needs a metric: step it yourself after validation, and pass None here")
        base = optimizer.base_optimizer if isinstance(optimizer, SAM) else optimizer
        if isinstance(base, LBFGS) and (self._mode.scaled or base is not optimizer):
            raise ValueError("LBFGS cannot skip a step of its search, so it works with neither loss scaling nor SAM")
        if self._mode.masterless and not isinstance(base, Adam):
            raise ValueError(
                f"{self._mode.name} has no master weights, and {type(base).__name__} would compute in half "
                "precision. Use fpharness.Adam, or the mode fp16."
            )
        self._weights.check_not_replaced()
        masters, working = set(self._weights.masters.values()), set(self._weights.working.values())
        known = set(self._accumulator.params.values())
        for g, group in enumerate(optimizer.param_groups):
            for i, param in enumerate(group["params"]):
                if param in working and param not in masters:
                    raise ValueError("The optimizer holds the half weights: build it on wrapper.parameters()")
                if param not in masters and param not in known:  # such as a criterion's own; its gradient is scaled too
                    self._accumulator.params[f"param_groups[{g}][{i}]"] = param

    def _backward(self, loss: Losses | Closure) -> None:
        if callable(loss):
            with torch.enable_grad():
                loss = loss()
        if self._balancer is None or not isinstance(loss, Mapping):
            self._backpropagate(self.scale(loss))
            return
        self.scale(total_of(loss))
        self._accumulator.set_aside(self._accumulator.params)
        for count, (name, part) in enumerate(loss.items(), 1):
            if part.requires_grad:
                self._backpropagate(widen(part) * self.loss_scale, retain_graph=count < len(loss))
            self._accumulator.set_aside_as(name)

    def _backpropagate(self, scaled: Tensor, retain_graph: bool = False) -> None:
        with kernels_for(self._mode, scaled.device):
            torch.autograd.backward(scaled, retain_graph=retain_graph)

    def _settle(self) -> Evaluation:
        return self._accumulator.settle(self.loss_scale, self._norm_type, self._balancer, self.grad_clip)

    def _evaluate_again(self, closures: list[Closure | None]) -> Evaluation:
        """Evaluate the same batch at the masters' present values. Running statistics count it only once."""
        if None in closures:
            raise TypeError("This optimizer evaluates the loss again: pass step a function for every micro-batch")
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers()}
        self.zero_grad()
        self._weights.refresh()
        try:
            for closure in filter(None, closures):
                self._backward(closure)
            return self._settle()
        finally:
            self.zero_grad()
            for buffer, value in buffers.items():
                buffer.copy_(value)

    def _evaluate_uphill(self, optimizer: SAM, first: Evaluation, closures: list[Closure | None]) -> Evaluation:
        try:
            with optimizer._uphill(self._by_master(first), self._euclidean_norm(first), 1 / self.loss_scale):
                first.gradients.clear()
                return self._evaluate_again(closures)
        finally:
            self._weights.refresh()

    def _search(self, optimizer: LBFGS, first: Evaluation, closures: list[Closure | None]) -> Evaluation:
        """Let LBFGS evaluate as often as it likes, and undo its work if any evaluation overflows."""
        weights, state = self.full_state_dict(), copy.deepcopy(optimizer.state_dict())
        waiting = [first]

        def evaluate() -> float:
            evaluation = waiting.pop() if waiting else self._evaluate_again(closures)
            if not evaluation.finite:
                raise _SearchOverflowError(evaluation)
            self._hand_over(evaluation)
            return evaluation.loss

        try:
            optimizer.step(evaluate)
            return first
        except _SearchOverflowError as overflow:
            self.load_full_state_dict(weights)
            optimizer.load_state_dict(state)
            return overflow.evaluation
        finally:
            self.zero_grad()

    def _by_master(self, evaluation: Evaluation) -> dict[Tensor, Tensor]:
        params = self._accumulator.params | self._weights.masters
        return {params[name]: gradient for name, gradient in evaluation.gradients.items()}

    def _euclidean_norm(self, evaluation: Evaluation) -> float:
        if self._norm_type == 2:
            return evaluation.norm
        return self._accumulator.measure(evaluation.gradients, self.loss_scale, 2).norm

    def _clip_factor(self, evaluation: Evaluation) -> float:
        return min(1.0, self.grad_clip / (evaluation.norm + 1e-6))

    def _hand_over(self, evaluation: Evaluation) -> None:
        """Unscale and clip in one product, and leave the result where the optimizer looks for it."""
        factor = self._clip_factor(evaluation) / self.loss_scale
        gradients = self._by_master(evaluation)
        evaluation.gradients.clear()
        while gradients:  # each half gradient is freed as soon as it is widened
            master, gradient = gradients.popitem()
            master.grad = (widen(gradient).mul_(factor) if factor != 1 else gradient).to(master.dtype)

    def _apply(self, optimizer: Optimizer, evaluation: Evaluation) -> None:
        base = optimizer.base_optimizer if isinstance(optimizer, SAM) else optimizer
        options: dict[str, Any] = {} if base is optimizer else {"_prepared": True}
        if isinstance(base, LAMB):
            options["global_grad_norm"] = self._euclidean_norm(evaluation) * self._clip_factor(evaluation)
        if self._mode.masterless:  # unscaled in half precision, small gradients would vanish after all
            options["_gradients"] = self._by_master(evaluation)
            options["_factor"] = self._clip_factor(evaluation) / self.loss_scale
            for group in base.param_groups:
                group["half_moments"] |= self._mode.half_moments
        else:
            self._hand_over(evaluation)
        try:
            optimizer.step(**options)
        finally:
            self.zero_grad()

    def zero_grad(self) -> None:
        """Forget the update in progress. The optimizer's own ``zero_grad`` does not reach half gradients."""
        self._closures = []
        self._accumulator.clear()

    def _conclude(self, first: Evaluation, last: Evaluation) -> StepResult:
        old = self.loss_scale
        self._scaler.update(overflow=not last.finite)
        self._skips_in_a_row = 0 if last.finite else self._skips_in_a_row + 1
        result = StepResult(
            old, self.loss_scale, True, grad_norm=last.norm, loss=first.loss, loss_norms=last.loss_norms
        )
        if not last.finite:
            reason = "gradient" if math.isfinite(last.loss) else "loss"
            result = replace(result, applied=False, skipped=True, reason=reason, parameters=last.overflowed)
            where = abridge(last.overflowed) or "no parameter"
            log.warning("Skipped a batch at loss scale %g: non-finite %s (%s)", old, reason, where)
        if self.loss_scale != old:
            log.info("Loss scale changed from %g to %g", old, self.loss_scale)
        if result.skipped:
            self._stop_if_hopeless(result)
        return result

    def _stop_if_hopeless(self, skip: StepResult) -> None:
        if broken := self._accumulator.ranks.union(self._weights.non_finite()):
            raise NaNError(f"These weights are infinite or NaN: {abridge(broken)}", broken, skip)
        fault = f"the {skip.reason} is not finite" + (f" ({abridge(skip.parameters)})" if skip.parameters else "")
        if skip.new_scale < min(skip.loss_scale, self._scaler.min_scale):
            message = f"The loss scale fell below its minimum of {self._scaler.min_scale:g}, and {fault}"
            raise MinGradScaleError(message, skip.parameters, skip)
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise DivergenceError(
                f"{self._skips_in_a_row} batches in a row were skipped: {fault}", skip.parameters, skip
            )

    def diagnose(self, closure: Closure, *, loss_scale: float | None = None) -> Diagnosis:
        """Explain an overflow: run ``closure`` in this precision and in FP32, and change nothing.

        Pass a skip's ``loss_scale``, because the present scale has already backed off.
        """
        self._accumulator.set_aside(self._accumulator.params)
        scale = self.loss_scale if loss_scale is None else loss_scale
        return diagnose(self._weights, self._forward, lambda: total_of(closure()), scale)

    def compute(self) -> AbstractContextManager[None]:
        """A context in which the model's other methods, such as a decoder step, run in this precision."""
        return computing_in(self._forward.mode, device_of(self.model))

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(self._weights.trainable_masters().items())

    def parameters(self) -> Iterator[nn.Parameter]:
        """What the optimizer is built on: the masters, where the mode has them."""
        return iter(self._weights.trainable_masters().values())

    @property
    def fp32_params(self) -> list[nn.Parameter]:
        return list(self.parameters())

    @property
    def grad_clip(self) -> float:
        return self._grad_clip

    @grad_clip.setter
    def grad_clip(self, value: float | None) -> None:
        if value is not None and not value > 0:
            raise ValueError(f"grad_clip must be positive, or None for no clipping, not {value}")
        self._grad_clip = math.inf if value is None else float(value)

    @property
    def loss_scale(self) -> float:
        return self._scaler.scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        old, self._scaler.scale = self.loss_scale, value
        if self._closures:
            self._accumulator.rescale(self.loss_scale / old)

    def state_dict(self) -> dict[str, Any]:
        """The scale, its streaks and the masters: with the model's and the optimizer's state, an exact resume."""
        return {**self._scale_state(), "masters": self._weights.separate_masters()}

    def _scale_state(self) -> dict[str, Any]:
        return {
            "scaled": self._mode.scaled,
            "scaler": self._scaler.state_dict(),
            "skips_in_a_row": self._skips_in_a_row,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["masters"]:
            self._weights.load_masters(state["masters"])
        if state["scaled"] == self._mode.scaled:  # FP16's scale means nothing to BF16, nor the reverse
            self._scaler.load_state_dict(state["scaler"])
        self._skips_in_a_row = state["skips_in_a_row"]

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the model's ``state_dict`` in full precision. For a sharded model, every rank must call this."""
        return self._weights.full_state_dict()

    def load_full_state_dict(self, state: Mapping[str, Any]) -> None:
        self._weights.load_full_state_dict(state)

    def initialize_model(self, model: nn.Module) -> None:
        """Take up weights that were just loaded into the model."""
        if self.model not in model.modules():
            raise ValueError("initialize_model takes the model that this wrapper was built on")
        self._weights.check_not_replaced()
        self._weights.take_up()

    def unwrap(self) -> nn.Module:
        """Turn the model back into a plain FP32 one, in place, and return it."""
        self.zero_grad()
        self._forward.remove()
        if self._ddp is not None:
            self._ddp.require_backward_grad_sync = True
        self._weights.unwrap()
        self._accumulator.params |= self._weights.working
        self._mode = self._forward.mode = MODES["fp32"]
        return self.model
