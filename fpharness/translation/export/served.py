"""Runs an export in its own runtime, to get its translations and its loss on held-out pairs.

The folder may come from anyone, so no code in it is ever executed, not even the example in its README. We generate that
example again from the run.
"""

import json
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from fpharness.errors import InputError
from fpharness.observer import Observer
from fpharness.translation.data.hub import using_transformers
from fpharness.translation.data.tokenizers.base import BaseTokenizer
from fpharness.translation.data.tokenizers.learnt import Tokenizer
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.export.formats import choose_format
from fpharness.translation.export.instructions import Instructions
from fpharness.translation.export.writers.portable import Numbering
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.engine import Engine

_TRANSLATION_BATCH, _SCORING_BATCH = 32, 8
_FORMAT_BY_FILE = {"model.bin": "ctranslate2", "encoder.onnx": "onnx", "config.json": "transformers"}
_UNSAFE_KEYS = ("auto_map", "attn_implementation", "quantization_config")  # these can load code

Ids = list[int]


def runtime_of(format_name: str, pretrained: bool, failure: str) -> AbstractContextManager[Any]:
    """If the export needs transformers, silence that library and prefix its errors with ``failure``."""
    return using_transformers(failure) if pretrained or format_name == "transformers" else nullcontext()


def _padded(rows: Sequence[Ids], pad: int) -> torch.Tensor:
    return pad_sequence([*map(torch.tensor, rows)], batch_first=True, padding_value=pad)


class Served:
    """An export that has been loaded with the same code that its README shows."""

    def __init__(self, instructions: Instructions, folder: Path, tokenizer: BaseTokenizer, beam_size: int) -> None:
        self._readme = instructions.run(folder, beam_size)
        self._folder, self._tokenizer = folder, tokenizer
        runtimes = {"ctranslate2": self._in_ctranslate2, "transformers": self._in_transformers, "onnx": self._in_onnx}
        self._log_probabilities = runtimes[instructions.format_name]
        self._numbering = Numbering.of(tokenizer) if isinstance(tokenizer, Tokenizer) else None
        # Some pretrained decoders start with two tokens, and our encoded targets only include the last of them.
        self._extra_start = [*tokenizer.opening[:-1]] if isinstance(tokenizer, PretrainedTokenizer) else []
        self._pad = (self._numbering or tokenizer).vocabulary.pad

    def has_our_tokenizer(self) -> bool:
        if isinstance(tokenizer := self._tokenizer, PretrainedTokenizer):
            return self._readme["tokenizer"].get_vocab() == tokenizer.backend.get_vocab()
        return isinstance(tokenizer, Tokenizer) and (self._folder / "tokenizer.model").read_bytes() == tokenizer.model

    def translate(self, lines: Sequence[str], observer: Observer) -> list[str]:
        order = sorted(range(len(lines)), key=lambda row: len(lines[row]))  # batch by length, to limit padding
        found: list[str] = []
        for start in range(0, len(lines), _TRANSLATION_BATCH):
            found += self._readme["translate"]([lines[row] for row in order[start : start + _TRANSLATION_BATCH]])
            observer.progress("Translating with the export", len(found), len(lines))
        return [found[place] for place in np.argsort(order)]

    def losses(self, pairs: Sequence[tuple[Ids, Ids]]) -> np.ndarray:
        """Return the negative log-probability of each target, given pairs of fpharness's token ids."""
        if self._numbering is not None:
            file_ids = self._numbering.file_ids
            pairs = [(file_ids[source].tolist(), file_ids[target].tolist()) for source, target in pairs]
        order = sorted(range(len(pairs)), key=lambda row: len(pairs[row][1]))
        losses = np.zeros(len(pairs))
        for start in range(0, len(pairs), _SCORING_BATCH):
            rows = order[start : start + _SCORING_BATCH]
            sources, targets = ([pairs[row][side] for row in rows] for side in (0, 1))
            found = self._log_probabilities(sources, [self._extra_start + target for target in targets])
            for row, target, values in zip(rows, targets, found, strict=True):
                losses[row] = -sum(values[len(self._extra_start) :][: len(target) - 1])
        return losses

    def _in_ctranslate2(self, sources: list[Ids], targets: list[Ids]) -> list[list[float]]:
        # CTranslate2 takes pieces, and adds the start and end tokens itself. The exception is a pretrained model's
        # source, which must already have its special tokens.
        if isinstance(self._tokenizer, PretrainedTokenizer):
            source_pieces = [self._tokenizer.source_pieces(ids) for ids in sources]
            target_pieces = [self._tokenizer.pieces(ids[1:-1]) for ids in targets]
        else:
            assert self._numbering is not None
            source_pieces = [[self._numbering.pieces[i] for i in ids[1:-1]] for ids in sources]
            target_pieces = [[self._numbering.pieces[i] for i in ids[1:-1]] for ids in targets]
        results = self._readme["translator"].score_batch(source_pieces, target_pieces, max_input_length=0)
        return [result.log_probs for result in results]

    @torch.no_grad()
    def _in_transformers(self, sources: list[Ids], targets: list[Ids]) -> list[list[float]]:
        source, target = _padded(sources, self._pad), _padded(targets, self._pad)
        logits = self._readme["model"](source, source != self._pad, decoder_input_ids=target[:, :-1]).logits
        return [
            rows.float().log_softmax(1).gather(1, ids[1:, None])[:, 0].tolist()
            for rows, ids in zip(logits, target, strict=True)
        ]

    def _in_onnx(self, sources: list[Ids], targets: list[Ids]) -> list[list[float]]:
        run, target, steps = self._readme["run"], _padded(targets, self._pad).numpy(), []
        state = run(self._readme["encoder"], {"source": _padded(sources, self._pad).numpy()})
        for tokens, labels in zip(target.T, target.T[1:], strict=False):
            results = run(self._readme["decoder"], {"tokens": tokens.copy(), **state})
            steps.append(results["log_probs"][np.arange(len(labels)), labels])
            state = {name: results.get(f"next_{name}", value) for name, value in state.items()}
        return np.transpose(steps).tolist()


def format_of(folder: Path) -> str:
    if found := [name for file, name in _FORMAT_BY_FILE.items() if (folder / file).is_file()]:
        return found[0]
    raise InputError(f"{folder} is not an exported model: it has none of {', '.join(_FORMAT_BY_FILE)}.")


def weights_of(folder: Path) -> str | None:
    """Return which checkpoint an export holds, such as "the last weights (update 800)", if its README still says so."""
    if not (readme := folder / "README.md").is_file():
        return None
    text = readme.read_text("utf-8", "replace")
    found = re.search(r"exported by fpharness \S+ It has ([\w (),.-]+), in \w+\.", text)
    return found[1] if found else None


def open_export(folder: Path, engine: Engine, recipe: Recipe) -> Served:
    """Load an export of the run whose model is ``engine``. Call this inside ``runtime_of``."""
    choose_format(name := format_of(folder), "fp32", recipe.model)
    try:
        configs = {file.name: json.loads(file.read_bytes()) for file in folder.glob("*config.json")}
        text = json.dumps(list(configs.values()))  # search the text, to find a key at any depth
        if keys := [key for key in _UNSAFE_KEYS if f'{key}"' in text]:
            raise InputError(f"A config in {folder} has {keys[0]}, which can run code. fpharness never writes that.")
        precision = "bf16" if configs.get("config.json", {}).get("dtype") == "bfloat16" else "fp32"
        instructions = Instructions(engine, recipe, name, precision)
        served = Served(instructions, folder, engine.tokenizer, engine.search.beam_size)
        same_tokenizer = served.has_our_tokenizer()
    except InputError:
        raise
    except Exception as error:  # each runtime raises its own error types
        raise InputError(f"{name} cannot load {folder}: {error}") from error
    if not same_tokenizer:
        raise InputError(f"{folder} has a different tokenizer from the run, so their losses cannot be compared.")
    return served
