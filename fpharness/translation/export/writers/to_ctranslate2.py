"""Writes our Transformer, or a fine-tuned Hugging Face model, in CTranslate2's format."""

from pathlib import Path
from typing import Any

import numpy as np
from ctranslate2.converters.transformers import BartLoader, M2M100Loader, T5Loader
from ctranslate2.specs import TransformerSpec
from ctranslate2.specs.model_spec import NumpyVariable, Variable, visit_spec

from fpharness.errors import InputError
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.export.writers.portable import PortableModel

_FLOAT_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "float32"}
# An x86 CPU without VNNI adds pairs of INT8 products in a saturating 16-bit register. Activations go up to 255, so
# limiting the weights to 64 keeps the sum, 2 * 255 * 64, below 2**15.
_LARGEST_WEIGHT = 64
_LOADERS = {  # each model type's loader, and the values that we must add to the model's config for that loader
    "t5": (T5Loader, {}),
    "mt5": (T5Loader, {}),
    "marian": (BartLoader, {"normalize_before": False, "normalize_embedding": False}),
    "m2m_100": (M2M100Loader, {}),
    "mbart": (BartLoader, {"normalize_before": True, "normalize_embedding": True}),
    "bart": (BartLoader, {"normalize_before": False, "normalize_embedding": True}),
}


def write_ctranslate2(model: PortableModel, folder: Path, precision: str = "fp32") -> None:
    """Write a model that takes sentencepiece pieces, and adds the start and end tokens itself."""
    depths = (model.settings.layers, model.settings.decoder_depth)
    spec = TransformerSpec.from_config(depths, model.settings.heads, pre_norm=model.settings.pre_norm)
    for stack in ("encoder", "decoder"):
        _fill_stack(getattr(spec, stack), model, stack)
    for table in (spec.encoder.embeddings[0], spec.decoder.embeddings, spec.decoder.projection):
        table.weight = model.weights["embedding.weight"]
    spec.register_source_vocabulary(model.pieces)
    spec.register_target_vocabulary(model.pieces)
    config, ids = spec.config, model.vocabulary
    config.unk_token, config.bos_token, config.eos_token = (model.pieces[i] for i in (ids.unknown, ids.start, ids.end))
    config.decoder_start_token = config.bos_token
    config.add_source_bos = config.add_source_eos = True
    _save_spec(spec, folder, precision)


def _save_spec(spec: TransformerSpec, folder: Path, precision: str) -> None:
    spec.validate()
    spec.optimize(_FLOAT_TYPES[precision])
    if precision == "int8":
        visit_spec(spec, _quantize)
    spec.save(str(folder))


def _quantize(layer: Any, name: str, value: Any) -> None:
    """Quantize a weight to INT8 with one scale per row, as CTranslate2 does, but only up to ``_LARGEST_WEIGHT``."""
    key = name.rpartition("/")[2]
    if isinstance(value, Variable) and hasattr(layer, f"{key}_scale"):
        rows = value.numpy()
        scales = _LARGEST_WEIGHT / np.abs(rows).max(axis=1).clip(min=1e-30)
        setattr(layer, key, NumpyVariable(np.rint(rows * scales[:, None]).astype(np.int8)))
        setattr(layer, f"{key}_scale", NumpyVariable(scales))


def _fill_stack(spec: Any, model: PortableModel, stack: str) -> None:
    def linear(target: Any, *names: str) -> None:
        target.weight = np.concatenate([model.weights[f"{name}.weight"] for name in names])
        target.bias = np.concatenate([model.weights[f"{name}.bias"] for name in names])

    def norm(target: Any, name: str) -> None:
        target.gamma, target.beta = model.weights[f"{name}.weight"], model.weights[f"{name}.bias"]

    spec.position_encodings.encodings = model.position_table()
    if model.settings.pre_norm:
        norm(spec.layer_norm, f"{stack}_norm")
    for layer, name in zip(spec.layer, model.layers(stack), strict=True):
        blocks = [layer.self_attention, layer.ffn]
        linear(layer.self_attention.linear[0], *(f"{name}.attention.{part}" for part in ("query", "key", "value")))
        linear(layer.self_attention.linear[1], f"{name}.attention.output")
        if stack == "decoder":
            blocks.insert(1, layer.attention)
            linear(layer.attention.linear[0], f"{name}.cross.query")
            linear(layer.attention.linear[1], f"{name}.cross.key", f"{name}.cross.value")
            linear(layer.attention.linear[2], f"{name}.cross.output")
        linear(layer.ffn.linear_0, f"{name}.expand")
        linear(layer.ffn.linear_1, f"{name}.contract")
        for number, block in enumerate(blocks):
            norm(block.layer_norm, f"{name}.norms.{number}")


def write_pretrained_ctranslate2(model: Any, tokenizer: PretrainedTokenizer, folder: Path, precision: str) -> None:
    """Write a model whose user must add the special tokens to each source, as with CTranslate2's own converter.

    CTranslate2's loaders map the weights, but we set the vocabulary and the start token ourselves. Its converter would
    guess both, and assumes that the embedding of Marian's start token is zero, which is false after fine-tuning.
    """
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
    _save_spec(spec, folder, precision)


def _with_unique_names(pieces: list[str]) -> list[str]:
    """Give a unique name to each empty or repeated piece, because CTranslate2 looks tokens up by name."""
    first = {piece: i for i, piece in reversed([*enumerate(pieces)])}
    return [piece if piece and first[piece] == i else f"<spare {i}>" for i, piece in enumerate(pieces)]
