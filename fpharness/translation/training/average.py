"""An exponential moving average of the weights, held in FP32 whatever they are trained in."""

import torch
from torch import Tensor

from fpharness.numerics.tensors import local, shard_like, upcast, whole
from fpharness.precision.update import Wrapper
from fpharness.translation.stored.checkpoints import Tensors


class MovingAverage:
    """Of this process's parameters. As with Adam's moments, the initial values have no part in it."""

    def __init__(self, wrapper: Wrapper, decay: float) -> None:
        self._decay = decay
        held = wrapper.model.state_dict().keys()  # a frozen base is not among them
        self._params = {name: param for name, param in wrapper.named_parameters() if name in held}
        self._values = {name: upcast(torch.zeros_like(param)) for name, param in self._params.items()}
        first = {param: name for name, param in wrapper.model.named_parameters()}
        self._names = {name: first[param] for name, param in wrapper.model.named_parameters(remove_duplicate=False)}

    @torch.no_grad()
    def add(self, update: int) -> None:
        """Take in the weights after that update, which counts from 1."""
        weight = (1 - self._decay) / (1 - self._decay**update)
        for name, param in self._params.items():
            local(self._values[name]).lerp_(upcast(local(param)), weight)

    def in_place_of(self, state: Tensors) -> Tensors:
        """The model's ``state``, with the averages for its parameters. Every process must call this."""

        def average(name: str) -> Tensor:
            return whole(self._values[self._names[name]]).clone()

        return {name: average(name) if name in self._names else value for name, value in state.items()}

    def load(self, state: Tensors) -> None:
        for name, value in self._values.items():
            value.copy_(shard_like(state[name], value))
