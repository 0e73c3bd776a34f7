"""Writes our Transformer as a standard transformers model, which loads without custom code."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from fpharness.storage import write_json
from fpharness.translation.export.writers.portable import PortableModel
from fpharness.translation.export.writers.tokenizer_json import convert_tokenizer
from fpharness.translation.search.settings import SearchSettings

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}


def write_transformers(model: PortableModel, search: SearchSettings, folder: Path, precision: str = "fp32") -> None:
    """Write a Marian model, or Pegasus for pre-norm layers. Those classes compute the same function as ours."""
    tokenizer, ids = convert_tokenizer(model), model.vocabulary
    special: Any = {
        "pad_token_id": ids.pad,
        "bos_token_id": ids.start,
        "eos_token_id": ids.end,
        "decoder_start_token_id": ids.start,
    }
    config = (transformers.PegasusConfig if model.settings.pre_norm else transformers.MarianConfig)(
        vocab_size=ids.size,
        d_model=model.settings.hidden_size,
        max_position_embeddings=model.positions,
        activation_function="relu",
        scale_embedding=True,
        dropout=model.settings.dropout,
        forced_eos_token_id=None,
        **_config_sizes(model, "encoder"),
        **_config_sizes(model, "decoder"),
        **special,
    )
    with torch.random.fork_rng([]):
        hf_model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    hf_model.load_state_dict(_state_dict(model))
    hf_model._keys_to_ignore_on_save = None  # otherwise Marian drops our position table when saving
    hf_model.generation_config = transformers.GenerationConfig(
        max_length=search.max_length, suppress_tokens=[ids.pad, ids.start], **search_defaults(search), **special
    )
    hf_model.to(DTYPES[precision]).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"  # use the class's older name, so that transformers 4 can load it too
    write_json(path, json.loads(path.read_bytes()) | {"tokenizer_class": "PreTrainedTokenizerFast"})


def search_defaults(search: SearchSettings) -> dict[str, Any]:
    """Return the beam settings for a generation config.

    Greedy search gets none, because transformers rejects a length penalty without a beam.
    """
    return {"num_beams": search.beam_size, "length_penalty": search.length_penalty} if search.beam_size > 1 else {}


def _config_sizes(model: PortableModel, stack: str) -> dict[str, Any]:
    return {
        f"{stack}_layers": len(model.layers(stack)),
        f"{stack}_attention_heads": model.settings.heads,
        f"{stack}_ffn_dim": len(model.weights[f"{stack}.0.expand.bias"]),
    }


def _module_names(model: PortableModel, stack: str) -> dict[str, str]:
    """Map our module names to those of Marian and Pegasus."""
    attentions = {"attention": "self_attn"} | ({"cross": "encoder_attn"} if stack == "decoder" else {})
    layer = {"expand": "fc1", "contract": "fc2", f"norms.{len(attentions)}": "final_layer_norm"}
    for number, (ours, theirs) in enumerate(attentions.items()):
        layer[f"norms.{number}"] = f"{theirs}_layer_norm"
        layer |= {f"{ours}.{part}": f"{theirs}.{name}" for part, name in _PROJECTIONS.items()}
    names = {f"{stack}_norm": f"model.{stack}.layer_norm"} if model.settings.pre_norm else {}
    for number, prefix in enumerate(model.layers(stack)):
        names |= {f"{prefix}.{ours}": f"model.{stack}.layers.{number}.{theirs}" for ours, theirs in layer.items()}
    return names


def _state_dict(model: PortableModel) -> dict[str, torch.Tensor]:
    embedding = model.weights["embedding.weight"]
    arrays = {"model.shared.weight": embedding, "lm_head.weight": embedding}
    for stack in ("encoder", "decoder"):
        arrays[f"model.{stack}.embed_tokens.weight"] = embedding
        arrays[f"model.{stack}.embed_positions.weight"] = model.position_table()
        for ours, theirs in _module_names(model, stack).items():
            arrays |= {f"{theirs}.{kind}": model.weights[f"{ours}.{kind}"] for kind in ("weight", "bias")}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return tensors | {"final_logits_bias": torch.zeros(1, len(embedding))}
