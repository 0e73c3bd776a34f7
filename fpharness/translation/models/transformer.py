"""The Transformer (Vaswani et al., 2017), with one embedding for everything."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.kernels.ops.kv_cache import KVCache
from fpharness.kernels.ops.multi_head_attention import multi_head_attention
from fpharness.kernels.ops.positions import add_positions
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

    def project(self, values: Tensor) -> list[Tensor]:
        return [self.key(values), self.value(values)]

    def forward(
        self,
        values: Tensor,
        memory: list[Tensor] | None = None,
        padding: Tensor | None = None,
        causal: bool = False,
        cache: tuple[KVCache, Tensor] | None = None,
    ) -> Tensor:
        """Attend from ``values`` to a projected ``memory``, or else to themselves and, in a search, to their past."""
        (keys, contents), queries = memory or self.project(values), self.query(values)
        if cache is None:
            dropout = self.dropout * self.training
            return self.output(multi_head_attention(queries, keys, contents, self.heads, padding, causal, dropout))
        return self.output(cache[0].attend(queries, keys, contents, self.heads, cache[1]))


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

    def _residual(self, values: Tensor, branch: Callable[[Tensor], Tensor], norm: nn.Module) -> Tensor:
        if self.pre_norm:
            return values + self.dropout(branch(norm(values)))
        return norm(values + self.dropout(branch(values)))

    def _feed_forward(self, values: Tensor) -> Tensor:
        return self.contract(self.activation_dropout(self.expand(values).relu()))

    def forward(
        self,
        values: Tensor,
        padding: Tensor,
        memory: list[Tensor] | None = None,
        cache: tuple[KVCache, Tensor] | None = None,
    ) -> Tensor:
        """``values`` is whole sentences [B, T, H] or, given the ``cache``, one step of K hypotheses [B, K, H]."""
        first, *middle, last = self.norms
        if self.cross is None:
            values = self._residual(values, partial(self.attention, padding=padding), first)
        else:
            values = self._residual(values, partial(self.attention, causal=True, cache=cache), first)
            values = self._residual(values, partial(self.cross, memory=memory, padding=padding), middle[0])
        return self._residual(values, self._feed_forward, last)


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

    def _embed(self, ids: Tensor, step: int | None = None) -> Tensor:
        steps = torch.arange(*((ids.shape[1],) if step is None else (step, step + 1)), device=ids.device)
        return self.dropout(add_positions(self.embedding(ids) * self.embedding.embedding_dim**0.5, steps))

    def encode(self, source: Tensor) -> Tensor:
        values, padding = self._embed(source), source == self.pad_id
        for layer in self.encoder:
            values = layer(values, padding)
        return values if self.encoder_norm is None else self.encoder_norm(values)

    def decode(self, memory: Tensor, source: Tensor, target: Tensor) -> Tensor:
        values, padding = self._embed(target), source == self.pad_id
        for layer in self.decoder:
            values = layer(values, padding, layer.cross.project(memory))
        return values if self.decoder_norm is None else self.decoder_norm(values)

    def start_search(self, source: Tensor) -> DecoderState:
        memory = self.encode(source)
        projected = [part for layer in self.decoder for part in layer.cross.project(memory)]
        cache_indices = source.new_empty(len(source), 1, 0)
        return DecoderState([*projected, source == self.pad_id], [cache_indices], [KVCache() for _ in self.decoder])

    def search_step(self, tokens: Tensor, state: DecoderState) -> tuple[Tensor, Tensor | None, DecoderState]:
        values, first = self._embed(tokens, step=state.own[0].shape[2]), state.caches[0].count
        rows = torch.arange(first, first + tokens.numel(), device=tokens.device).view(*tokens.shape, 1)
        cache_indices = torch.cat([state.own[0], rows], 2)
        for index, (layer, cache) in enumerate(zip(self.decoder, state.caches, strict=True)):
            values = layer(values, state.shared[-1], state.shared[2 * index : 2 * index + 2], (cache, cache_indices))
        values = values if self.decoder_norm is None else self.decoder_norm(values)
        return values, None, DecoderState(state.shared, [cache_indices], state.caches)
