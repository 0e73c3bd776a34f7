"""Translates lines of text with a model that is already in memory: it splits, tokenizes, batches and searches."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import chain, compress, islice
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from fpharness.errors import InputError, RunError
from fpharness.kernels.context import context_with
from fpharness.kernels.dispatch.half_copies import Copies
from fpharness.machine.memory import explaining_memory, require_memory
from fpharness.numerics.plans import describe_plan
from fpharness.numerics.tensors import device_of
from fpharness.observer import SILENT, Observer
from fpharness.precision.settings import PlanSettings
from fpharness.precision.wrappers import wrap
from fpharness.translation.data.text import clean
from fpharness.translation.data.tokenizers.base import BaseTokenizer, name_characters
from fpharness.translation.models.base import TranslationModel
from fpharness.translation.search.ensemble import Compute, Ensemble
from fpharness.translation.search.results import Translation, best_of_line, samples_of_line
from fpharness.translation.search.sampling import sample
from fpharness.translation.search.search import Hypothesis, beam_search
from fpharness.translation.search.sentences import count_sentences, split_sentences
from fpharness.translation.search.settings import Sampling, SearchSettings
from fpharness.translation.search.tags import Tags

_MAX_TRANSLATIONS = 1024  # per line, which is also the largest beam size
_SMALLER_SEARCH = "Lower search.batch_size or search.beam_size (with `translate`, --batch-size or --beam-size)."
_HYPOTHESES_AT_ONCE = 2**14  # the limit on batch size times beam size, which bounds the memory

Place = tuple[int, int]  # a sentence's line number and its index in that line, which together seed its samples


def _within_positions(search: SearchSettings, tokenizer: BaseTokenizer) -> SearchSettings:
    """Lower the length limits to the longest sequence that a pretrained model supports."""
    if tokenizer.longest is None:
        return search
    limits = {"max_length": tokenizer.longest, "max_source_length": tokenizer.longest - sum(tokenizer.source_marks)}
    return search.model_copy(update={key: min(getattr(search, key), limit) for key, limit in limits.items()})


class Engine:
    """Translates with a model, which it casts in place to the modes of ``plan`` and puts in evaluation mode.

    Call the model's methods inside ``compute()``, so that they run in those modes.
    """

    def __init__(
        self,
        model: TranslationModel,
        tokenizer: BaseTokenizer,
        search: SearchSettings,
        plan: PlanSettings,
        tags: Sequence[str] = (),
    ) -> None:
        self.tags = Tags.of_model(tags, tokenizer)
        self.enforced_tags: list[Tags] = []  # a user's text is checked against each of these
        self.model, self.tokenizer, self.search = model.eval(), tokenizer, _within_positions(search, tokenizer)
        precision, layers, target = plan.mode, plan.layers, plan.target
        self.precision = describe_plan(precision, layers, target)
        self._all_fp32 = {precision, *layers.values()} == {"fp32"}
        # Inference needs no master weights, and a lean mode gives the same results without them.
        mode = f"{precision}-lean" if precision in ("fp16", "bf16") else precision
        self.compute: Compute = wrap(model, mode, layers=layers, modes=plan.modes, target=target).compute

    def join(self, others: Sequence["Engine"]) -> None:
        """Make this engine an ensemble with others that have the same tokenizer. Each model keeps its precision."""
        engines = [self, *others]
        self.model, self.compute = Ensemble([(each.model, each.compute) for each in engines]), nullcontext
        self.precision = " and ".join(dict.fromkeys(each.precision for each in engines))
        self._all_fp32 = all(each._all_fp32 for each in engines)
        for other in others:
            self.enforced_tags += other.enforced_tags
            self.search = _within_positions(self.search, other.tokenizer)

    def translate(
        self, lines: Iterable[str], observer: Observer = SILENT, sampling: Sampling | None = None
    ) -> list[str]:
        """Return one translation for each line. A blank line stays blank. ``observer`` is warned if text is cut off."""
        return [found[0].text if found else "" for found in self.n_best(lines, 1, observer, sampling)]

    def n_best(
        self, lines: Iterable[str], count: int, observer: Observer, sampling: Sampling | None, first_line: int = 1
    ) -> list[list[Translation]]:
        """Return the ``count`` best translations of each line, or that many samples. A blank line has none."""
        if not (isinstance(count, int) and 1 <= count <= _MAX_TRANSLATIONS):
            raise InputError(f"A line can have from 1 to {_MAX_TRANSLATIONS:,} translations, not {count}.")
        lines, language, split = [*map(clean, lines)], self.search.source_language, self.search.split_sentences
        self.check_tags(lines, first_line)
        tagged = [*map(self.tags.split, lines)]
        parts = [
            [f"{tag} {part}".lstrip() for part in (split_sentences(text, language) if split else [text]) if part]
            for tag, text in tagged
        ]
        places = [(number, i) for number, sentences in enumerate(parts, first_line) for i in range(len(sentences))]
        numbers = [number for number, _ in places]
        sources = self.encode_sources(chain.from_iterable(parts), numbers, observer)
        outputs = self._search_in_batches(sources, places, count, sampling, observer)
        self._note_cut_outputs(outputs, numbers, observer)
        by_sentence = ([*map(self._translation, hypotheses)] for hypotheses in outputs)
        by_line = ([found for found in islice(by_sentence, len(sentences)) if found] for sentences in parts)
        translations = [samples_of_line(found) if sampling else best_of_line(found, count) for found in by_line]
        if not split:
            best = [found[0].text if found else "" for found in translations]
            self._note_paragraphs([text for _, text in tagged], best, first_line, observer)
        return translations

    def check_tags(self, lines: Sequence[str], first_line: int) -> None:
        for tags in self.enforced_tags:
            tags.check(lines, first_line)

    def encode_sources(self, sentences: Iterable[str], numbers: Sequence[int], observer: Observer) -> list[list[int]]:
        """Return the token ids of cleaned sentences. ``numbers`` are their line numbers, for the warnings."""
        sentences = [*sentences]
        self.note_missing_characters(sentences, numbers, observer)
        limit, sources = self.search.max_source_length, self.tokenizer.encode_sources(sentences)
        too_long = (len(ids) - sum(self.tokenizer.source_marks) > limit for ids in sources)
        if lines := sorted({*compress(numbers, too_long)}):
            subject = "a sentence" if self.search.split_sentences else "the source"
            observer.note_lines(
                lines, f"{subject} is cut to its first {limit} tokens. To keep more, raise search.max_source_length."
            )
        return [self.tokenizer.shortened_source(ids, limit) for ids in sources]

    def note_missing_characters(
        self, sentences: Iterable[str], numbers: Sequence[int], observer: Observer, target: bool = False
    ) -> None:
        missing = self.tokenizer.missing_characters(sentences, target)
        if lines := sorted({*compress(numbers, missing)}):
            side, characters = "target" if target else "source", dict.fromkeys(chain.from_iterable(missing))
            problem = f"the {side} has characters that the model's tokenizer lacks, so it reads them as unknown:"
            observer.note_lines(lines, problem, name_characters(characters))

    def not_finite(self) -> RunError:
        remedy = "Its weights are broken." if self._all_fp32 else "Translate with --precision fp32."
        return RunError(f"The model's output is not finite in {self.precision}. {remedy}")

    def _translation(self, hypothesis: Hypothesis) -> Translation:
        ids, log_probability, score = hypothesis
        finished = ids[-1] == self.tokenizer.vocabulary.end
        pieces = tuple(self.tokenizer.pieces(ids[1 : len(ids) - finished]))
        return Translation(self.tokenizer.decode(ids), log_probability, score, pieces, finished)

    def _note_cut_outputs(self, outputs: list[list[Hypothesis]], numbers: list[int], observer: Observer) -> None:
        cut: dict[str, set[int]] = {}  # line numbers, by the setting that cut them off
        for hypotheses, number in zip(outputs, numbers, strict=True):
            if hypotheses and (ids := hypotheses[0].ids)[-1] != self.tokenizer.vocabulary.end:
                key = "max_length" if len(ids) >= self.search.max_length else "max_length_ratio"
                cut.setdefault(key, set()).add(number)
        for key, lines in cut.items():
            observer.note_lines(
                sorted(lines),
                f"the translation was cut off by the length limit, search.{key} = {getattr(self.search, key):g}. "
                "Raise that, unless the model is repeating itself.",
            )

    def _note_paragraphs(self, lines: list[str], translations: list[str], first_line: int, observer: Observer) -> None:
        """Warn about lines with several sentences. With exactly two, warn only if the translation has fewer."""
        doubtful = []
        for number, (line, translation) in enumerate(zip(lines, translations, strict=True), first_line):
            count = count_sentences(line, self.search.source_language)
            if count > 2 or (count == 2 and count_sentences(translation, None) < 2):
                doubtful.append(number)
        if doubtful:
            observer.note_lines(
                doubtful,
                "there are several sentences on one line, and the translation may have lost some. "
                "Translate with --split-sentences (in Python, split_sentences=True).",
            )

    def _search(
        self, source: torch.Tensor, places: list[Place], count: int, sampling: Sampling | None
    ) -> list[list[Hypothesis]]:
        if sampling is None:
            settings = self.search.model_copy(update={"beam_size": max(count, self.search.beam_size)})
            return beam_search(self.model, source, settings, self.tokenizer.vocabulary, count)
        keys = [(*place, index) for place in places for index in range(count)]
        source = source.repeat_interleave(count, 0)
        drawn = sample(self.model, source, keys, sampling, self.search, self.tokenizer.vocabulary)
        return [drawn[start : start + count] for start in range(0, len(drawn), count)]

    def _search_in_batches(
        self, sources: list[list[int]], places: list[Place], count: int, sampling: Sampling | None, observer: Observer
    ) -> list[list[Hypothesis]]:
        """Search in batches of sources of similar length. An empty source gets no hypotheses."""
        beam = count if sampling else max(count, self.search.beam_size)
        vocabulary, device = self.tokenizer.vocabulary, device_of(self.model)
        (empty,) = self.tokenizer.encode_sources([""])
        order = sorted((i for i, ids in enumerate(sources) if ids != empty), key=lambda i: -len(sources[i]))
        size = max(1, min(self.search.batch_size, _HYPOTHESES_AT_ONCE // beam))
        if device.type == "cpu":
            # Each hypothesis needs memory for its logits, their softmax, and two copies of its top scores and ids.
            bytes_each = 8 * vocabulary.size + 28 * min(beam, vocabulary.size)
            require_memory(min(size, len(order)) * beam * bytes_each, f"A beam of {beam:,}", _SMALLER_SEARCH)
        outputs: list[list[Hypothesis]] = [[] for _ in sources]
        # No weight changes during a search, so its half, packed and quantized copies are made once for all batches.
        copies = Copies()
        caches: dict[str, Any] = {"prepacked_layers": {}, "rounded_weights": {}}
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            source = pad_sequence([torch.tensor(sources[row]) for row in rows], True, vocabulary.pad)
            try:
                with (
                    explaining_memory(_SMALLER_SEARCH),
                    torch.no_grad(),
                    context_with(copies=copies),
                    self.compute(),
                    context_with(**caches),
                ):
                    found = self._search(source.to(device), [places[row] for row in rows], count, sampling)
            except FloatingPointError:
                raise self.not_finite() from None
            for row, hypotheses in zip(rows, found, strict=True):
                outputs[row] = hypotheses
            observer.progress("Translating", start + len(rows), len(order))
        return outputs
