"""The FP32 master of one half weight, and keeping the two in step whichever of them is written to."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

_BY_WEIGHT: WeakValueDictionary[int, "Master"] = WeakValueDictionary()
_BY_VALUE: WeakValueDictionary[int, "Master"] = WeakValueDictionary()


def _same(first: Tensor, second: Tensor) -> bool:
    """Whether two half tensors are known to be equal. To ask a GPU would make the host wait, so we never know there."""
    if not first.is_cpu or first.dtype != second.dtype:
        return False
    if all(t.is_contiguous() and t.numel() % 4 == t.storage_offset() % 4 == 0 for t in (first, second)):
        first, second = first.view(-1).view(torch.int64), second.view(-1).view(torch.int64)  # four times as fast
    return torch.equal(first, second)


class Master:
    """``value`` is what the optimizer updates, and ``weight`` is the model's rounding of it.

    A write through ``.data`` leaves no trace but its values. So with ``watched``, a copy of the last rounding is kept,
    which shows for each element which side has changed since.
    """

    def __init__(self, weight: nn.Parameter, dtype: torch.dtype, watched: bool) -> None:
        self.weight, self.value = weight, nn.Parameter(weight.data.float(), weight.requires_grad)
        self._trainable = weight.requires_grad
        self.round_to(dtype, watched)

    def round_to(self, dtype: torch.dtype, watched: bool) -> None:
        self.dtype = dtype
        self.weight.data = self.value.data.to(dtype)
        self._rounded = self.weight.data.clone() if watched else None
        _BY_WEIGHT[id(self.weight)] = _BY_VALUE[id(self.value)] = self

    @staticmethod
    def of(weight: Tensor) -> "Master | None":
        """The master that an earlier wrapper gave this weight."""
        return _BY_WEIGHT.get(id(weight))

    @staticmethod
    def holding(value: Tensor) -> "Master | None":
        return _BY_VALUE.get(id(value))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _BY_WEIGHT[id(self.weight)] = _BY_VALUE[id(self.value)] = self

    def forget(self) -> None:
        _BY_WEIGHT.pop(id(self.weight), None)
        _BY_VALUE.pop(id(self.value), None)

    def share_freezing(self) -> None:
        """Either side may have been frozen or unfrozen."""
        if self.weight.requires_grad != self.value.requires_grad:
            self._trainable = not self._trainable
            self.weight.requires_grad = self.value.requires_grad = self._trainable
        self._trainable = self.weight.requires_grad

    def pass_on_writes(self) -> None:
        """Let the model see writes to the master, at the elements where it has none of its own.

        Like ``take_up_writes``, it goes through ``.data``: an earlier forward pass may still await its backward pass.
        """
        if self._rounded is None or not self._fits():
            return
        weight, rounded = self.weight.data, self.value.data.to(self._rounded.dtype)
        if not _same(rounded, self._rounded):
            unwritten = weight == self._rounded
            weight.copy_(torch.where(unwritten, rounded, weight))
            torch.where(unwritten, rounded, self._rounded, out=self._rounded)

    def take_up_writes(self) -> None:
        """Copy what was written to the model into the master, whose other elements stay exact."""
        weight, value = self.weight.data, self.value.data
        if not self._fits():
            raise ValueError(
                "A weight was moved or resized after the model was wrapped: unwrap it first, and wrap it again"
            )
        rounded = value.to(self.dtype) if self._rounded is None else self._rounded
        if not _same(weight, rounded):
            torch.where(weight == rounded, value, weight.to(value.dtype), out=value)
            rounded.copy_(weight)

    def _fits(self) -> bool:
        return self.weight.shape == self.value.shape and self.weight.device == self.value.device


@torch.no_grad()
def refresh(masters: Sequence[Master]) -> None:
    """Round each master into its weight."""
    for master in masters:
        if master.weight.dtype != master.dtype:  # as after ``weight.data = values``
            master.round_to(master.dtype, master._rounded is not None)
    if masters:
        torch._foreach_copy_([master.weight for master in masters], [master.value for master in masters])
    if copies := {master.weight: master._rounded for master in masters if master._rounded is not None}:
        torch._foreach_copy_(list(copies.values()), list(copies))
