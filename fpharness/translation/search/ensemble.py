"""An ensemble: several models that act as one, and average their probabilities for each token."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.numerics.tensors import upcast
from fpharness.translation.models.base import DecoderState, TranslationModel

Compute = Callable[[], AbstractContextManager[None]]


class _States(DecoderState):
    def __init__(self, states: list[DecoderState]) -> None:
        self.states = states

    def select(self, sentences: Tensor, parents: Tensor) -> DecoderState:
        return _States([state.select(sentences, parents) for state in self.states])


@dataclass
class _Member:
    model: TranslationModel
    compute: Compute  # each member has its own precision
    width: int = 0  # the size of its decoder's output, which has the dtype below
    dtype: torch.dtype = torch.float32


class Ensemble(TranslationModel):
    """Runs several models as one at inference.

    The members' decoder outputs are concatenated, and ``classifier`` splits them again.
    """

    def __init__(self, members: Sequence[tuple[TranslationModel, Compute]]) -> None:
        nn.Module.__init__(self)
        self.models = nn.ModuleList(model for model, _ in members)
        self._members = [_Member(*member) for member in members]

    def _each(self, function: Callable[..., Any], *per_member: Sequence[Any]) -> Iterator[Any]:
        """Call ``function(model, *items)`` for each member, in that member's precision.

        Each sequence in ``per_member`` has one item for each member.
        """
        for member, *arguments in zip(self._members, *per_member, strict=True):
            with member.compute():
                result = function(member.model, *arguments)
            yield result

    def _concatenate(self, states: Sequence[Tensor]) -> Tensor:
        for member, own in zip(self._members, states, strict=True):
            member.width, member.dtype = own.shape[-1], own.dtype
        return torch.cat([*map(upcast, states)], -1)

    def encode(self, source: Tensor) -> Any:
        return [*self._each(lambda model: model.encode(source))]

    def decode(self, memory: Any, source: Tensor, target: Tensor) -> Tensor:
        return self._concatenate([*self._each(lambda model, own: model.decode(own, source, target), memory)])

    def start_search(self, source: Tensor) -> DecoderState:
        return _States([*self._each(lambda model: model.start_search(source))])

    def search_step(self, tokens: Tensor, state: Any) -> tuple[Tensor, Tensor | None, DecoderState]:
        steps = self._each(lambda model, own: model.search_step(tokens, own), state.states)
        states, attentions, following = zip(*steps, strict=True)
        given = [upcast(attention) for attention in attentions if attention is not None]
        return self._concatenate(states), torch.stack(given).mean(0) if given else None, _States([*following])

    def classifier(self, states: Tensor) -> Tensor:  # type: ignore[override]
        """Return logits whose softmax is the mean of the members' probabilities."""
        parts = states.split([member.width for member in self._members], -1)
        parts = [part.to(member.dtype).contiguous() for part, member in zip(parts, self._members, strict=True)]
        logits = [*map(upcast, self._each(lambda model, own: model.classifier(own), parts))]
        log_p = torch.stack([own.log_softmax(-1) for own in logits])
        peak = log_p.amax(0)
        # Write the result as the first member's logits plus an offset. The offset is exactly zero if all members agree.
        return logits[0] + (peak + (log_p - peak).exp().mean(0).log() - log_p[0])
