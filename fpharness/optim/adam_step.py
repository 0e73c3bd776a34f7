"""One step of Adam: read the weights and the moments, update them in FP32, and store each in its own format.

A fused kernel does this on the CPU. Elsewhere, similar tensors are concatenated into buckets and stepped together.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.backends.hardware import is_accelerator
from fpharness.kernels.cpu import adam as kernel
from fpharness.kernels.cpu.adam import Coefficients
from fpharness.kernels.cpu.availability import fusable
from fpharness.numerics.moments import BLOCK, FULL, MomentFormat, Stored, decode, encode
from fpharness.numerics.rounding import round_stochastically
from fpharness.numerics.tensors import local, upcast
from fpharness.optim.adam_state import dtype_for, stored_in, without_moments, zeros
from fpharness.torch_compat import foreach_copy_

# The number of values in a bucket. On a CPU it should fit the cache. On a GPU, fewer kernel launches matter more.
CPU_BUCKET, ACCELERATOR_BUCKET = 2**18, 2**24


@dataclass
class Job:
    """The inputs of one parameter's step."""

    index: int
    group: dict[str, Any]
    param: Tensor
    gradient: Tensor
    factor: float  # multiplying by this unscales and clips the gradient
    format: MomentFormat  # the format of the moments after the step
    state: dict[str, Any]
    # For FP16 moments, the scale and its growth counter, which half_moments.py chooses.
    scaling: dict[str, Any] = field(default_factory=dict)


class _Span(NamedTuple):
    """A contiguous parameter, or a slice of a flattened parameter, with its gradient and moments."""

    weight: Tensor
    gradient: Tensor
    before: Stored
    after: Stored  # this aliases ``before``, unless the step changes the moments' format
    rule: Coefficients
    seed: int

    def flat(self) -> "_Span":
        before, after = (
            stored._replace(first=stored.first.reshape(-1), second=stored.second.reshape(-1))
            for stored in (self.before, self.after)
        )
        return _Span(self.weight.detach().view(-1), self.gradient.reshape(-1), before, after, self.rule, self.seed)

    def part(self, start: int, size: int) -> "_Span":
        values, scales = slice(start, start + size), slice(2 * start // BLOCK, 2 * (start + size) // BLOCK)
        before, after = (
            stored._replace(first=stored.first[values], second=stored.second[scales if stored.format.bits else values])
            for stored in (self.before, self.after)
        )
        seed = hash((self.seed, start)) if start else self.seed
        return _Span(self.weight[values], self.gradient[values], before, after, self.rule, seed)

    @property
    def keys(self) -> Tensor:
        """Three random keys for stochastic rounding, one each for the weight, m and v."""
        return torch.tensor([[hash((self.seed, draw))] for draw in range(3)], device="cpu").view(torch.int32)


def _coefficients(job: Job, step: int) -> Coefficients:
    group, (beta1, beta2) = job.group, map(float, job.group["betas"])
    lr, decay, decoupled = float(group["lr"]), float(group["weight_decay"]), group["decoupled_weight_decay"]
    m_bias, v_bias = (1 - beta1**step, 1 - beta2**step) if group["bias_correction"] else (1.0, 1.0)
    return Coefficients(
        factor=job.factor,
        shrink=1 - lr * decay if decay and decoupled else None,
        decay=decay if decay and not decoupled else None,
        m_rate=1 - beta1,
        beta2=beta2,
        v_rate=1 - beta2,
        v_bias=v_bias,
        eps=float(group["eps"]),
        eps_inside_sqrt=bool(group["eps_inside_sqrt"]),
        step_size=lr / m_bias,
    )


def _adam_update(weight: Tensor, gradient: Tensor, m: Tensor, v: Tensor, rule: Coefficients) -> None:
    """Update the full-precision ``weight``, ``m`` and ``v`` in place."""
    gradient = gradient * rule.factor
    if rule.shrink is not None:
        weight.mul_(rule.shrink)
    if rule.decay is not None:
        gradient.add_(weight, alpha=rule.decay)
    m.lerp_(gradient, rule.m_rate)
    v.mul_(rule.beta2).addcmul_(gradient, gradient, value=rule.v_rate)
    if rule.eps_inside_sqrt:
        denominator = (v / rule.v_bias).add_(rule.eps).sqrt_()
    else:
        denominator = v.sqrt().div_(math.sqrt(rule.v_bias)).add_(rule.eps)
    weight.addcdiv_(m, denominator, value=-rule.step_size)


def _concatenate(tensors: Sequence[Tensor], multiple: int) -> Tensor:
    """Concatenate the tensors, each padded with zeros to a multiple of ``multiple``."""
    if len(tensors) == 1 and not len(tensors[0]) % multiple:
        return tensors[0]
    padding = tensors[0].new_zeros(multiple)
    return torch.cat([part for tensor in tensors for part in (tensor, padding[: -len(tensor) % multiple])])


def _scatter(whole: Tensor, tensors: Sequence[Tensor], multiple: int) -> None:
    """Copy the result of ``_concatenate`` back into the tensors."""
    if whole is not tensors[0]:
        sizes = [size for tensor in tensors for size in (len(tensor), -len(tensor) % multiple)]
        foreach_copy_(list(tensors), list(whole.split(sizes)[::2]))


def _step_together(spans: Sequence[_Span]) -> None:
    """Step one bucket in plain torch. This is also the reference for the CPU kernel."""
    weights, gradients, before, after, (rule, *_), _ = zip(*spans, strict=True)
    keys, target = spans[0].keys, after[0].format
    moments = before[0]._replace(
        first=_concatenate([stored.first for stored in before], BLOCK),
        second=_concatenate([stored.second for stored in before], 1 if before[0].format.bits else BLOCK),
    )
    weight = upcast(_concatenate(weights, BLOCK))
    m, v = (moment.to(weight.dtype) for moment in decode(moments))
    _adam_update(weight, upcast(_concatenate(gradients, BLOCK)), m, v, rule)
    half = weight.dtype != weights[0].dtype
    _scatter(round_stochastically(weight, weights[0].dtype, keys[0]) if half else weight, weights, BLOCK)
    first, second = encode(m, v, target, after[0].scale, keys[1:].unbind())
    _scatter(first, [stored.first for stored in after], BLOCK)
    _scatter(second, [stored.second for stored in after], 1 if target.bits else BLOCK)


def _buckets(spans: Iterable[_Span]) -> Iterator[list[_Span]]:
    """Group the spans that can step together. The limit on a bucket's size bounds the memory of its FP32 copies."""
    open_buckets: dict[Any, tuple[list[_Span], int]] = {}
    for span in spans:
        limit = ACCELERATOR_BUCKET if is_accelerator(span.weight.device) else CPU_BUCKET
        formats = [(stored.format, stored.first.dtype, stored.scale) for stored in (span.before, span.after)]
        kind = span.rule, span.weight.device, span.weight.dtype, span.gradient.dtype, *formats
        for start in range(0, len(span.weight), limit):
            part = span.part(start, limit) if len(span.weight) > limit else span
            bucket, size = open_buckets.get(kind, ([], 0))
            if size + len(part.weight) > limit:
                yield bucket
                bucket, size = [], 0
            bucket.append(part)
            open_buckets[kind] = bucket, size + len(part.weight)
    yield from (bucket for bucket, _ in open_buckets.values())


def _local(stored: Stored) -> Stored:
    return Stored(stored.format, local(stored.first), local(stored.second), stored.scale)


def _prepare(job: Job) -> _Span:
    """Increment the step count, allocate the new moments in the job's state, and return the job's span."""
    done: Any = job.state.get("step", 0)
    step, before = int(done.tolist() if hasattr(done, "tolist") else done) + 1, stored_in(job.state)
    same_format = before and before.format is job.format and before.first.dtype == dtype_for(job.format, job.param)
    after = before if before and same_format and before.first.is_contiguous() else zeros(job.format, job.param)
    after = after._replace(scale=job.scaling.get("moment_scale", 1.0))
    kept = without_moments(job.state) | {"step": torch.tensor(float(step), device="cpu")} | job.scaling
    job.state.clear()
    job.state.update(kept | dict(zip(job.format.keys, (after.first, after.second), strict=True)))
    weight, gradient = local(job.param).contiguous(), local(job.gradient)
    seed = hash((job.group["seed"], job.index, step))
    return _Span(weight, gradient, _local(before or after), _local(after), _coefficients(job, step), seed)


def step_all(jobs: Sequence[Job]) -> None:
    spans, unfused = [_prepare(job) for job in jobs], []
    for span in spans:
        if fusable(span.weight, span.gradient):
            rounds = span.weight.dtype != torch.float32 or span.after.format is not FULL
            kernel.step(span.weight, span.gradient, span.before, span.after, span.rule, span.keys if rounds else None)
        else:
            unfused.append(span.flat())
    for bucket in _buckets(unfused):
        _step_together(bucket)
    for job, span in zip(jobs, spans, strict=True):
        if not (weight := local(job.param)).is_contiguous():  # then the step updated a contiguous copy
            weight.copy_(span.weight.view(weight.shape))
