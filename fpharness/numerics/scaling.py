"""Scaling a matrix in groups, and rounding it to a narrow format. A value v becomes s * round(v / s)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from fpharness.numerics.formats import E4M3, FLOAT32, INT8, Format
from fpharness.numerics.modes import Scaling
from fpharness.numerics.operands import Operand
from fpharness.numerics.rounding import FP8_TYPES, Noise, power_at_most, round_in_place
from fpharness.numerics.tensors import in_cache

ROTATION_SIGNS = (1, 1, -1, 1, -1, -1, 1, -1, 1, 1, 1, -1, -1, 1, -1, -1)  # drawn once: any choice serves


def carrier_of(element: Format, scaling: Scaling) -> torch.dtype:
    return torch.int8 if element == INT8 and not isinstance(scaling.group, int) else torch.bfloat16


def _power_at_least(values: Tensor) -> Tensor:
    lower = power_at_most(values)
    return torch.where(lower < values, 2 * lower, lower)


def _padded(values: Tensor, rows: int, columns: int) -> Tensor:
    """With zeros, to whole groups."""
    more = (0, -values.shape[1] % columns, 0, -values.shape[0] % rows)
    return F.pad(values, more) if any(more) else values


def _peaks(groups: Tensor) -> Tensor:
    """A GPU finds them in one pass, which is slow on a CPU."""
    if groups.is_cuda:
        return torch.linalg.vector_norm(groups, torch.inf, (1, 3), keepdim=True).float()
    if groups.shape[::2] == (1, 1):
        least, most = groups.aminmax()
        return torch.maximum(most, -least).float().view(1, 1, 1, 1)
    return torch.maximum(groups.amax((1, 3), keepdim=True), -groups.amin((1, 3), keepdim=True)).float()


def _scales(peaks: Tensor, element: Format, scaling: Scaling) -> Tensor:
    """From each group's largest magnitude. Zeros get a scale above zero, and an infinity an infinite one."""
    scales = peaks / element.largest
    if scaling.rule == "power of two":
        scales = _power_at_least(scales)
    elif scaling.rule == "ocp":
        scales = power_at_most(peaks) / 2.0**element.largest_exponent
    return scales.clamp(min=FLOAT32.smallest_normal)


def _outer_scales(largest_scales: Tensor) -> Tensor:
    """Under which the groups' own scales fit E4M3."""
    return (largest_scales / E4M3.largest).clamp(min=FLOAT32.smallest_normal / E4M3.smallest_normal)


def scaled(
    values: Tensor,
    element: Format,
    scaling: Scaling,
    axis: int,
    *,
    square: bool = False,
    by_row: bool = False,
    amax: Tensor | None = None,
    noise: Noise | None = None,
    saturated: list[Tensor] | None = None,
    widened: bool = False,
) -> Operand:
    """The matrix ``values``, rounded in groups along ``axis``. What is not finite comes out as NaN.

    With ``square``, a group spans both axes. With ``by_row``, no scale spans two rows. ``amax`` stands in for
    the largest magnitude. ``noise`` makes the rounding stochastic, and ``saturated`` gets counts of clipped values.
    ``widened`` leaves the elements in FP32, for a device that would only widen them again.
    """
    height, width = values.shape
    if scaling.group == "tensor":
        rows, columns = 1 if by_row else height, width
    else:
        size = values.shape[axis] if scaling.group == "axis" else scaling.group
        rows, columns = size if square or axis == 0 else 1, size if square or axis == 1 else 1
    whole = _padded(values.float() if values.element_size() > 4 else values, rows, columns).contiguous()
    groups = whole.view(len(whole) // rows, rows, whole.shape[1] // columns, columns)
    peaks = _peaks(groups) if amax is None else amax.view(1, 1, 1, 1)
    scales = _scales(peaks, element, scaling)
    inner, outer = (scales, None) if isinstance(scaling.group, int) else (None, scales)
    if scaling.rule == "e4m3":
        outer = _outer_scales(peaks.amax((1, 2, 3) if by_row else (0, 1, 2, 3), keepdim=True) / element.largest)
        inner = round_in_place((peaks / element.largest / outer).clamp_(min=E4M3.smallest_normal), E4M3)
        scales = (inner * outer).clamp(min=FLOAT32.smallest_normal)
    in_range = scaling.rule in ("exact", "power of two") and amax is None
    # A GPU's cast rounds, and its units take the result as it is.
    by_cast = element in FP8_TYPES and inner is None and noise is None and values.is_cuda and not is_compiling()
    carrier = FP8_TYPES[element] if by_cast else torch.float32 if widened else carrier_of(element, scaling)
    elements = scales.new_empty(groups.shape, dtype=carrier)
    parts = [groups, elements, scales, *([] if inner is None else [inner])]
    if len(groups) == 1:  # so that it can be split between its rows
        parts = [groups[0], elements[0], *(part[0].expand(rows, -1, -1) for part in parts[2:])]
    for part, result, divisors, *factors in in_cache(*parts) if noise is None else [parts]:
        own = result if widened else divisors.new_empty(part.shape)  # autograd's zero tensor is read-only
        own = own.copy_(part).div_(divisors) if values.is_cpu else torch.div(part, divisors, out=own)
        if saturated is not None:
            saturated.append((own.abs() > element.largest * (1 + 2**-20)).sum())
        if not by_cast:
            round_in_place(own, element, noise, in_range)
        elif not in_range:
            own.clamp_(-element.largest, element.largest)
        if carrier_of(element, scaling) == torch.int8:
            own.nan_to_num_(0)  # the scale still says so
        result.copy_(own.mul_(*factors) if factors else own)
    return Operand(
        elements.view(whole.shape)[:height, :width],
        None if outer is None else outer[:, 0, :, 0],
        element if inner is None else None,
    )


def narrow(values: Tensor, element: Format, scaling: Scaling, axis: int, **options: Any) -> Tensor:
    """The FP32 values of ``scaled``."""
    return scaled(values, element, scaling, axis, **options).values()


def rotate(values: Tensor) -> Tensor:
    """A 16-point Hadamard transform with random signs, down the rows, which it pads to a multiple of 16.

    It spreads a large value over its group. It is orthogonal, so a sum over two rotated operands' rows is unchanged.
    """
    size = len(ROTATION_SIGNS)
    signs = (torch.tensor(ROTATION_SIGNS, device="cpu")[:, None] / size**0.5).to(values.device, non_blocking=True)
    rows = _padded(values.float(), size, 1).unflatten(0, (-1, size)) * signs
    for power in range(size.bit_length() - 1):
        first, second = rows.reshape(-1, 2, 2**power, values.shape[1]).unbind(1)
        rows = torch.stack([first + second, first - second], 1)
    return rows.flatten(0, 2)
