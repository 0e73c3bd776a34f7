"""Wrap a pretrained model's tokenizer, with the start, end and language tokens that its family uses.

The *opening* is the tokens that the decoder is fed before it predicts anything. Its last token is ``vocabulary.start``.
A target is its opening, its text and an end token:

    T5, Marian               <pad>            text </s>
    FSMT                     </s>             text </s>
    M2M-100, NLLB, mBART-50  </s> <language>  text </s>
    mBART-25                 <language>       text </s>
"""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import compress
from pathlib import Path
from typing import Any

from fpharness.errors import InputError, abridge
from fpharness.translation.data.hub import read_config, using_transformers
from fpharness.translation.data.settings import TokenizerSettings
from fpharness.translation.data.text import clean
from fpharness.translation.data.tokenizers.base import BaseTokenizer, Vocabulary

_MODEL_FILES = ("config.json", "generation_config.json")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def _language_ids(backend: Any) -> dict[str, int]:
    """Return the id of each language token. Most models have none."""
    if not hasattr(backend, "src_lang"):
        return {}
    named = backend.special_tokens_map.values()
    added = {token: i for token, i in backend.get_added_vocab().items() if token not in named}
    return getattr(backend, "lang_code_to_id", added)


def _language(side: str, code: str | None, codes: Iterable[str], name: str) -> str:
    if code is not None and code in codes:
        return code
    likely = [each for each in codes if each.startswith(code or "de")] or get_close_matches(code or "", codes)
    problem = f"has no language {code!r}" if code else f"knows many languages, so name the {side} language"
    raise InputError(
        f"{name} {problem}. Add --set tokenizer.{side}_language=CODE, with one of its codes, "
        f"such as {abridge(list(dict.fromkeys([*likely, *codes])), 5)}."
    )


def _unknown_pieces(text: str, model: Any, vocabulary_ids: dict[str, int]) -> Iterator[str]:
    """Yield the pieces of ``text`` that have no id.

    sentencepiece joins a run of unknown characters into one piece, which we split again. Marian's vocabulary may also
    lack a piece that sentencepiece knows.
    """
    for piece in model.encode(text, out_type=str):
        if piece not in vocabulary_ids:
            yield from piece if model.piece_to_id(piece) == model.unk_id() else [piece]


def _target_backend(backend: Any) -> Any:
    """Return the tokenizer that encodes targets.

    FSMT needs a second one, because its tokenizer would encode targets with the source's language and vocabulary.
    """
    if not hasattr(backend, "tgt_vocab_file"):
        return backend
    languages = [backend.tgt_lang, backend.src_lang]
    files = backend.tgt_vocab_file, backend.src_vocab_file, backend.merges_file
    return type(backend)(languages, *files, backend.do_lower_case)


class PretrainedTokenizer(BaseTokenizer):
    """Wraps Hugging Face's tokenizer, which is ``backend``.

    ``files`` holds the contents of the tokenizer's files and the model's configs, which a run must save. ``ties``
    records the model's tied weights, and is filled in when the weights are loaded.
    """

    def __init__(self, folder: Path, name: str, settings: TokenizerSettings) -> None:
        self.name, self.config, self._settings = name, read_config(folder, name), settings
        self.ties: dict[str, str] = {}
        self.added = 0  # the number of pieces added for fine-tuning. Their embeddings are trained even under LoRA
        with using_transformers(f"Cannot read the tokenizer of {name}"):
            from transformers import AutoTokenizer

            self.backend: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            backend = self.backend
            self._backends = {"text": backend, "text_target": _target_backend(backend)}
            vocabularies = {"tokenizer.json", *backend.vocab_files_names.values()} - {*_SETTINGS_FILES}
            found = (folder / file for file in sorted({*_MODEL_FILES, *_SETTINGS_FILES, *vocabularies}))
            self.files = {path.name: path.read_bytes() for path in found if path.is_file()}
            # Without these files, transformers builds an empty tokenizer. ByT5 reads bytes, and needs none.
            if backend.vocab_files_names and not vocabularies & self.files.keys():
                raise InputError(f"{name} has no tokenizer. Save one there, with its save_pretrained.")
            # Older models keep their generation settings in config.json. The config object drops them, so read the
            # file.
            tables = [self.config.to_dict(), *(json.loads(self.files.get(file, "{}")) for file in _MODEL_FILES)]
            generation = {key: value for table in tables for key, value in table.items() if value is not None}
            self.languages = self._choose_languages(settings, generation)
            self._around_source = self._special_ids_around("text")
            self.opening = self._opening(generation)
        pad = backend.pad_token_id
        end = backend.sep_token_id if self.config.model_type == "fsmt" else backend.eos_token_id
        if None in (pad, end, *self.opening) or pad == end:
            raise InputError(f"{name} needs a padding token, a different end token, and a decoder_start_token_id.")
        shared = getattr(self.config, "share_encoder_decoder_embeddings", True)
        size = self.config.vocab_size if shared else self.config.decoder_vocab_size
        unknown = end if backend.unk_token_id is None else backend.unk_token_id
        self.vocabulary = Vocabulary(size, pad, unknown, self.opening[-1], end)
        self.language_tags = getattr(backend, "supported_language_codes", ())
        self.source_marks = (len(self._around_source[0]), len(self._around_source[1]))
        if positions := getattr(self.config, "max_position_embeddings", None):
            self.longest = positions - (len(self.opening) - 1)

    def with_files(self, files: Mapping[str, bytes]) -> "PretrainedTokenizer":
        """Return a tokenizer with the same settings, loaded from other files."""
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            other = PretrainedTokenizer(Path(folder), self.name, self._settings)
        other.ties, other.added = self.ties, self.added
        return other.with_prefix(self.source_prefix)

    def _choose_languages(self, settings: TokenizerSettings, generation: dict[str, Any]) -> tuple[str, str] | None:
        """Set and return the languages: those in the recipe, or else those that the model was saved with."""
        backend, ids = self.backend, _language_ids(self.backend)
        if not ids:
            if settings.source_language or settings.target_language:
                raise InputError(
                    f"{self.name} has no language tokens, so leave out tokenizer.source_language and "
                    "tokenizer.target_language. If it must be told the language, that is done with data.source_prefix."
                )
            return None
        codes = {i: code for code, i in ids.items()}
        forced = codes.get(generation.get("forced_bos_token_id") or generation.get("decoder_start_token_id") or -1)
        target = settings.target_language or forced or backend.tgt_lang
        backend.tgt_lang = _language("target", target, ids, self.name)
        backend.src_lang = _language("source", settings.source_language or backend.src_lang, ids, self.name)
        return backend.src_lang, backend.tgt_lang

    def _special_ids_around(self, side: str) -> tuple[list[int], list[int]]:
        """Return the special ids before and after a sentence. ``side`` is ``text`` or ``text_target``."""
        bare, whole = (self.backend(**{side: "a"}, add_special_tokens=flag).input_ids for flag in (False, True))
        first = next(i for i in range(len(whole)) if whole[i : i + len(bare)] == bare)
        return whole[:first], whole[first + len(bare) :]

    def _opening(self, generation: dict[str, Any]) -> list[Any]:
        before, after = self._special_ids_around("text_target")
        if self.config.model_type == "mbart" and after:  # mBART moves a target's last token to the front
            return [after[-1], *before]
        start, forced = generation.get("decoder_start_token_id"), generation.get("forced_bos_token_id")
        if self.languages:
            return [start, *(before or after[1:])]
        return [start, forced] if forced is not None else [start, *(i for i in before if i != start)]

    def __len__(self) -> int:
        return max(self.config.vocab_size, self.vocabulary.size)

    @property
    def identity(self) -> bytes:
        hashes = [hashlib.sha256(data).hexdigest() for file, data in self.files.items() if file not in _MODEL_FILES]
        return repr((hashes, self.languages, self.opening, self.longest)).encode()

    def doubts(self) -> Iterator[str]:
        """Yield a warning if the model seems to expect a source prefix that it has not been given."""
        codes = self.language_tags
        if codes and not any(self.source_prefix.startswith(code) for code in codes):
            yield (
                f"{self.name} translates into several languages, and expects one of {abridge(codes, 5)} before each "
                f"source. Add --set 'data.source_prefix={codes[0]}', or another of them."
            )
        if self.config.model_type == "t5" and not self.source_prefix:
            yield (
                "T5 was trained with its task before each source. Unless this model was fine-tuned without a task, add "
                "--set 'data.source_prefix=translate English to German:', with your languages."
            )

    def sentencepiece_of(self, target: bool) -> tuple[Any, dict[str, int]] | None:
        """Return one side's sentencepiece model and its map from pieces to ids. Only Marian and M2M-100 have those."""
        backend = self.backend
        if hasattr(backend, "spm_target"):
            vocabulary_ids = backend.target_encoder if target and backend.separate_vocabs else backend.encoder
            return backend.spm_target if target else backend.spm_source, vocabulary_ids
        return (backend.sp_model, backend.encoder) if hasattr(backend, "lang_token_to_id") else None

    def missing_characters(self, lines: Iterable[str], target: bool = False) -> list[list[str]]:
        """Return each line's unknown characters after normalization, which can turn "½" into three characters."""
        lines = [*lines]
        texts = [line if unread else "" for line, unread in zip(lines, self._have_unknown(lines, target), strict=True)]
        if found := self.sentencepiece_of(target):
            return [[*_unknown_pieces(text, *found)] for text in texts]
        if self.backend.is_fast and (normalizer := self.backend.backend_tokenizer.normalizer):
            texts = [*map(normalizer.normalize_str, texts)]
        alphabet = [*{*"".join(texts)}]
        missing = {*compress(alphabet, self._have_unknown(alphabet, target))}
        return [[character for character in text if character in missing] for text in texts]

    def _have_unknown(self, lines: list[str], target: bool) -> list[bool]:
        unknown = self.backend.unk_token_id
        return [unknown in ids for ids in self._ids("text_target" if target else "text", lines)]

    def _ids(self, side: str, lines: list[str]) -> list[list[int]]:
        return self._backends[side](**{side: lines}, add_special_tokens=False, verbose=False).input_ids if lines else []

    def _pieces_of(self, side: str, lines: Iterable[str], size: int) -> Iterator[list[int]]:
        """Yield each line's ids.

        If the text spells out the padding token, that becomes the unknown token. So does the end token in a target.
        """
        vocabulary = self.vocabulary
        banned = {vocabulary.pad, vocabulary.end} if side == "text_target" else {vocabulary.pad}
        for ids in self._ids(side, [*lines]):
            if max(ids, default=0) >= size:
                raise InputError(
                    f"The tokenizer of {self.name} gives the id {max(ids):,}, and the model has only {size:,} "
                    "embeddings. Save the model with its own tokenizer."
                )
            yield ids if banned.isdisjoint(ids) else [vocabulary.unknown if i in banned else i for i in ids]

    def encode(self, lines: Iterable[str]) -> list[list[int]]:
        start, end = self.vocabulary.start, self.vocabulary.end
        return [[start, *ids, end] for ids in self._pieces_of("text_target", lines, self.vocabulary.size)]

    def encode_sources(self, lines: Iterable[str]) -> list[list[int]]:
        before, after = self._around_source
        size = getattr(self.config, "src_vocab_size", self.config.vocab_size)
        pieces = self._pieces_of("text", self.prefixed(lines), size)
        return [[*before, *ids, *after] for ids in pieces]

    def decode(self, ids: Sequence[int]) -> str:
        return clean(self.backend.decode([*ids[1:]], skip_special_tokens=True))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [piece or "" for piece in self.backend.convert_ids_to_tokens([*ids])]  # unused ids have no piece

    def source_pieces(self, ids: Sequence[int]) -> list[str]:
        if not getattr(self.backend, "separate_vocabs", self.config.model_type == "fsmt"):
            return self.pieces(ids)
        pieces = {i: piece for piece, i in self.backend.get_vocab().items()}
        return [pieces.get(i, "") for i in ids]
