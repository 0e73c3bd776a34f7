"""The part of a LoRA adapter that trains the embeddings of added characters, which begin as random rows.

The embedding table stays frozen, and a learned offset is added to those rows wherever the table is read: in each
embedding, and in the output layer. The offset is stored relative to the table's standard deviation, because T5's
embeddings are hundreds of times larger than Marian's, and one learning rate must suit both.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROWS = "lora_rows"  # the name of AddedRows as a submodule of the embedding
_GAIN = 8  # a random row must move further than a pretrained weight
_SAMPLE_ROWS = 4096


class AddedRows(nn.Module):
    ids: Tensor
    scale: Tensor

    def __init__(self, rows: range, width: int) -> None:
        super().__init__()
        self._rows = rows
        self.change = nn.Parameter(torch.zeros(len(rows), width))
        self.register_buffer("ids", torch.tensor(rows))
        self.register_buffer("scale", torch.ones(()))

    def fit_to(self, table: Tensor) -> None:
        """Set ``scale`` from the table. It is a power of two, which half precision holds exactly."""
        size = float(table.detach()[:: 1 + len(table) // _SAMPLE_ROWS].double().std())
        self.scale.fill_(2.0 ** math.frexp(_GAIN * size)[1] / 2)

    def _change_like(self, other: Tensor) -> Tensor:
        return (self.change * self.scale).to(other.dtype)

    def add_to_table(self, table: Tensor) -> Tensor:
        return table.index_add(0, self.ids, self._change_like(table))

    def add_to_logits(self, logits: Tensor, states: Tensor) -> Tensor:
        return logits.index_add(-1, self.ids, F.linear(states, self._change_like(states)).to(logits.dtype))

    def add_to_embeddings(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        """Add the change in an embedding's forward hook, with the ``embed_scale`` that BART-like models apply."""
        places = inputs[0] - self._rows.start
        change = F.embedding(places.clamp(0, len(self._rows) - 1), self._change_like(output)).to(output.dtype)
        is_added = (places >= 0) & (places < len(self._rows))
        return torch.where(is_added[..., None], output + change * getattr(module, "embed_scale", 1), output)


def train_added_rows(model: Any, end: int, count: int) -> None:
    """Make the ``count`` rows before the id ``end`` trainable, in the embeddings and in the output layer."""
    head, names = model.get_output_embeddings(), {param: name for name, param in model.named_parameters()}
    for table in dict.fromkeys(layer.weight for layer in (*model.input_embeddings(), head)):
        # Marian may have two vocabularies. If a table has fewer than ``end`` rows, its last rows are the new ones.
        stop = min(end, len(table))
        rows = AddedRows(range(stop - count, stop), table.shape[1])
        model.get_submodule(names[table].removesuffix(".weight")).add_module(ROWS, rows)
        for module in model.modules():
            if isinstance(module, nn.Embedding) and module.weight is table:
                module.register_forward_hook(rows.add_to_embeddings)
        if head.weight is table:
            head.adjust_weight, head.adjust_logits = rows.add_to_table, rows.add_to_logits
