"""A fine-tuned model as a CTranslate2 model.

The library's loaders place the weights. The vocabulary and the start are ours: its converter guesses them, and takes
Marian's start to be a zero embedding, which fine-tuning has moved.
"""

from pathlib import Path
from typing import Any

from ctranslate2.converters.transformers import BartLoader, M2M100Loader, T5Loader

from fpharness.errors import InputError
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.export.writers.to_ctranslate2 import save_spec

_LOADERS = {  # each with what the loader reads from a config, and the family's configs do not say
    "t5": (T5Loader, {}),
    "mt5": (T5Loader, {}),
    "marian": (BartLoader, {"normalize_before": False, "normalize_embedding": False}),
    "m2m_100": (M2M100Loader, {}),
    "mbart": (BartLoader, {"normalize_before": True, "normalize_embedding": True}),
    "bart": (BartLoader, {"normalize_before": False, "normalize_embedding": True}),
}


def write_pretrained_ctranslate2(stock: Any, tokenizer: PretrainedTokenizer, folder: Path, precision: str) -> None:
    """As in CTranslate2's own conversions, the caller's tokenizer adds a source's special tokens."""
    if (kind := stock.config.model_type) not in _LOADERS:
        raise InputError(f"A model of the type {kind} cannot be exported to ctranslate2. Use --format transformers.")
    loader, facts = _LOADERS[kind]
    stock.config.update(facts)
    spec, ids = loader().get_model_spec(stock), tokenizer.vocabulary
    targets = _distinct(tokenizer.pieces(range(ids.size)))
    spec.register_source_vocabulary(_distinct(tokenizer.source_pieces(range(stock.config.vocab_size))))
    spec.register_target_vocabulary(targets)
    config = spec.config
    config.unk_token, config.eos_token = targets[ids.unknown], targets[ids.end]
    config.bos_token = config.decoder_start_token = targets[tokenizer.opening[0]]
    config.layer_norm_epsilon = getattr(stock.config, "layer_norm_epsilon", None)
    save_spec(spec, folder, precision)


def _distinct(pieces: list[str]) -> list[str]:
    """CTranslate2 knows a token by its name, and a spare embedding has none, or the unknown token's."""
    first = {piece: i for i, piece in reversed([*enumerate(pieces)])}
    return [piece if piece and first[piece] == i else f"<spare {i}>" for i, piece in enumerate(pieces)]
