"""One of our own models as plain arrays, numbered as its tokenizer file is: what every format is written from."""

from dataclasses import dataclass

import numpy as np
import sentencepiece
import torch

from fpharness.kernels.ops.positions import add_positions
from fpharness.translation.data.tokenizers.learnt import Tokenizer
from fpharness.translation.data.tokenizers.vocabulary import Vocabulary
from fpharness.translation.models.base import TranslationModel
from fpharness.translation.models.settings import ModelSettings

_BY_TOKEN = ("embedding.weight", "classifier.weight", "classifier.bias")
_SPECIAL_NAMES = ("<pad>", "<unk>", "<s>", "</s>")
_POSITIONS = 1024


@dataclass(frozen=True)
class Numbering:
    """The ids are sentencepiece's own. Special tokens that its file lacks come last, and no rows pad the vocabulary."""

    ours: list[int]  # our id for each of these
    theirs: np.ndarray  # the reverse
    pieces: list[str]
    vocabulary: Vocabulary

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Numbering":
        file, file_ids = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.model), tokenizer.file_ids
        order = sorted(range(len(file_ids)), key=lambda ours: (file_ids[ours] < 0, file_ids[ours]))
        pieces = file.id_to_piece(list(range(len(file))))
        for ours in order[len(file) :]:
            name = _SPECIAL_NAMES[ours]
            while name in pieces:  # the file may have it as an ordinary piece
                name = f"<{name}>"
            pieces.append(name)
        old = tokenizer.vocabulary
        vocabulary = Vocabulary(len(pieces), *map(order.index, (old.pad, old.unknown, old.start, old.end)))
        return cls(order, np.argsort(order), pieces, vocabulary)


@dataclass(frozen=True)
class PortableModel:
    weights: dict[str, np.ndarray]  # FP32, by the names of the state dict
    settings: ModelSettings
    tokenizer: Tokenizer
    pieces: list[str]
    vocabulary: Vocabulary
    positions: int  # the longest source or translation, for a format that needs a table

    @classmethod
    def of(
        cls, model: TranslationModel, settings: ModelSettings, tokenizer: Tokenizer, longest: int = 0
    ) -> "PortableModel":
        ids = Numbering.of(tokenizer)
        weights = {name: value.float().numpy(force=True) for name, value in model.state_dict().items()}
        weights |= {name: weights[name][ids.ours] for name in _BY_TOKEN if name in weights}
        return cls(weights, settings, tokenizer, ids.pieces, ids.vocabulary, max(longest, _POSITIONS))

    def layers(self, stack: str) -> list[str]:
        """The names of the numbered modules under ``stack``, in order."""
        numbers = {
            name.removeprefix(f"{stack}.").split(".")[0] for name in self.weights if name.startswith(f"{stack}.")
        }
        return [f"{stack}.{number}" for number in range(len(numbers))]

    def position_table(self) -> np.ndarray:
        """Ours, since the sinusoids that CTranslate2 and transformers would compute have other frequencies."""
        zeros = torch.zeros(1, self.positions, self.settings.hidden_size)
        return add_positions(zeros, torch.arange(self.positions))[0].numpy()
