"""Adapts FSMT, the class of fairseq's WMT19 models.

Its decoder differs from those of the other families. It holds the output layer, and it expects its caller to make the
causal mask and the KV cache.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.translation.models.pretrained import Head, Pretrained


class _InnerHead(Head):
    def forward(self, states: Tensor, *from_classifier: Tensor | None) -> Any:
        """Do nothing when the decoder calls this layer, so that the decoder returns its states instead of logits."""
        return super().forward(states, *from_classifier) if from_classifier else states


class Fsmt(Pretrained):
    def __init__(self, model: Any, ties: Mapping[str, str], pad_id: int, lead: Sequence[int]) -> None:
        super().__init__(model, ties, pad_id, lead)
        for part in (model.get_encoder(), model.get_decoder()):
            part.embed_positions.requires_grad_(False)  # the sinusoids are stored as a parameter

    @staticmethod
    def _head_of(model: Any) -> tuple[nn.Linear, Head]:
        layer = model.get_decoder().output_projection
        return layer, _InnerHead(layer)

    def _decode(self, memory: Tensor, mask: Tensor, target: Tensor, cache: Any, use_cache: bool) -> tuple[Tensor, Any]:
        from transformers import DynamicCache, EncoderDecoderCache

        if use_cache and cache is None:
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        length = target.shape[1]
        causal_mask = None if use_cache else memory.new_full((length, length), -torch.inf).triu(1)
        output = self.get_submodule(self._decoder_name)(target, memory, mask, None, causal_mask, cache=cache)
        return output.last_hidden_state, cache
