"""What a plan does to a trained model's predictions and gradients, against FP32 on the same batches."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fpharness.advice.layers import multiplications
from fpharness.analysis.cost_model import Sensitivity
from fpharness.data.batches import Batch
from fpharness.kernels.context import context_with
from fpharness.models.base import TranslationModel
from fpharness.numerics.modes import FP32, MODES
from fpharness.numerics.plans import Plan
from fpharness.numerics.rounding import RoundingGenerator
from fpharness.numerics.tensors import device_of
from fpharness.precision.diagnostics.probe import Probe
from fpharness.precision.forward import Passes
from fpharness.precision.planning import modes_by_module
from fpharness.training.feed import seed_generators

_COORDINATES = 2**20  # of the gradient that are kept, so that memory does not grow with the model
_NEW_GRADIENTS = 0.02  # their part in the second moment, which may be zero for a rare token
_LEAST_MOMENT = 1e-8  # of the mean one


@contextmanager
def _following(model: TranslationModel, plan: Plan) -> Iterator[Passes]:
    """The weights stay in FP32, as they do in every narrow mode."""
    passes = Passes(model, plan, modes_by_module(model, plan), fp32_outputs=True)
    try:
        with context_with(generator=RoundingGenerator(), rounded_weights={}):
            yield passes
    finally:
        passes.remove()


def narrowed_work(model: TranslationModel, sentences: Sequence[Batch]) -> dict[str, float]:
    """The multiplications for a target token in each layer that a narrow mode changes. Single pairs have no padding."""
    device, probe = device_of(model), Probe()

    def run() -> int:
        for batch in sentences:
            model(*batch.on(device))
        return sum(len(batch.positions) for batch in sentences)

    with torch.no_grad():
        with _following(model.eval(), Plan(MODES["mxfp8"])), probe.watching(model):
            model(*sentences[0].on(device))
        return multiplications(model, [name for name, layer in probe.layers().items() if layer.rounding], run)


class SensitivityMeter:
    """Measures plans on two or more ``batches``. ``moments`` are Adam's second ones by parameter, if there are any."""

    def __init__(
        self, model: TranslationModel, batches: Sequence[Batch], smoothing: float, moments: Mapping[str, Tensor]
    ) -> None:
        self._model, self._smoothing, self._device = model, smoothing, device_of(model)
        self._batches = [batch.on(self._device) for batch in batches]
        self._params = {name: param for name, param in model.named_parameters() if param.requires_grad}
        share = min(1.0, _COORDINATES / sum(param.numel() for param in self._params.values()))
        generator = torch.Generator().manual_seed(0)
        self._kept = [
            torch.randint(size, (round(share * size),), generator=generator) if share < 1 else torch.arange(size)
            for size in (param.numel() for param in self._params.values())
        ]
        with _following(model, Plan(FP32)) as passes:
            self._gradients, self._log_p = self._gradients_in(passes), list(self._predictions_in(passes))
        squares = self._gradients.square().mean(0)
        weights = torch.ones_like(squares)
        if moments:
            stored = self._sampled([moments.get(name, torch.zeros_like(p)) for name, p in self._params.items()])
            second = stored / stored.mean() + _NEW_GRADIENTS * squares / squares.mean()
            weights = (second + _LEAST_MOMENT).rsqrt()
        self._weights = weights / (weights @ squares)

    @property
    def sound(self) -> bool:
        """Whether FP32's own gradients are finite, and not all zero."""
        return bool(self._weights.isfinite().all())

    def _sampled(self, tensors: Sequence[Tensor]) -> Tensor:
        parts = (tensor.to_dense().flatten()[kept].cpu() for tensor, kept in zip(tensors, self._kept, strict=True))
        return torch.cat(list(parts)).double()

    def _gradients_in(self, passes: Passes) -> Tensor:
        """[batch, coordinate], with the same dropout in every plan. Each has about the same norm."""
        model, rows = self._model.train(), []
        buffers = {buffer: buffer.clone() for buffer in model.buffers()}
        for seed, (source, target, positions) in enumerate(self._batches):
            seed_generators(seed, self._device)
            likelihood, uniform = model(source, target, positions)
            loss = torch.lerp(likelihood, uniform, self._smoothing) / math.sqrt(len(positions))
            with passes.backward():
                rows.append(self._sampled(torch.autograd.grad(loss, [*self._params.values()], materialize_grads=True)))
        for buffer, value in buffers.items():  # running statistics
            buffer.copy_(value)
        return torch.stack(rows)

    @torch.no_grad()
    def _predictions_in(self, passes: Passes) -> Iterator[Tensor]:
        model = self._model.eval()
        for source, target, positions in self._batches:
            with passes.forward():
                states = model.decode(model.encode(source), source, target[:, :-1])
                logits = model.classifier(states.flatten(0, 1).index_select(0, positions))
            yield logits.float().log_softmax(1).clamp_(min=-1e4)  # a model may rule tokens out

    def measure(self, plan: Plan) -> Sensitivity:
        with _following(self._model, plan) as passes:
            errors = self._gradients_in(passes) - self._gradients
            # Unlike a difference of losses, this has no term that depends on the luck of the labels.
            pairs = zip(self._log_p, self._predictions_in(passes), strict=True)
            divergence = sum(float((exact - found).mul_(exact.exp()).sum()) for exact, found in pairs)
        # Products of two batches' errors have the squared bias as their mean, times the roots of their token counts.
        tokens, squares = [len(log_p) for log_p in self._log_p], errors.square().sum(0)
        shared = (errors.sum(0).square() - squares) / (sum(map(math.sqrt, tokens)) ** 2 - sum(tokens))
        return Sensitivity(
            max(divergence / sum(tokens), 0.0),  # a NaN stays
            float(self._weights @ squares) / len(tokens),
            max(float(self._weights @ shared), 0.0),
        )
