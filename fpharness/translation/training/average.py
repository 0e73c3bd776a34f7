"""An exponential moving average of the weights, which is kept in FP32 in every mode."""

import torch

from fpharness.numerics.tensors import local, shard_like, upcast, whole
from fpharness.precision.update import Wrapper
from fpharness.translation.models.pretrained import ties_of
from fpharness.translation.stored.checkpoints import Tensors


class MovingAverage:
    """Averages this process's parameters. The average starts at zero, and is bias-corrected as in Adam."""

    def __init__(self, wrapper: Wrapper, decay: float) -> None:
        self._decay = decay
        held = wrapper.model.state_dict().keys()  # this leaves out the frozen base of a LoRA model
        self._params = {name: param for name, param in wrapper.named_parameters() if name in held}
        self._values = {name: upcast(torch.zeros_like(param)) for name, param in self._params.items()}
        self._ties = ties_of(wrapper.model)

    @torch.no_grad()
    def add(self, update: int) -> None:
        """Add the current weights to the average. ``update`` is the number of updates so far, starting from 1."""
        weight = (1 - self._decay) / (1 - self._decay**update)
        for name, param in self._params.items():
            local(self._values[name]).lerp_(upcast(local(param)), weight)

    def in_place_of(self, state: Tensors) -> Tensors:
        """Return the state dict with each parameter replaced by its average. Every process must call this."""
        averaged = dict(state)
        for name in state:
            if (first := self._ties.get(name, name)) in self._values:
                averaged[name] = whole(self._values[first]).clone()
        return averaged

    def load(self, state: Tensors) -> None:
        for name, value in self._values.items():
            value.copy_(shard_like(state[name], value))
