"""Stopping the two habits that would use a gradient before the wrapper has unscaled it."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.optim import Optimizer

_CLAMPS = {"clamp_", "clip_", "clamp_min_", "clamp_max_", "_foreach_clamp_min_", "_foreach_clamp_max_"}
_FRAMES = 8  # an optimizer's step and torch's clipping are no further up than this


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_FRAMES):
        if frame is not None:
            yield frame
            frame = frame.f_back


class _GuardedGradient(Tensor):
    """A gradient that waits in ``grad``, and is still scaled or belongs to a half weight."""

    loss_scale: float
    has_master: bool
    owner: Callable[[], Any]  # the accumulator that scaled it; weak, since ``grad`` hides a cycle from the collector

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args and isinstance(args[0], list | tuple) else args
        gradient = next((value for value in first if isinstance(value, cls)), None)
        with torch._C.DisableTorchFunctionSubclass():
            if gradient is not None:
                gradient._refuse_misuse(getattr(func, "__name__", ""), args)
            result = func(*args, **(kwargs or {}))
        if gradient is not None and func == Tensor.data.__get__:  # type: ignore[attr-defined]
            guard(result, gradient.loss_scale, gradient.has_master, gradient.owner())
        return result

    def _refuse_misuse(self, name: str, args: Any) -> None:
        clips = name in _CLAMPS
        for frame in _callers():
            if frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), Optimizer) and name != "zero_":
                if self.has_master or not self._scale_is_known():
                    raise ValueError(
                        "optimizer.step() would use gradients that are still scaled or in half precision. Call "
                        "wrapper.step(loss, optimizer), or wrapper.update(optimizer), in its place. Both take a list."
                    )
            elif frame.f_globals.get("__name__") == "torch.nn.utils.clip_grad" and name in ("mul_", "_foreach_mul_"):
                clips = bool(args[1] < 1)
        if clips and self.loss_scale != 1 and not self._scale_is_known():
            raise ValueError(
                f"These gradients are still {self.loss_scale:g} times too large, so clipping them here would shrink "
                "them far too much. Give the wrapper grad_clip=, or multiply your limit by wrapper.loss_scale."
            )

    def _scale_is_known(self) -> bool:
        return (owner := self.owner()) is not None and owner.scale_told == self.loss_scale

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def guard(gradient: Tensor | None, loss_scale: float, has_master: bool, owner: Any) -> None:
    if type(gradient) is Tensor and (has_master or loss_scale != 1):
        vars(gradient).update(loss_scale=loss_scale, has_master=has_master, owner=ref(owner) if owner else lambda: None)
        gradient.__class__ = _GuardedGradient


def unguard(gradient: Tensor | None) -> Tensor | None:
    if type(gradient) is _GuardedGradient:
        gradient.__class__ = Tensor  # type: ignore[assignment]
        vars(gradient).clear()
    return gradient
