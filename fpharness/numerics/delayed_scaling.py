"""The history behind ``fp8-delayed``: the largest magnitudes of the last updates, for each layer and role."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

UPDATES = 1024

Peak = tuple[int, float]  # an update, and its largest magnitude


class AmaxHistory:
    """Its keys are ``layer/role``. It keeps only the peaks that no later one exceeds, so the oldest is the largest."""

    def __init__(self) -> None:
        self._peaks: dict[str, list[Peak]] = {}
        self._updates = 0
        self._pending: dict[str, Tensor] = {}  # of the update in progress

    def amax(self, key: str) -> float | None:
        return self._peaks[key][0][1] if key in self._peaks else None

    def note(self, key: str, amax: Tensor) -> None:
        self._pending[key] = torch.maximum(self._pending.get(key, amax), amax)

    def forget_update(self) -> None:
        self._pending = {}

    @contextmanager
    def unmoved(self) -> Iterator[None]:
        """Around passes that are no part of an update."""
        pending = dict(self._pending)
        try:
            yield
        finally:
            self._pending = pending

    def start_fetching(self) -> None:
        """Send the update's magnitudes to the host. The caller must wait for the device before they are used."""
        if self._pending:
            fetched = torch.stack([*self._pending.values()]).to("cpu", non_blocking=True)
            self._pending = dict(zip(self._pending, fetched, strict=True))

    def end_update(self, share: Callable[[Any], list[Any]]) -> None:
        """``share`` gives every rank's value. A magnitude that is zero or not finite leaves its scale as it was."""
        values = torch.stack([*self._pending.values()]).tolist() if self._pending else []
        found = [item for part in share(dict(zip(self._pending, values, strict=True))) for item in part.items()]
        self._pending, self._updates = {}, self._updates + bool(found)
        for key, amax in sorted(item for item in found if 0 < item[1] < math.inf):
            recent = (peak for peak in self._peaks.get(key, ()) if peak[0] > self._updates - UPDATES)
            self._peaks[key] = [*(peak for peak in recent if peak[1] > amax), (self._updates, amax)]

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates, "peaks": dict(self._peaks)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._peaks = {key: [(int(at), float(amax)) for at, amax in own] for key, own in state["peaks"].items()}
        self._updates, self._pending = int(state["updates"]), {}


class DelayedScales:
    """For one call of a layer. What it saw counts once gradients come back, so a validation moves nothing."""

    def __init__(self, history: AmaxHistory, layer: str) -> None:
        self._history, self._layer = history, layer
        self._seen: list[tuple[str, Tensor]] = []

    def amax_for(self, role: str, values: Tensor) -> Tensor:
        """The history's or, until it has one, that of the values. One that is not finite stays so, for the skip."""
        key, own = f"{self._layer}/{role}", values.abs().amax().float()
        self._seen.append((key, own))
        while role == "gradients" and self._seen:
            self._history.note(*self._seen.pop())
        return own if (earlier := self._history.amax(key)) is None else own * 0 + earlier
