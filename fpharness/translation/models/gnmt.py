"""GNMT v2 (Wu et al., 2016, as revised by NVIDIA for MLPerf), with options that help small models learn."""

import torch
from torch import Tensor, nn

from fpharness.kernels.ops.gnmt_attention import attend
from fpharness.translation.models.base import DecoderState, TranslationModel
from fpharness.translation.models.layers import LSTM, Dropout, LayerNorm, Linear
from fpharness.translation.models.settings import ModelSettings


def _reversed(values: Tensor, padding: Tensor) -> Tensor:
    """Reverse each sentence of ``values`` [B, S, H], leaving its padding at the end."""
    batch, length = padding.shape
    steps = torch.arange(length, device=padding.device)
    order = torch.where(padding, steps, (~padding).sum(1, keepdim=True) - 1 - steps)
    rows = order + length * torch.arange(batch, device=padding.device)[:, None]
    return values.flatten(0, 1).index_select(0, rows.flatten()).view(values.shape)


class Encoder(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        size = settings.hidden_size
        self.first_residual, self.shortcuts = settings.first_residual, settings.shortcuts
        self.dropout = Dropout(settings.dropout)
        # Two LSTMs, one of which reads the sentences reversed, compute the same as a packed bidirectional LSTM. Unlike
        # a packed LSTM, they can use the fast kernels.
        self.rightward, self.leftward = LSTM(size, size), LSTM(size, size)
        self.layers = nn.ModuleList(LSTM(size if i else 2 * size, size) for i in range(settings.layers - 1))

    def forward(self, embedded: Tensor, padding: Tensor) -> Tensor:
        embedded = self.dropout(embedded)
        right = self.rightward(embedded, padding)
        left = _reversed(self.leftward(_reversed(embedded, padding), padding), padding)
        values = torch.cat([right, left], 2)
        for number, layer in enumerate(self.layers, 2):
            output = layer(self.dropout(values), padding)
            if number >= self.first_residual:
                output = output + (right + left if number == 2 else values)
            values = output
        return values + embedded if self.shortcuts else values


class Attention(nn.Module):
    """Normalized additive attention, as in GNMT v2, or scaled dot-product attention."""

    def __init__(self, size: int, additive: bool, own_keys: bool = True) -> None:
        super().__init__()
        self.additive = additive
        self.query = Linear(size, size, bias=False)
        if own_keys:
            self.key = Linear(size, size, bias=False)
        if additive:
            self.v = nn.Parameter(torch.empty(size).uniform_(-0.1, 0.1))
            self.gain = nn.Parameter(torch.full((1,), size**-0.5))
            self.bias = nn.Parameter(torch.zeros(size))

    def forward(self, queries: Tensor, keys: Tensor, memory: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
        """Return contexts [B, T, H] and weights [B, T, S]. The caller computes ``keys = self.key(memory)`` once."""
        additive = (self.v, self.gain, self.bias) if self.additive else ()
        return attend(self.query(queries), keys, memory, padding, additive)


class Decoder(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        size = settings.hidden_size
        self.first_residual = settings.first_residual
        self.dropout = Dropout(settings.dropout)
        self.layers = nn.ModuleList(LSTM(2 * size if i else size, size) for i in range(settings.layers))
        self.attention = Attention(size, additive=settings.attention == "additive")
        self.second_attention = Attention(size, additive=False, own_keys=False) if settings.shortcuts else None
        self.output = Linear(2 * size, size) if settings.output_layer else None
        self.norm = LayerNorm(size) if settings.output_layer else nn.Identity()

    def forward(
        self,
        embedded: Tensor,
        keys: Tensor,
        memory: Tensor,
        padding: Tensor,
        cells: list[Tensor] | None = None,
        target_padding: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, list[Tensor] | None]:
        """Decode whole sentences [B, T, H] or, given ``cells``, one step of K hypotheses [B, K, H].

        ``cells`` has h and c of each LSTM in turn. Return the outputs, the attention weights and the new cells.
        """
        cells = cells and list(cells)
        values = self._run_lstm(0, embedded, cells, target_padding)
        if self.second_attention is not None:
            values = values + embedded
        context, attention = self.attention(values, keys, memory, padding)
        for index in range(1, len(self.layers)):
            output = self._run_lstm(index, torch.cat([values, context], 2), cells, target_padding)
            values = output + values if index + 1 >= self.first_residual else output
        if self.second_attention is not None:
            context, attention = self.second_attention(values, keys, memory, padding)
        if self.output is not None:
            values = self.output(self.dropout(torch.cat([values, context], 2)))
        if self.second_attention is not None:
            values = values + context
        return self.norm(values), attention, cells

    def _run_lstm(self, index: int, inputs: Tensor, cells: list[Tensor] | None, padding: Tensor | None) -> Tensor:
        layer = self.layers[index]
        if cells is None:
            return layer(self.dropout(inputs), padding)
        h_and_c = slice(2 * index, 2 * index + 2)
        after = layer(inputs.flatten(0, 1), state=[cell.flatten(0, 1) for cell in cells[h_and_c]])
        cells[h_and_c] = [cell.unflatten(0, inputs.shape[:2]) for cell in after]
        return cells[2 * index]


class GNMT(TranslationModel):
    calls_kernels = True

    def __init__(self, vocab_size: int, settings: ModelSettings) -> None:
        super().__init__(vocab_size, settings.hidden_size)
        self.embedding_scale = settings.embedding_scale
        self.encoder, self.decoder = Encoder(settings), Decoder(settings)
        if settings.tie_classifier:
            self.classifier.weight = self.embedding.weight
        for name, param in self.named_parameters():
            if "bias_hh" in name:
                nn.init.zeros_(param)
            elif not name.startswith(("decoder.norm.", "decoder.attention.gain", "decoder.attention.bias")):
                nn.init.uniform_(param, -0.1, 0.1)

    def _embed(self, ids: Tensor) -> Tensor:
        return self.embedding(ids) * self.embedding_scale

    def encode(self, source: Tensor) -> Tensor:
        return self.encoder(self._embed(source), source == self.pad_id)

    def decode(self, memory: Tensor, source: Tensor, target: Tensor) -> Tensor:
        embedded, keys = self._embed(target), self.decoder.attention.key(memory)
        return self.decoder(embedded, keys, memory, source == self.pad_id, None, target == self.pad_id)[0]

    def start_search(self, source: Tensor) -> DecoderState:
        memory = self.encode(source).contiguous()
        zeros = memory.new_zeros(len(source), 1, memory.shape[2])
        shared = [self.decoder.attention.key(memory), memory, source == self.pad_id]
        return DecoderState(shared, [zeros] * (2 * len(self.decoder.layers)))

    def search_step(self, tokens: Tensor, state: DecoderState) -> tuple[Tensor, Tensor | None, DecoderState]:
        states, attention, cells = self.decoder(self._embed(tokens), *state.shared, state.own)
        return states, attention, DecoderState(state.shared, cells)
