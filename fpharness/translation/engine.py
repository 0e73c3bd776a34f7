"""From lines of text to their translations, with a model that is already in memory."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from itertools import chain, islice

import torch
from torch.nn.utils.rnn import pad_sequence

from fpharness.data.text import clean
from fpharness.data.tokenizer import Tokenizer
from fpharness.errors import RunError, abridge
from fpharness.memory import explaining_memory, require_memory
from fpharness.models.base import TranslationModel
from fpharness.numerics.plans import describe_plan
from fpharness.numerics.tensors import device_of
from fpharness.observer import SILENT, Observer
from fpharness.precision.wrappers import wrap
from fpharness.translation.search import beam_search
from fpharness.translation.sentences import count_sentences, join_sentences, split_sentences
from fpharness.translation.settings import SearchSettings

_SMALLER_SEARCH = "Lower search.batch_size or search.beam_size (to translate, --batch-size or --beam-size)."
_HYPOTHESES_AT_ONCE = 2**14  # a wide beam gets smaller batches, so that memory does not grow with the product


def _name_lines(numbers: list[int]) -> str:
    return f"Line{'s' * (len(numbers) > 1)} {abridge(numbers)}"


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
        """One translation for each line, in order. A blank line stays blank, and a note says if text may be lost."""
        lines, language, split = [*map(clean, lines)], self.search.source_language, self.search.split_sentences
        parts = [split_sentences(line, language) if split else [line] for line in lines]
        numbers = [number for number, sentences in enumerate(parts, first_line) for _ in sentences]
        sources = self.tokenizer.encode(chain.from_iterable(parts))
        sources = [self._shortened(ids, number, observer) for ids, number in zip(sources, numbers, strict=True)]
        outputs = self._search_all(sources, observer)
        self._note_cut_outputs(outputs, numbers, observer)
        texts = map(self.tokenizer.decode, outputs)
        translations = [join_sentences(islice(texts, len(sentences))) for sentences in parts]
        if not split:
            self._note_paragraphs(lines, translations, first_line, observer)
        return translations

    def _shortened(self, ids: list[int], line: int, observer: Observer) -> list[int]:
        most = self.search.max_source_length
        if len(ids) - 2 <= most:
            return ids
        observer.note(
            f"Line {line} has {'a sentence of ' * bool(self.search.split_sentences)}{len(ids) - 2:,} tokens. "
            f"It is cut to its first {most}. To keep more, raise search.max_source_length."
        )
        return [*ids[: most + 1], self.tokenizer.vocabulary.end]

    def _note_cut_outputs(self, outputs: list[list[int]], numbers: list[int], observer: Observer) -> None:
        cut: dict[str, set[int]] = {}  # the lines, by the limit that they met
        for ids, number in zip(outputs, numbers, strict=True):
            if ids and ids[-1] != self.tokenizer.vocabulary.end:
                key = "max_length" if len(ids) >= self.search.max_length else "max_length_ratio"
                cut.setdefault(key, set()).add(number)
        for key, lines in cut.items():
            observer.note(
                f"{_name_lines(sorted(lines))}: the translation was cut off by the length limit, search.{key} = "
                f"{getattr(self.search, key):g}. Raise that, unless the model is repeating itself."
            )

    def _note_paragraphs(self, lines: list[str], translations: list[str], first_line: int, observer: Observer) -> None:
        """Corpora have lines of two sentences, so those are named only if their translation has fewer."""
        doubtful = []
        for number, (line, translation) in enumerate(zip(lines, translations, strict=True), first_line):
            count = count_sentences(line, self.search.source_language)
            if count > 2 or (count == 2 and count_sentences(translation, None) < 2):
                doubtful.append(number)
        if doubtful:
            observer.note(
                f"{_name_lines(doubtful)}: there are several sentences on one line, and the translation may have lost "
                "some. Translate with --split-sentences (in Python, split_sentences=True)."
            )

    def _search_all(self, sources: list[list[int]], observer: Observer) -> list[list[int]]:
        """In batches of like length. An empty source gives no ids."""
        order = sorted((i for i, ids in enumerate(sources) if len(ids) > 2), key=lambda i: -len(sources[i]))
        size = max(1, min(self.search.batch_size, _HYPOTHESES_AT_ONCE // self.search.beam_size))
        outputs: list[list[int]] = [[] for _ in sources]
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            for row, ids in zip(rows, self._search([sources[row] for row in rows]), strict=True):
                outputs[row] = ids
            observer.progress("Translating", start + len(rows), len(order))
        return outputs

    def _search(self, sources: list[list[int]]) -> list[list[int]]:
        vocabulary = self.tokenizer.vocabulary
        source = pad_sequence([torch.tensor(ids) for ids in sources], batch_first=True, padding_value=vocabulary.pad)
        device, beam = device_of(self.model), self.search.beam_size
        if device.type == "cpu":  # each hypothesis has its logits, their softmax, and its best scores and ids twice
            each = 8 * vocabulary.size + 28 * min(beam, vocabulary.size)
            require_memory(len(sources) * beam * each, f"A beam of {beam:,}", _SMALLER_SEARCH)
        try:
            with explaining_memory(_SMALLER_SEARCH), torch.no_grad(), self._wrapper.compute():
                return beam_search(self.model, source.to(device), self.search, vocabulary)
        except FloatingPointError:
            remedy = "Its weights are broken." if self._all_fp32 else "Translate with --precision fp32."
            raise RunError(f"The model's output is not finite in {self.precision}. {remedy}") from None
