"""Our own model as NumPy arrays, with the token ids of its sentencepiece file. This is the input of each writer."""

from dataclasses import dataclass

import numpy as np
import sentencepiece
import torch

from fpharness.kernels.ops.positions import add_positions
from fpharness.translation.data.tokenizers.base import Vocabulary
from fpharness.translation.data.tokenizers.learnt import Tokenizer
from fpharness.translation.models.base import TranslationModel
from fpharness.translation.models.settings import ModelSettings

_INDEXED_BY_TOKEN = ("embedding.weight", "classifier.weight", "classifier.bias")
_SPECIAL_NAMES = ("<pad>", "<unk>", "<s>", "</s>")
_MIN_POSITIONS = 1024


@dataclass(frozen=True)
class Numbering:
    """The token ids that an export uses, which are those of the sentencepiece file.

    Internally, fpharness moves the special tokens to the front and pads the vocabulary. An export undoes both, and puts
    any special token that the file lacks at the end.
    """

    our_ids: list[int]  # indexed by the export's id
    file_ids: np.ndarray  # indexed by our id
    pieces: list[str]
    vocabulary: Vocabulary

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Numbering":
        file, file_ids = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.model), tokenizer.file_ids
        order = sorted(range(len(file_ids)), key=lambda ours: (file_ids[ours] < 0, file_ids[ours]))
        pieces = file.id_to_piece(list(range(len(file))))
        for ours in order[len(file) :]:
            name = _SPECIAL_NAMES[ours]
            while name in pieces:  # the file may already use that name for an ordinary piece
                name = f"<{name}>"
            pieces.append(name)
        old = tokenizer.vocabulary
        vocabulary = Vocabulary(len(pieces), *map(order.index, (old.pad, old.unknown, old.start, old.end)))
        return cls(order, np.argsort(order), pieces, vocabulary)


@dataclass(frozen=True)
class PortableModel:
    weights: dict[str, np.ndarray]  # the state dict, in FP32
    settings: ModelSettings
    tokenizer: Tokenizer
    pieces: list[str]
    vocabulary: Vocabulary
    positions: int  # the length of the position table, for the formats that store one

    @classmethod
    def of(
        cls, model: TranslationModel, settings: ModelSettings, tokenizer: Tokenizer, longest: int = 0
    ) -> "PortableModel":
        ids = Numbering.of(tokenizer)
        weights = {name: value.float().numpy(force=True) for name, value in model.state_dict().items()}
        weights |= {name: weights[name][ids.our_ids] for name in _INDEXED_BY_TOKEN if name in weights}
        return cls(weights, settings, tokenizer, ids.pieces, ids.vocabulary, max(longest, _MIN_POSITIONS))

    def layers(self, stack: str) -> list[str]:
        """Return the names of the layers in a Transformer's ``stack``, such as ``encoder.0`` and ``encoder.1``."""
        depth = self.settings.layers if stack == "encoder" else self.settings.decoder_depth
        return [f"{stack}.{number}" for number in range(depth)]

    def position_table(self) -> np.ndarray:
        """Return our position encodings. CTranslate2 and transformers would compute theirs with other frequencies."""
        zeros = torch.zeros(1, self.positions, self.settings.hidden_size)
        return add_positions(zeros, torch.arange(self.positions))[0].numpy()
