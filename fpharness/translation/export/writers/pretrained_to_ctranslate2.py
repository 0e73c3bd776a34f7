"""Writes a fine-tuned Hugging Face model in CTranslate2's format.

CTranslate2's own loaders map the weights, but we set the vocabulary and the start token ourselves. Its converter
guesses those, and assumes that Marian starts from a zero embedding, which is false after fine-tuning.
"""

from pathlib import Path
from typing import Any

from ctranslate2.converters.transformers import BartLoader, M2M100Loader, T5Loader

from fpharness.errors import InputError
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.export.writers.to_ctranslate2 import save_spec

_LOADERS = {  # each model type's loader, and the values that we must add to the model's config for that loader
    "t5": (T5Loader, {}),
    "mt5": (T5Loader, {}),
    "marian": (BartLoader, {"normalize_before": False, "normalize_embedding": False}),
    "m2m_100": (M2M100Loader, {}),
    "mbart": (BartLoader, {"normalize_before": True, "normalize_embedding": True}),
    "bart": (BartLoader, {"normalize_before": False, "normalize_embedding": True}),
}


def write_pretrained_ctranslate2(model: Any, tokenizer: PretrainedTokenizer, folder: Path, precision: str) -> None:
    """Write the model. As with CTranslate2's own converter, its user must add the special tokens to each source."""
    if (kind := model.config.model_type) not in _LOADERS:
        raise InputError(f"A model of the type {kind} cannot be exported to ctranslate2. Use --format transformers.")
    loader, extra_config = _LOADERS[kind]
    model.config.update(extra_config)
    spec, ids = loader().get_model_spec(model), tokenizer.vocabulary
    targets = _with_unique_names(tokenizer.pieces(range(ids.size)))
    spec.register_source_vocabulary(_with_unique_names(tokenizer.source_pieces(range(model.config.vocab_size))))
    spec.register_target_vocabulary(targets)
    config = spec.config
    config.unk_token, config.eos_token = targets[ids.unknown], targets[ids.end]
    config.bos_token = config.decoder_start_token = targets[tokenizer.opening[0]]
    config.layer_norm_epsilon = getattr(model.config, "layer_norm_epsilon", None)
    save_spec(spec, folder, precision)


def _with_unique_names(pieces: list[str]) -> list[str]:
    """Give a unique name to each empty or repeated piece, because CTranslate2 looks tokens up by name."""
    first = {piece: i for i, piece in reversed([*enumerate(pieces)])}
    return [piece if piece and first[piece] == i else f"<spare {i}>" for i, piece in enumerate(pieces)]
