"""Rewrites any contraction of a weight with one other tensor as linear layers, so that it can be quantized.

``matmul``, ``bmm``, ``einsum`` and ``tensordot`` are all reduced to two tensors with einsum labels. Those are reshaped
to [batch, rows, summed] and [batch, columns, summed], and each matrix of the batch becomes one call of ``linear``. A
function here returns None for what it cannot rewrite, such as a diagonal or three operands.
"""

import math
from collections.abc import Sequence
from string import ascii_letters
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.dispatch.kinds import name_of
from fpharness.kernels.dispatch.lineage import is_weight
from fpharness.kernels.matmul import linear
from fpharness.numerics.modes import Mode

_BATCH = "αβγδεζηθικλμ"  # labels for the axes that "..." stands for, counted from the right


class _Factor(NamedTuple):
    values: Tensor
    labels: str  # one for each axis, as in einsum

    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, self.values.shape, strict=True))

    def without_axes_broadcast_to(self, other: "_Factor") -> "_Factor":
        broadcast = [label for label, size in self.sizes().items() if size == 1 != other.sizes().get(label, 1)]
        values = self.values.squeeze([self.labels.index(label) for label in broadcast]) if broadcast else self.values
        return _Factor(values, "".join(label for label in self.labels if label not in broadcast))

    def grouped(self, *groups: list[str]) -> Tensor:
        """Return the values reshaped to one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        return self.values.permute(order).reshape([math.prod(self.sizes()[x] for x in group) for group in groups])


def _contract(first: _Factor, second: _Factor, result: str, mode: Mode) -> Tensor | None:
    inputs, weight = (first, second) if is_weight(second.values) else (second, first)
    if any(len(set(labels)) != len(labels) for labels in (inputs.labels, weight.labels)):  # a diagonal
        return None
    inputs, weight = inputs.without_axes_broadcast_to(weight), weight.without_axes_broadcast_to(inputs)
    shared = [label for label in inputs.labels if label in weight.labels]
    rows, columns = ([label for label in factor.labels if label not in shared] for factor in (inputs, weight))
    batch, summed = [label for label in shared if label in result], [label for label in shared if label not in result]
    sizes, labels = inputs.sizes() | weight.sizes(), [*batch, *rows, *columns]
    if not summed or set(labels) != set(result) or any(sizes[x] != inputs.sizes()[x] for x in shared):
        return None
    pairs = zip(inputs.grouped(batch, rows, summed), weight.grouped(batch, columns, summed), strict=True)
    outputs = torch.stack([linear(matrix_inputs, matrix, None, mode) for matrix_inputs, matrix in pairs])
    return outputs.view([sizes[label] for label in labels]).permute([labels.index(label) for label in result])


def _einsum(equation: str, first: Tensor, second: Tensor, mode: Mode) -> Tensor | None:
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    factors, batch_dims = [], 0
    for values, labels in zip((first, second), given.split(","), strict=True):
        unnamed = values.dim() - len(labels.replace("...", ""))
        factors.append(_Factor(values, labels.replace("...", _BATCH[:unnamed][::-1])))
        batch_dims = max(batch_dims, unnamed)
    return _contract(factors[0], factors[1], result.replace("...", _BATCH[:batch_dims][::-1]), mode)


def _matmul(first: Tensor, second: Tensor, mode: Mode) -> Tensor | None:
    rows, columns = "i" if first.dim() > 1 else "", "j" if second.dim() > 1 else ""
    return _einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", first, second, mode)


def _tensordot(first: Tensor, second: Tensor, dims: Any, mode: Mode) -> Tensor | None:
    left_axes, right_axes = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left, right = ascii_letters[: first.dim()], list(ascii_letters[26 : 26 + second.dim()])
    for left_axis, right_axis in zip(left_axes, right_axes, strict=True):
        right[right_axis] = left[left_axis]
    result = "".join(label for label in (*left, *right) if (label in left) != (label in right))
    return _contract(_Factor(first, left), _Factor(second, "".join(right)), result, mode)


def as_linear_layers(func: Any, args: Sequence[Any], kwargs: dict[str, Any], mode: Mode) -> Tensor | None:
    """Return ``func(*args, **kwargs)`` with quantized operands, or None if the call cannot be run as linear layers."""
    name = name_of(func)
    if name == "einsum" and isinstance(args[-1], list | tuple):
        args = [args[0], *args[-1]]
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if len(tensors) < 2 or not any(map(is_weight, tensors[-2:])) or not all(tensor.numel() for tensor in tensors):
        return None
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        return None
    *addends, first, second = tensors
    if name in ("matmul", "__matmul__", "linalg_matmul", "mm", "bmm", "mv", "addmm", "baddbmm", "addmv"):
        if second.dim() == 2 and is_weight(second) and not kwargs:
            return linear(first, second.T, addends[0] if addends else None, mode)
        result = _matmul(first, second, mode)
        if result is None or not addends:
            return result
        beta = kwargs.get("beta", 1)
        addend = beta * addends[0] if beta else 0  # with beta=0, torch ignores the addend, which may be uninitialized
        return (kwargs.get("alpha", 1) * result.float() + addend).to(result.dtype)
    if name == "einsum" and len(args) == 3:
        return _einsum(args[0], first, second, mode)
    if name in ("tensordot", "inner") and not addends and first.dim() and second.dim():
        return _tensordot(first, second, kwargs.get("dims", ([-1], [-1])), mode)
    return None


def grouped_linear(inputs: Tensor, weights: Tensor, ends: Tensor, mode: Mode) -> Tensor:
    """Apply a mixture of experts' ``weights`` [E, I, O] to ``inputs`` [N, I], whose rows are sorted by expert.

    ``ends`` [E] says where each expert's rows end. Any rows after the last get zeros.
    """
    *groups, unused = inputs.tensor_split(ends.tolist())
    outputs = [linear(rows, weight.T, None, mode) for rows, weight in zip(groups, weights.unbind(), strict=True)]
    return torch.cat([*outputs, outputs[0].new_zeros(len(unused), weights.shape[2])])
