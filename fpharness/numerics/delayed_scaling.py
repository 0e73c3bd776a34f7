"""The amax history behind ``fp8-delayed``. A tensor's amax is its largest magnitude.

Delayed scaling takes a tensor's scale from its largest amax over the last 1,024 updates, and not from its current
values. During an update, ``DelayedScales`` reports each operand's amax. ``end_update`` then adds those to the history.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

WINDOW = 1024

Peak = tuple[int, float]  # the number of an update, and its amax


class AmaxHistory:
    """The maximum amax over a sliding window of updates, for each ``layer/role``.

    A peak is dropped as soon as a later one is at least as large, so the oldest peak that remains is the maximum.
    """

    def __init__(self) -> None:
        self._peaks: dict[str, list[Peak]] = {}
        self._updates = 0
        self._pending: dict[str, Tensor] = {}  # amaxes of the update in progress

    def amax(self, key: str) -> float | None:
        return self._peaks[key][0][1] if key in self._peaks else None

    def note(self, key: str, amax: Tensor) -> None:
        self._pending[key] = torch.maximum(self._pending.get(key, amax), amax)

    def forget_update(self) -> None:
        self._pending = {}

    @contextmanager
    def unmoved(self) -> Iterator[None]:
        """Discard the amaxes recorded in this block, for passes that are not part of an update."""
        pending = dict(self._pending)
        try:
            yield
        finally:
            self._pending = pending

    def start_fetching(self) -> None:
        """Start copying the amaxes to the CPU. The caller must synchronize the device before ``end_update``."""
        if self._pending:
            fetched = torch.stack([*self._pending.values()]).to("cpu", non_blocking=True)
            self._pending = dict(zip(self._pending, fetched, strict=True))

    def end_update(self, share: Callable[[Any], list[Any]]) -> None:
        """Add every rank's amaxes, gathered by ``share``, to the history. Zero and non-finite ones are ignored."""
        values = torch.stack([*self._pending.values()]).tolist() if self._pending else []
        found = [item for part in share(dict(zip(self._pending, values, strict=True))) for item in part.items()]
        self._pending = {}
        self._updates += bool(found)
        for key, amax in sorted(item for item in found if 0 < item[1] < math.inf):
            recent = (peak for peak in self._peaks.get(key, ()) if peak[0] > self._updates - WINDOW)
            self._peaks[key] = [*(peak for peak in recent if peak[1] > amax), (self._updates, amax)]

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates, "peaks": dict(self._peaks)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._peaks = {key: [(int(at), float(amax)) for at, amax in kept] for key, kept in state["peaks"].items()}
        self._updates, self._pending = int(state["updates"]), {}


class DelayedScales:
    """Gives one call of a layer its amaxes from the history, and collects the current ones.

    The current amaxes are recorded only if a backward pass follows, so validation changes no scale.
    """

    def __init__(self, history: AmaxHistory, layer: str) -> None:
        self._history, self._layer = history, layer
        self._seen: list[tuple[str, Tensor]] | None = []  # None once the backward pass has begun

    def begin_backward(self) -> None:
        for key, amax in self._seen or ():
            self._history.note(key, amax)
        self._seen = None

    def amax_for(self, role: str, values: Tensor) -> Tensor:
        """Return the amax from the history, or the current one if there is no history yet."""
        key, current = f"{self._layer}/{role}", values.abs().amax().float()
        if self._seen is None:
            self._history.note(key, current)
        else:
            self._seen.append((key, current))
        earlier = self._history.amax(key)
        return current if earlier is None else current * 0 + earlier  # inf * 0 is NaN, so an overflow causes a skip
