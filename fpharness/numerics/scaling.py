"""Scaling a matrix in groups, and rounding it to a narrow format. A value v becomes s * round(v / s)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.numerics.formats import E4M3, FLOAT32, Format
from fpharness.numerics.modes import Scaling
from fpharness.numerics.rounding import Noise, power_at_most, round_in_place

_ROTATION_SIGNS = (1, 1, -1, 1, -1, -1, 1, -1, 1, 1, 1, -1, -1, 1, -1, -1)  # drawn once: any choice serves


def _power_at_least(values: Tensor) -> Tensor:
    lower = power_at_most(values)
    return torch.where(lower < values, 2 * lower, lower)


def _padded(values: Tensor, rows: int, columns: int) -> Tensor:
    """With zeros, to whole groups."""
    more = (0, -values.shape[1] % columns, 0, -values.shape[0] % rows)
    return F.pad(values, more) if any(more) else values


def _scales(peaks: Tensor, element: Format, scaling: Scaling, by_row: bool) -> Tensor:
    """From each group's largest magnitude. Zeros get a scale above zero, and an infinity an infinite one."""
    scales = peaks / element.largest
    if scaling.rule == "power of two":
        scales = _power_at_least(scales)
    elif scaling.rule == "ocp":
        scales = power_at_most(peaks) / 2.0**element.largest_exponent
    elif scaling.rule == "e4m3":
        outer = (scales.amax((1, 2, 3), keepdim=True) if by_row else scales.amax()) / E4M3.largest
        outer = outer.clamp(min=FLOAT32.smallest_normal / E4M3.smallest_normal)
        scales = round_in_place((scales / outer).clamp_(min=E4M3.smallest_normal), E4M3) * outer
    return scales.clamp(min=FLOAT32.smallest_normal)


def narrow(
    values: Tensor,
    element: Format,
    scaling: Scaling,
    axis: int,
    *,
    square: bool = False,
    by_row: bool = False,
    noise: Noise | None = None,
    saturated: list[Tensor] | None = None,
) -> Tensor:
    """The matrix ``values``, rounded in groups along ``axis``, in FP32. What is not finite comes out as NaN.

    With ``square``, a group spans both axes. With ``by_row``, no scale spans two rows. ``noise`` makes the rounding
    stochastic, and ``saturated`` gets the count of values that were clipped.
    """
    height, width = values.shape
    if scaling.group == "tensor":
        rows, columns = 1 if by_row else height, width
    else:
        size = values.shape[axis] if scaling.group == "axis" else scaling.group
        rows, columns = size if square or axis == 0 else 1, size if square or axis == 1 else 1
    whole = _padded(values.float(), rows, columns).contiguous()
    groups = whole.view(len(whole) // rows, rows, whole.shape[1] // columns, columns)
    scales = _scales(groups.abs().amax((1, 3), keepdim=True), element, scaling, by_row)
    scaled = groups / scales
    if saturated is not None:
        saturated.append((scaled.abs() > element.largest * (1 + 2**-20)).sum())
    return round_in_place(scaled, element, noise).mul_(scales).view(whole.shape)[:height, :width]


def rotate(values: Tensor) -> Tensor:
    """A 16-point Hadamard transform with random signs, down the rows, which it pads to a multiple of 16.

    It spreads a large value over its group. It is orthogonal, so a sum over two rotated operands' rows is unchanged.
    """
    matrix = torch.ones(1, 1, device=values.device)
    while len(matrix) < len(_ROTATION_SIGNS):
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    matrix = matrix * torch.tensor(_ROTATION_SIGNS, device=values.device) / len(matrix) ** 0.5
    return (matrix @ _padded(values.float(), len(matrix), 1).unflatten(0, (-1, len(matrix)))).flatten(0, 1)
