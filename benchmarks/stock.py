"""The baselines: GNMT, a Transformer, a training loop and a beam search, written in ordinary PyTorch."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fpharness.translation.data.store import TokenStore

PAD, START, END = 0, 2, 3
BUCKETS = 5


class StockGNMT(nn.Module):
    def __init__(self, vocab_size: int, size: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, size)
        self.bidirectional = nn.LSTM(size, size, batch_first=True, bidirectional=True)
        self.encoder = nn.ModuleList(
            nn.LSTM(size if i else 2 * size, size, batch_first=True) for i in range(layers - 1)
        )
        self.decoder = nn.ModuleList(nn.LSTM(2 * size if i else size, size, batch_first=True) for i in range(layers))
        self.query, self.key = nn.Linear(size, size, bias=False), nn.Linear(size, size, bias=False)
        self.v, self.bias, self.gain = (nn.Parameter(torch.empty(n)) for n in (size, size, 1))
        self.classifier = nn.Linear(size, vocab_size)
        self.dropout = nn.Dropout(0.2)
        for param in self.parameters():
            nn.init.uniform_(param, -0.1, 0.1)

    def load_ours(self, weights: dict[str, Tensor]) -> None:
        renamed = {}
        for name, value in weights.items():
            name += "_reverse" if "leftward" in name else ""
            for old in ("encoder.rightward", "encoder.leftward"):
                name = name.replace(old, "bidirectional")
            renamed[name.replace("decoder.attention.", "").replace(".layers", "")] = value
        self.load_state_dict(renamed)

    def encode(self, source: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(self.dropout(self.embedding(source)), lengths, True, enforce_sorted=False)
        values = pad_packed_sequence(self.bidirectional(packed)[0], batch_first=True)[0]
        for index, layer in enumerate(self.encoder):
            output = layer(self.dropout(values))[0]
            values = output + values if index else output
        return values

    def decode(self, target: Tensor, memory: Tensor, padding: Tensor, states: list) -> tuple[Tensor, Tensor]:
        values, states[0] = self.decoder[0](self.dropout(self.embedding(target)), states[0])
        hidden = torch.tanh(self.query(values)[:, :, None] + self.key(memory)[:, None] + self.bias)
        scores = hidden @ (self.gain * self.v / self.v.norm())
        attention = scores.masked_fill(padding[:, None], -65504).softmax(2)
        context = attention @ memory
        for index in range(1, len(self.decoder)):
            output, states[index] = self.decoder[index](self.dropout(torch.cat([values, context], 2)), states[index])
            values = output + values if index > 1 else output
        return self.classifier(values), attention

    def forward(self, source: Tensor, lengths: Tensor, target: Tensor) -> Tensor:
        logits, _ = self.decode(target[:, :-1], self.encode(source, lengths), source == PAD, [None] * len(self.decoder))
        labels = target[:, 1:].flatten()
        return F.cross_entropy(logits.flatten(0, 1), labels, ignore_index=PAD, label_smoothing=0.1, reduction="sum")


class StockTransformer(nn.Module):
    def __init__(self, vocab_size: int, size: int, layers: int, heads: int) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(vocab_size, size), nn.Embedding(64, size)
        self.body = nn.Transformer(size, heads, layers, layers, 4 * size, batch_first=True)
        for layer in self.body.modules():  # like our model, apply dropout only to what is added to the residual stream
            if isinstance(layer, nn.MultiheadAttention):
                layer.dropout = 0.0
            elif isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                layer.dropout.p = 0.0
        nn.init.normal_(self.embedding.weight, std=size**-0.5)

    def _embed(self, ids: Tensor) -> Tensor:
        return self.embedding(ids) * self.embedding.embedding_dim**0.5 + self.positions.weight[: ids.shape[1]]

    def forward(self, source: Tensor, lengths: Tensor, target: Tensor) -> Tensor:
        causal = self.body.generate_square_subsequent_mask(target.shape[1] - 1, source.device)
        masks = {"src_key_padding_mask": source == PAD, "memory_key_padding_mask": source == PAD}
        states = self.body(
            self._embed(source), self._embed(target[:, :-1]), tgt_mask=causal, tgt_is_causal=True, **masks
        )
        logits, labels = F.linear(states, self.embedding.weight).flatten(0, 1), target[:, 1:].flatten()
        return F.cross_entropy(logits, labels, ignore_index=PAD, label_smoothing=0.1, reduction="sum")


def bucketed_batches(store: TokenStore, size: int) -> list[np.ndarray]:
    """Sort the pairs into five buckets by the length of their longer side, shuffle each, and cut it into batches."""
    rng, longer = np.random.default_rng(0), store.lengths.max(1)
    buckets = np.minimum((longer - 1) // (50 // BUCKETS), BUCKETS - 1)
    shuffled = (rng.permutation(np.flatnonzero(buckets == bucket)) for bucket in range(BUCKETS))
    return [pairs[start : start + size] for pairs in shuffled for start in range(0, len(pairs) - size + 1, size)]


def stock_updates(
    model: nn.Module, store: TokenStore, batches: list[np.ndarray], amp: torch.dtype | None
) -> Iterator[int]:
    """Train on each batch, and yield its number of tokens without padding."""
    device = next(model.parameters()).device
    torch.backends.cudnn.allow_tf32 = False  # our fp32 mode does not use TF32 either
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=device.type == "cuda")
    scaler = torch.amp.GradScaler(device.type, 1024, enabled=amp == torch.float16)
    for pairs in batches:
        source, target = (torch.from_numpy(store.padded(pairs, side)).to(device) for side in (0, 1))
        with torch.autocast(device.type, amp, enabled=amp is not None):
            loss = model(source, torch.from_numpy(store.lengths[pairs, 0]), target) / len(pairs)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        scaler.step(optimizer)
        scaler.update()
        loss.item()
        yield int(store.lengths[pairs].sum())


@torch.no_grad()
def plain_beam_search(model: StockGNMT, source: Tensor, beam: int = 5) -> list[list[int]]:
    """Return each sentence's best translation. Finished hypotheses stay in the batch until all have finished."""
    count, lengths = len(source), (source != PAD).sum(1)
    memory = model.encode(source, lengths.cpu()).repeat_interleave(beam, 0)
    padding, limits = (source == PAD).repeat_interleave(beam, 0), (2 * lengths + 10).repeat_interleave(beam)
    history = source.new_full((count * beam, 1), START)
    scores = memory.new_tensor([0] + [-torch.inf] * (beam - 1)).repeat(count)
    finished, coverage = torch.zeros_like(scores, dtype=torch.bool), torch.zeros_like(padding, dtype=memory.dtype)
    states: list = [None] * len(model.decoder)
    first_rows = beam * torch.arange(count, device=source.device)
    while not finished.all():
        logits, attention = model.decode(history[:, -1:], memory, padding, states)
        coverage = coverage + attention[:, 0] * ~finished[:, None]
        log_p = logits[:, 0].log_softmax(1)
        log_p[:, [PAD, START]] = -torch.inf
        log_p[finished] = -torch.inf
        log_p[finished, PAD] = 0
        scores, chosen = (scores[:, None] + log_p).view(count, -1).topk(beam)
        parents, tokens = (chosen // log_p.shape[1] + first_rows[:, None]).flatten(), chosen.flatten() % log_p.shape[1]
        scores, coverage = scores.flatten(), coverage[parents]
        history = torch.cat([history[parents], tokens[:, None]], 1)
        finished = finished[parents] | (tokens == END) | (history.shape[1] >= limits)
        states = [(h[:, parents], c[:, parents]) for h, c in states]
    scores = scores / ((5 + (history != PAD).sum(1)) / 6) ** 0.6
    scores = scores + 0.1 * coverage.clamp(1e-38, 1).log().masked_fill(padding, 0).sum(1)
    return [
        [token for token in row if token != PAD]
        for row in history[scores.view(count, beam).argmax(1) + first_rows].tolist()
    ]
