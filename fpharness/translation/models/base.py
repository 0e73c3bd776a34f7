"""The interface that training and search need from a model."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fpharness.kernels.ops.kv_cache import KVCache
from fpharness.kernels.ops.r_drop import r_drop_terms
from fpharness.translation.models.layers import Classifier, Embedding


@dataclass
class DecoderState:
    """The state of a beam search between steps, for B sentences with K hypotheses each."""

    shared: list[Tensor]  # each [B, ...]: the same for all of a sentence's hypotheses
    own: list[Tensor]  # each [B, K, ...]: separate for each hypothesis
    caches: list[KVCache] = field(default_factory=list)  # never reordered, since hypotheses refer to rows by index

    def select(self, sentences: Tensor, parents: Tensor) -> "DecoderState":
        """Reorder the beams. Keep only ``sentences`` [b] and, for each of those, the hypotheses ``parents`` [b, k]."""
        shared = self.shared if len(sentences) == len(self.shared[0]) else [part[sentences] for part in self.shared]
        rows = [(sentences[:, None] * part.shape[1] + parents).flatten() for part in self.own[:1]]
        own = [part.flatten(0, 1).index_select(0, rows[0]).unflatten(0, parents.shape) for part in self.own]
        return DecoderState(shared, own, self.caches)


class TranslationModel(nn.Module):
    """The base class of all models. It has ``embedding`` and ``classifier``; subclasses add ``encode`` and ``decode``.

    Token ids are batch-first, and padded on the right with ``pad_id``. Sources and targets both have start and end
    tokens. Training calls ``forward``. Search calls ``start_search``, ``search_step`` and ``classifier``.
    """

    pad_id = 0
    # True if every matmul calls our kernels directly, so torch's functions need no interception. The wrapper ignores an
    # inherited value, so each subclass must set this itself.
    calls_kernels = False

    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.embedding = Embedding(vocab_size, hidden_size)
        self.classifier = Classifier(hidden_size, vocab_size)

    def get_output_embeddings(self) -> nn.Module:
        """Return the output layer. The method's name follows Hugging Face."""
        return self.classifier

    def encode(self, source: Tensor) -> Tensor:
        """Encode source ids [B, S] into the memory [B, S, hidden_size]."""
        raise NotImplementedError

    def decode(self, memory: Tensor, source: Tensor, target: Tensor) -> Tensor:
        """Return states [B, T, hidden_size] that predict each next token of ``target`` [B, T]. It must be causal."""
        raise NotImplementedError

    def forward(
        self,
        source: Tensor,
        target: Tensor | None = None,
        positions: Tensor | None = None,
        memory: Tensor | None = None,
        r_drop: bool = False,
    ) -> Tensor | tuple[Tensor, ...]:
        """Return the negative log-likelihood and the label-smoothing term, summed over ``positions``.

        ``positions`` has the flat indices of the labels that are not padding. With ``r_drop``, the second half of the
        batch repeats the first, and a third term is the KL divergence between the two halves. Without a ``target``,
        return the encoder's output, which the next stage of a pipeline passes back in as ``memory``.
        """
        memory = self.encode(source) if memory is None else memory
        if target is None or positions is None:
            return memory
        states = self.decode(memory, source, target[:, :-1]).flatten(0, 1).index_select(0, positions)
        labels = target[:, 1:].flatten()[positions]
        return r_drop_terms(self.classifier(states), labels) if r_drop else self.classifier(states, labels)

    def start_search(self, source: Tensor) -> DecoderState:
        """Encode ``source``, and return the state of one empty hypothesis for each sentence."""
        return DecoderState([self.encode(source), source], [source.new_empty(len(source), 1, 0)])

    def search_step(self, tokens: Tensor, state: DecoderState) -> tuple[Tensor, Tensor | None, DecoderState]:
        """Decode ``tokens`` [B, K]. Return states [B, K, H], attention weights [B, K, S] or None, and the new state.

        By default, each whole prefix is decoded again. The built-in models override this to decode incrementally.
        """
        prefixes = torch.cat([state.own[0], tokens[:, :, None]], 2)
        memory, source = (part.repeat_interleave(tokens.shape[1], 0) for part in state.shared)
        states = self.decode(memory, source, prefixes.flatten(0, 1))[:, -1]
        return states.unflatten(0, tokens.shape), None, DecoderState(state.shared, [prefixes])
