"""A model class of one's own. Train it with --set model.arch=docs/gru_model.py:GRUModel."""

import torch.nn.functional as F
from torch import Tensor, nn

from fpharness import TranslationModel


class GRUModel(TranslationModel):
    def __init__(self, vocab_size: int, hidden_size: int, dropout: float = 0.0) -> None:
        super().__init__(vocab_size, hidden_size)  # makes self.embedding and self.classifier
        self.encoder = nn.GRU(hidden_size, hidden_size, batch_first=True)
        self.decoder = nn.GRU(hidden_size, hidden_size, batch_first=True)
        self.dropout = nn.Dropout(dropout)

    def encode(self, source: Tensor) -> Tensor:
        return self.encoder(self.dropout(self.embedding(source)))[0]

    def decode(self, memory: Tensor, source: Tensor, target: Tensor) -> Tensor:
        states = self.decoder(self.dropout(self.embedding(target)))[0]
        unpadded = (source != 0)[:, None]
        return states + F.scaled_dot_product_attention(states, memory, memory, unpadded)
