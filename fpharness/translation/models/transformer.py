"""The Transformer (Vaswani et al., 2017). The source, the target and the output layer share one embedding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.kernels.ops.kv_cache import KVCache
from fpharness.kernels.ops.multi_head_attention import multi_head_attention
from fpharness.kernels.ops.positions import add_positions
from fpharness.translation.models.aligned_init import align
from fpharness.translation.models.base import DecoderState, TranslationModel
from fpharness.translation.models.layers import Dropout, LayerNorm, Linear
from fpharness.translation.models.settings import ModelSettings


def _linear(inputs: int, outputs: int, gain: float = 1.0) -> Linear:
    layer = Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class MultiHeadAttention(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        size, self.heads, self.dropout = settings.hidden_size, settings.heads, settings.attention_dropout
        self.query, self.key, self.value = (_linear(size, size, gain=0.5**0.5) for _ in range(3))
        self.output = _linear(size, size)

    def project(self, hidden: Tensor) -> list[Tensor]:
        return [self.key(hidden), self.value(hidden)]

    def forward(
        self,
        hidden: Tensor,
        memory: list[Tensor] | None = None,
        padding: Tensor | None = None,
        causal: bool = False,
        cache: tuple[KVCache, Tensor] | None = None,
    ) -> Tensor:
        """Apply cross-attention if ``memory`` has projected keys and values, and otherwise self-attention."""
        keys, values = memory or self.project(hidden)
        queries = self.query(hidden)
        if cache is None:
            dropout = self.dropout * self.training
            return self.output(multi_head_attention(queries, keys, values, self.heads, padding, causal, dropout))
        return self.output(cache[0].attend(queries, keys, values, self.heads, cache[1]))


class Layer(nn.Module):
    """An encoder layer or, with ``cross`` attention, a decoder layer."""

    def __init__(self, settings: ModelSettings, cross: bool) -> None:
        super().__init__()
        size, inner = settings.hidden_size, settings.feed_forward or 4 * settings.hidden_size
        self.pre_norm = settings.pre_norm
        self.attention = MultiHeadAttention(settings)
        self.cross = MultiHeadAttention(settings) if cross else None
        self.expand, self.contract = _linear(size, inner), _linear(inner, size)
        self.norms = nn.ModuleList(LayerNorm(size) for _ in range(2 + cross))
        self.dropout, self.activation_dropout = Dropout(settings.dropout), Dropout(settings.activation_dropout)

    def _residual(self, hidden: Tensor, branch: Callable[[Tensor], Tensor], norm: nn.Module) -> Tensor:
        if self.pre_norm:
            return hidden + self.dropout(branch(norm(hidden)))
        return norm(hidden + self.dropout(branch(hidden)))

    def _feed_forward(self, hidden: Tensor) -> Tensor:
        return self.contract(self.activation_dropout(self.expand(hidden).relu()))

    def forward(
        self,
        hidden: Tensor,
        padding: Tensor,
        memory: list[Tensor] | None = None,
        cache: tuple[KVCache, Tensor] | None = None,
    ) -> Tensor:
        """Process whole sentences [B, T, H] or, given a KV cache and indices, one step of K hypotheses [B, K, H]."""
        first, *middle, last = self.norms
        if self.cross is None:
            hidden = self._residual(hidden, partial(self.attention, padding=padding), first)
        else:
            hidden = self._residual(hidden, partial(self.attention, causal=True, cache=cache), first)
            hidden = self._residual(hidden, partial(self.cross, memory=memory, padding=padding), middle[0])
        return self._residual(hidden, self._feed_forward, last)


class Transformer(TranslationModel):
    calls_kernels = True

    def __init__(self, vocab_size: int, settings: ModelSettings) -> None:
        super().__init__(vocab_size, settings.hidden_size)
        self.dropout = Dropout(settings.dropout)
        self.encoder: Any = nn.ModuleList(Layer(settings, cross=False) for _ in range(settings.layers))
        self.decoder: Any = nn.ModuleList(Layer(settings, cross=True) for _ in range(settings.decoder_depth))
        self.encoder_norm = LayerNorm(settings.hidden_size) if settings.pre_norm else None
        self.decoder_norm = LayerNorm(settings.hidden_size) if settings.pre_norm else None
        nn.init.normal_(self.embedding.weight, std=settings.hidden_size**-0.5)
        self.classifier.weight = self.embedding.weight
        self.classifier.register_parameter("bias", None)
        if settings.aligned_init:
            align(self)

    def _embed(self, ids: Tensor, step: int | None = None) -> Tensor:
        steps = torch.arange(*((ids.shape[1],) if step is None else (step, step + 1)), device=ids.device)
        return self.dropout(add_positions(self.embedding(ids) * self.embedding.embedding_dim**0.5, steps))

    def encode(self, source: Tensor) -> Tensor:
        hidden, padding = self._embed(source), source == self.pad_id
        for layer in self.encoder:
            hidden = layer(hidden, padding)
        return hidden if self.encoder_norm is None else self.encoder_norm(hidden)

    def decode(self, memory: Tensor, source: Tensor, target: Tensor) -> Tensor:
        hidden, padding = self._embed(target), source == self.pad_id
        for layer in self.decoder:
            hidden = layer(hidden, padding, layer.cross.project(memory))
        return hidden if self.decoder_norm is None else self.decoder_norm(hidden)

    def start_search(self, source: Tensor) -> DecoderState:
        memory = self.encode(source)
        projected = [part for layer in self.decoder for part in layer.cross.project(memory)]
        cache_indices = source.new_empty(len(source), 1, 0)  # [B, K, steps]: each hypothesis's rows in the caches
        return DecoderState([*projected, source == self.pad_id], [cache_indices], [KVCache() for _ in self.decoder])

    def search_step(self, tokens: Tensor, state: DecoderState) -> tuple[Tensor, Tensor | None, DecoderState]:
        hidden, first = self._embed(tokens, step=state.own[0].shape[2]), state.caches[0].count
        rows = torch.arange(first, first + tokens.numel(), device=tokens.device).view(*tokens.shape, 1)
        cache_indices = torch.cat([state.own[0], rows], 2)
        for index, (layer, cache) in enumerate(zip(self.decoder, state.caches, strict=True)):
            hidden = layer(hidden, state.shared[-1], state.shared[2 * index : 2 * index + 2], (cache, cache_indices))
        hidden = hidden if self.decoder_norm is None else self.decoder_norm(hidden)
        return hidden, None, DecoderState(state.shared, [cache_indices], state.caches)
