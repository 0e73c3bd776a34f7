"""Quantization in plain torch. It runs on GPUs, and is the reference for ``kernels/cpu/quantization.py``.

A matrix is split into groups: the whole tensor, rows, columns or blocks. Each group gets a scale s from its amax, the
largest magnitude, and each value v becomes s * round(v / s). An *inner* scale belongs to a block, and is multiplied
back into the elements. An *outer* scale is returned beside the elements, and applied after the matmul. NVFP4 has both.

Two schemes adjust an inner E4M3 scale. *Four-over-six* tries mapping the block's amax both to 6 and to 4, because E2M1
has no value between them. It keeps the scale that gives the smaller squared error. *EDEN* rounds the elements to
nearest, and then corrects the scale so that the result is unbiased on average over random rotations.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from fpharness.numerics.formats import E4M3, FLOAT32, Format
from fpharness.numerics.operands import Operand
from fpharness.numerics.roles import Roles, Scaling
from fpharness.numerics.rounding import FP8_TYPES, Noise, floor_to_power_of_two, round_in_place
from fpharness.numerics.tensors import in_cache

ROTATION_SIGNS = (1, 1, -1, 1, -1, -1, 1, -1, 1, 1, 1, -1, -1, 1, -1, -1)  # random, and any choice would do
EDEN_ROTATION = 128  # the size of the Hadamard transform before EDEN rounding
# Four-over-six chooses 4 only if error(4) < TIE_MARGIN * error(6). So a tie always goes to 6, whatever the order in
# which the errors were summed.
TIE_MARGIN = 1 - 2.0**-18

Method = Literal["nearest", "stochastic", "four over six", "eden"]


@dataclass(frozen=True)
class Quantizer:
    """How to quantize one operand. The CPU kernel is compiled once for each distinct value."""

    element: Format
    scaling: Scaling
    by_row: bool = False  # give each row its own outer scale
    square: bool = False  # make the blocks square
    axis: int = 1  # the axis that the matmul sums over, along which the groups lie
    rounding: Method = "nearest"
    dtype: torch.dtype = torch.bfloat16  # holds the elements

    @classmethod
    def of(cls, roles: Roles, role: str, axis: int = 1) -> "Quantizer":
        assert roles.scaling is not None
        in_backward = role == "gradients" or axis == 0
        is_eden = in_backward and roles.rounding == "eden"
        square = role == "weights" and roles.square_weights and not is_eden
        rounding: Method = "nearest"
        if is_eden or role == "gradients":
            rounding = roles.rounding
        elif roles.four_over_six and (square or not in_backward):
            rounding = "four over six"
        by_row = role == "inputs" and roles.by_row
        return cls(getattr(roles, role), roles.scaling, by_row, square, axis, rounding, getattr(torch, roles.dtype))

    @property
    def largest_inner_scale(self) -> float:
        """The E4M3 scale of the block with the largest amax. Four-over-six and EDEN need headroom to raise a scale."""
        return 256.0 if self.rounding in ("four over six", "eden") else E4M3.largest

    @property
    def block(self) -> tuple[int, int] | None:
        """Return a block's rows and columns, or None if the groups have no fixed size."""
        if not isinstance(size := self.scaling.group, int):
            return None
        return size if self.square or not self.axis else 1, size if self.square or self.axis else 1

    @property
    def has_global_scale(self) -> bool:
        return not self.by_row and (self.scaling.group == "tensor" or self.scaling.rule == "e4m3")

    @property
    def has_scales(self) -> bool:
        """Return True if there are outer scales."""
        return self.block is None or self.scaling.rule == "e4m3"


def _padded(values: Tensor, rows: int, columns: int) -> Tensor:
    """Pad with zeros to a multiple of ``rows`` by ``columns``."""
    padding = (0, -values.shape[1] % columns, 0, -values.shape[0] % rows)
    return F.pad(values, padding) if any(padding) else values


def _amaxes(groups: Tensor) -> Tensor:
    """Return each group's amax. The infinity norm needs only one pass, but it is slow on a CPU."""
    if groups.is_cuda:
        return torch.linalg.vector_norm(groups, torch.inf, (1, 3), keepdim=True).float()
    if groups.shape[::2] == (1, 1):
        low, high = groups.aminmax()
        return torch.maximum(high, -low).float().view(1, 1, 1, 1)
    return torch.maximum(groups.amax((1, 3), keepdim=True), -groups.amin((1, 3), keepdim=True)).float()


def _scales(amaxes: Tensor, element: Format, scaling: Scaling) -> Tensor:
    """Return each group's scale. It is positive even if the amax is zero, and infinite if the amax is."""
    scales = amaxes / element.largest
    if scaling.rule == "power of two":
        lower = floor_to_power_of_two(scales)
        scales = torch.where(lower < scales, 2 * lower, lower)
    elif scaling.rule == "ocp":
        scales = floor_to_power_of_two(amaxes) / 2.0**element.largest_exponent
    return scales.clamp(min=FLOAT32.smallest_normal)


def _in_e4m3(scales: Tensor, noise: Noise | None = None) -> Tensor:
    return round_in_place(scales.clamp(min=E4M3.smallest_normal), E4M3, noise)


def _four_or_six(groups: Tensor, exact: Tensor, outer: Tensor, element: Format) -> Tensor:
    """Return each block's better E4M3 scale. ``exact`` is the unrounded one that maps its amax to 6."""

    def squared_error(inner: Tensor) -> Tensor:
        steps = groups / (inner * outer).clamp(min=FLOAT32.smallest_normal)
        return round_in_place(steps.clone(), element).sub_(steps).square_().sum((1, 3), keepdim=True) * (inner * inner)

    six, four = _in_e4m3(exact), _in_e4m3(exact * 1.5)
    return torch.where(squared_error(four) < squared_error(six) * TIE_MARGIN, four, six)


def _eden_correction(steps: Tensor, element: Format) -> Tensor:
    """Return ‖x‖² / ⟨x, q⟩ for each block x and its rounded values q. Return 1 for a block whose q is all zeros."""
    overlap = round_in_place(steps.clone(), element).mul_(steps).sum((1, 3), keepdim=True)
    return torch.where(overlap > 0, steps.square_().sum((1, 3), keepdim=True) / overlap, 1)


def scaled(
    values: Tensor,
    spec: Quantizer,
    amax: Tensor | None = None,
    noise: Noise | None = None,
    saturated: list[Tensor] | None = None,
    in_fp32: bool = False,
) -> Operand:
    """Quantize the matrix ``values``. Infinities come out as NaN.

    ``amax`` replaces the measured one. ``noise`` makes the rounding of the elements stochastic, except under EDEN,
    where it applies to the scales instead. ``saturated`` collects counts of clipped values. ``in_fp32`` leaves the
    elements in FP32, for a device that would only upcast them again.
    """
    (height, width), element, scaling = values.shape, spec.element, spec.scaling
    if scaling.group == "tensor":
        rows, columns = 1 if spec.by_row else height, width
    else:
        rows, columns = spec.block or ((1, width) if spec.axis else (height, 1))
    padded = _padded(values.float() if values.element_size() > 4 else values, rows, columns).contiguous()
    groups = padded.view(len(padded) // rows, rows, padded.shape[1] // columns, columns)  # a group spans axes 1 and 3
    amaxes = _amaxes(groups) if amax is None else amax.view(1, 1, 1, 1)
    scales = _scales(amaxes, element, scaling)
    inner, outer = (scales, None) if spec.block else (None, scales)
    if scaling.rule == "e4m3":  # the outer scale brings the blocks' scales into E4M3's range
        largest_scales = amaxes.amax((1, 2, 3) if spec.by_row else (0, 1, 2, 3), keepdim=True) / element.largest
        outer = (largest_scales / spec.largest_inner_scale).clamp(min=FLOAT32.smallest_normal / E4M3.smallest_normal)
        exact = amaxes / element.largest / outer
        inner = _four_or_six(groups, exact, outer, element) if spec.rounding == "four over six" else _in_e4m3(exact)
        scales = (inner * outer).clamp(min=FLOAT32.smallest_normal)
        if spec.rounding == "eden":
            inner, noise = _in_e4m3(inner * _eden_correction(groups / scales, element), noise), None
    in_range = scaling.rule in ("exact", "power of two") and amax is None
    # On a GPU, a cast to FP8 does the rounding, and the tensor cores take its result directly.
    by_cast = element in FP8_TYPES and inner is None and noise is None and values.is_cuda and not is_compiling()
    dtype = FP8_TYPES[element] if by_cast else torch.float32 if in_fp32 else spec.dtype
    elements = scales.new_empty(groups.shape, dtype=dtype)
    parts = [groups, elements, scales, *([] if inner is None else [inner])]
    if len(groups) == 1:  # drop the first axis, so that the work can still be split by rows
        parts = [groups[0], elements[0], *(part[0].expand(rows, -1, -1) for part in parts[2:])]
    for part, result, divisors, *factors in in_cache(*parts) if noise is None else [parts]:
        work = result if in_fp32 else divisors.new_empty(part.shape)  # autograd's zero tensor is read-only
        work = work.copy_(part).div_(divisors) if values.is_cpu else torch.div(part, divisors, out=work)
        if saturated is not None:
            saturated.append((work.abs() > element.largest * (1 + 2**-20)).sum())
        if not by_cast:
            round_in_place(work, element, noise, in_range)
        elif not in_range:
            work.clamp_(-element.largest, element.largest)
        if spec.dtype == torch.int8:
            work.nan_to_num_(0)  # the scale is still not finite, so the overflow is not lost
        result.copy_(work.mul_(*factors) if factors else work)
    return Operand(
        elements.view(padded.shape)[:height, :width],
        None if outer is None else outer[:, 0, :, 0],
        element if inner is None else None,
    )


def rotate(values: Tensor, signs: Tensor) -> Tensor:
    """Multiply each group of ``len(signs)`` rows by those signs and a Hadamard matrix. Zeros fill the last group.

    This spreads an outlier over its block. The transform is orthogonal, so ``rotate(a).T @ rotate(b)`` is ``a.T @ b``.
    """
    size = len(signs)
    factors = (signs[:, None] * size**-0.5).to(values.device, non_blocking=True)
    rows = _padded(values.float(), size, 1).unflatten(0, (-1, size)) * factors
    for power in range(size.bit_length() - 1):
        first, second = rows.reshape(-1, 2, 2**power, values.shape[1]).unbind(1)
        rows = torch.stack([first + second, first - second], 1)
    return rows.flatten(0, 2)
