"""The Transformer (Vaswani et al., 2017): normalised after each residual, with one embedding for everything."""

from typing import Any

import torch
from torch import Tensor, nn

from fpharness.kernels.attention import multi_head_attention
from fpharness.kernels.positions import add_positions
from fpharness.models.base import DecoderState, TranslationModel
from fpharness.models.layers import Dropout, Linear
from fpharness.models.settings import ModelSettings


def _linear(inputs: int, outputs: int, gain: float = 1.0) -> Linear:
    layer = Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class MultiHeadAttention(nn.Module):
    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value = (_linear(size, size, gain=0.5**0.5) for _ in range(3))
        self.output = _linear(size, size)

    def _split(self, values: Tensor) -> Tensor:
        return values.unflatten(2, (self.heads, -1)).transpose(1, 2)  # [B, heads, T, H / heads]

    def project(self, values: Tensor) -> list[Tensor]:
        return [self._split(self.key(values)), self._split(self.value(values))]

    def forward(
        self, queries: Tensor, projected: list[Tensor], visible: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        keys, values = projected
        mixed = multi_head_attention(self._split(self.query(queries)), keys, values, visible, causal)
        return self.output(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    """An encoder layer or, with ``cross`` attention, a decoder layer."""

    def __init__(self, settings: ModelSettings, cross: bool) -> None:
        super().__init__()
        size, inner = settings.hidden_size, settings.feed_forward or 4 * settings.hidden_size
        self.attention = MultiHeadAttention(size, settings.heads)
        self.cross = MultiHeadAttention(size, settings.heads) if cross else None
        self.expand, self.contract = _linear(size, inner), _linear(inner, size)
        self.norms = nn.ModuleList(nn.LayerNorm(size) for _ in range(2 + cross))
        self.dropout = Dropout(settings.dropout)

    def forward(
        self, values: Tensor, visible: Tensor, memory: list[Tensor] | None = None, past: list[Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor] | None]:
        """``values`` is whole sentences [B, T, H] or, given the ``past`` keys and values, one step of K hypotheses.

        Return the outputs, and the past with this step added.
        """
        if past is not None:
            single = values.flatten(0, 1)[:, None]
            seen = self.attention.project(single)
            if past:
                seen = [torch.cat([old.flatten(0, 1), new], 2) for old, new in zip(past, seen, strict=True)]
            past = [part.unflatten(0, values.shape[:2]) for part in seen]
            attended = self.attention(single, seen).view(values.shape)
        elif self.cross is not None:
            attended = self.attention(values, self.attention.project(values), causal=True)
        else:
            attended = self.attention(values, self.attention.project(values), visible)
        values = self.norms[0](values + self.dropout(attended))
        if self.cross is not None:
            values = self.norms[1](values + self.dropout(self.cross(values, memory, visible)))
        return self.norms[-1](values + self.dropout(self.contract(self.expand(values).relu()))), past


class Transformer(TranslationModel):
    def __init__(self, vocab_size: int, settings: ModelSettings) -> None:
        super().__init__(vocab_size, settings.hidden_size)
        self.dropout = Dropout(settings.dropout)
        self.encoder: Any = nn.ModuleList(Layer(settings, cross=False) for _ in range(settings.layers))
        self.decoder: Any = nn.ModuleList(Layer(settings, cross=True) for _ in range(settings.layers))
        nn.init.normal_(self.embedding.weight, std=settings.hidden_size**-0.5)
        self.classifier.weight = self.embedding.weight
        self.classifier.register_parameter("bias", None)

    def _embed(self, ids: Tensor, step: int | None = None) -> Tensor:
        steps = torch.arange(*((ids.shape[1],) if step is None else (step, step + 1)), device=ids.device)
        return self.dropout(add_positions(self.embedding(ids) * self.embedding.embedding_dim**0.5, steps))

    def encode(self, source: Tensor) -> Tensor:
        values, visible = self._embed(source), (source != self.pad_id)[:, None, None]
        for layer in self.encoder:
            values, _ = layer(values, visible)
        return values

    def decode(self, memory: Tensor, source: Tensor, target: Tensor) -> Tensor:
        values, visible = self._embed(target), (source != self.pad_id)[:, None, None]
        for layer in self.decoder:
            values, _ = layer(values, visible, layer.cross.project(memory))
        return values

    def start_search(self, source: Tensor) -> DecoderState:
        memory = self.encode(source)
        projected = [part for layer in self.decoder for part in layer.cross.project(memory)]
        return DecoderState([*projected, (source != self.pad_id)[:, None, None]], [])

    def search_step(self, tokens: Tensor, state: DecoderState) -> tuple[Tensor, Tensor | None, DecoderState]:
        values, extended = self._embed(tokens, step=state.own[0].shape[3] if state.own else 0), []
        for index, layer in enumerate(self.decoder):
            own = slice(2 * index, 2 * index + 2)
            values, past = layer(values, state.shared[-1], state.shared[own], state.own[own])
            extended += past
        return values, None, DecoderState(state.shared, extended)
