"""What the loop and the search need of a model."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fpharness.kernels.ops.kv_cache import KVCache
from fpharness.kernels.ops.r_drop import r_drop_terms
from fpharness.translation.models.layers import Classifier, Embedding


@dataclass
class DecoderState:
    """What a search carries from step to step, for B sentences with K hypotheses each."""

    shared: list[Tensor]  # each [B, ...]: the same for all of a sentence's hypotheses
    own: list[Tensor]  # each [B, K, ...]
    caches: list[KVCache] = field(default_factory=list)  # of all hypotheses together

    def select(self, sentences: Tensor, parents: Tensor) -> "DecoderState":
        """Keep ``sentences`` [b] and, for each, continue its hypotheses ``parents`` [b, k]."""
        shared = self.shared if len(sentences) == len(self.shared[0]) else [part[sentences] for part in self.shared]
        rows = [(sentences[:, None] * part.shape[1] + parents).flatten() for part in self.own[:1]]
        own = [part.flatten(0, 1).index_select(0, rows[0]).unflatten(0, parents.shape) for part in self.own]
        return DecoderState(shared, own, self.caches)


class TranslationModel(nn.Module):
    """The base of every model: ``embedding`` and ``classifier``, around a subclass's ``encode`` and ``decode``.

    Ids are batch first, and padded on the right with ``pad_id``. Both sides begin with the start token and close
    with the end. The loop needs ``forward``, and the search ``start_search``, ``search_step`` and ``classifier``.
    """

    pad_id = 0
    calls_kernels = False  # for every product, so that torch's functions need no rules. It is not inherited

    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.embedding = Embedding(vocab_size, hidden_size)
        self.classifier = Classifier(hidden_size, vocab_size)

    def get_output_embeddings(self) -> nn.Module:
        """The output layer, by Hugging Face's name for it."""
        return self.classifier

    def encode(self, source: Tensor) -> Tensor:
        """From source ids [B, S] to the memory [B, S, hidden_size]."""
        raise NotImplementedError

    def decode(self, memory: Tensor, source: Tensor, target: Tensor) -> Tensor:
        """The states [B, T, hidden_size] that predict the token after each of ``target`` [B, T], without peeking."""
        raise NotImplementedError

    def forward(
        self,
        source: Tensor,
        target: Tensor | None = None,
        positions: Tensor | None = None,
        memory: Tensor | None = None,
        r_drop: bool = False,
    ) -> Tensor | tuple[Tensor, ...]:
        """The summed likelihood and smoothing terms at ``positions``, the flat indices of unpadded labels.

        A pipeline's first stage gives no ``target`` and gets the memory, which its second stage passes in. With
        ``r_drop``, the batch's second half repeats its first, and a third term is the divergence between them.
        """
        memory = self.encode(source) if memory is None else memory
        if target is None or positions is None:
            return memory
        states = self.decode(memory, source, target[:, :-1]).flatten(0, 1).index_select(0, positions)
        labels = target[:, 1:].flatten()[positions]
        return r_drop_terms(self.classifier(states), labels) if r_drop else self.classifier(states, labels)

    def start_search(self, source: Tensor) -> DecoderState:
        """Encode ``source``, and give the state of one empty hypothesis for each sentence."""
        return DecoderState([self.encode(source), source], [source.new_empty(len(source), 1, 0)])

    def search_step(self, tokens: Tensor, state: DecoderState) -> tuple[Tensor, Tensor | None, DecoderState]:
        """Feed ``tokens`` [B, K]. Return the states [B, K, H], any attention [B, K, S], and the next search state.

        This default decodes each whole prefix again. The built-in models keep their state instead.
        """
        prefixes = torch.cat([state.own[0], tokens[:, :, None]], 2)
        memory, source = (part.repeat_interleave(tokens.shape[1], 0) for part in state.shared)
        states = self.decode(memory, source, prefixes.flatten(0, 1))[:, -1]
        return states.unflatten(0, tokens.shape), None, DecoderState(state.shared, [prefixes])
