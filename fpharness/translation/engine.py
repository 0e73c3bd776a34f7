"""From lines of text to their translations, with a model that is already in memory."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager

import torch
from torch.nn.utils.rnn import pad_sequence

from fpharness.data.text import clean
from fpharness.data.tokenizer import Tokenizer
from fpharness.errors import RunError
from fpharness.models.base import TranslationModel
from fpharness.numerics.plans import describe_plan
from fpharness.numerics.tensors import device_of
from fpharness.observer import SILENT, Observer
from fpharness.precision.wrappers import wrap
from fpharness.translation.search import beam_search
from fpharness.translation.settings import SearchSettings


class Engine:
    """Takes over ``model``, which it casts to ``precision`` and puts into evaluation mode."""

    def __init__(
        self,
        model: TranslationModel,
        tokenizer: Tokenizer,
        search: SearchSettings,
        precision: str,
        layers: Mapping[str, str],
    ) -> None:
        self.model, self.tokenizer, self.search = model.eval(), tokenizer, search
        self.precision = describe_plan(precision, layers)
        self._all_fp32 = {precision, *layers.values()} == {"fp32"}
        # Inference has no use for master weights, and fp16-lean is fp16 without them.
        self._wrapper = wrap(model, "fp16-lean" if precision == "fp16" else precision, layers=layers)

    def compute(self) -> AbstractContextManager[None]:
        """The context in which the model's methods run in the engine's precision."""
        return self._wrapper.compute()

    def translate(self, lines: Iterable[str], observer: Observer = SILENT, first_line: int = 1) -> list[str]:
        """One translation for each line, in order. A blank line stays blank, and an overlong one is cut."""
        sources = self.tokenizer.encode(map(clean, lines))
        most = self.search.max_source_length
        for index, ids in enumerate(sources):
            if len(ids) - 2 > most:
                observer.note(f"Line {first_line + index} has {len(ids) - 2:,} tokens. It is cut to its first {most}.")
                sources[index] = [*ids[: most + 1], self.tokenizer.vocabulary.end]
        order = sorted((i for i, ids in enumerate(sources) if len(ids) > 2), key=lambda i: -len(sources[i]))
        translations = [""] * len(sources)
        for start in range(0, len(order), self.search.batch_size):
            rows = order[start : start + self.search.batch_size]
            for row, ids in zip(rows, self._search([sources[row] for row in rows]), strict=True):
                translations[row] = self.tokenizer.decode(ids)
            observer.progress("Translating", start + len(rows), len(order))
        return translations

    def _search(self, sources: list[list[int]]) -> list[list[int]]:
        vocabulary = self.tokenizer.vocabulary
        source = pad_sequence([torch.tensor(ids) for ids in sources], batch_first=True, padding_value=vocabulary.pad)
        try:
            with torch.no_grad(), self._wrapper.compute():
                return beam_search(self.model, source.to(device_of(self.model)), self.search, vocabulary)
        except FloatingPointError:
            remedy = "Its weights are broken." if self._all_fp32 else "Translate with --precision fp32."
            raise RunError(f"The model's output is not finite in {self.precision}. {remedy}") from None
