"""Converts a fine-tuned model back to its original transformers class, and saves it."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from fpharness.precision.planning import own_list
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.export.writers.to_transformers import DTYPES, search_defaults
from fpharness.translation.models.pretrained import blank_model
from fpharness.translation.search.engine import Engine
from fpharness.translation.search.settings import SearchSettings
from fpharness.translation.training.pretrained.lora import base_of, merged


def write_pretrained(engine: Engine, search: SearchSettings, format_name: str, folder: Path, precision: str) -> None:
    """Write the model with any LoRA adapter merged in. Save the tokenizer with the run's languages as defaults."""
    tokenizer = engine.tokenizer
    assert isinstance(tokenizer, PretrainedTokenizer)
    hf_model = blank_model(tokenizer.config, tokenizer.ties).eval().requires_grad_(False)
    weights = dict(merged(base_of(engine.model) | engine.model.state_dict()))
    hf_model.load_state_dict(weights | {name: weights[first] for name, first in tokenizer.ties.items()})
    del weights  # with an adapter, this is a whole copy of the model
    if tokenizer.languages:
        tokenizer.backend.init_kwargs.update(zip(("src_lang", "tgt_lang"), tokenizer.languages, strict=True))
    tokenizer.backend.save_pretrained(folder)
    if format_name == "transformers":
        _save_for_transformers(hf_model, tokenizer, search, folder, precision)
    else:
        from fpharness.translation.export.writers.to_ctranslate2 import write_pretrained_ctranslate2

        write_pretrained_ctranslate2(hf_model, tokenizer, folder, precision)


def _save_for_transformers(
    hf_model: Any, tokenizer: PretrainedTokenizer, search: SearchSettings, folder: Path, precision: str
) -> None:
    """Save the model, and replace its generation config with one that has our start tokens and search settings."""
    ids = tokenizer.vocabulary
    first, *forced = tokenizer.opening
    hf_model.generation_config = GenerationConfig(
        pad_token_id=ids.pad,
        eos_token_id=ids.end,
        decoder_start_token_id=first,
        forced_bos_token_id=next(iter(forced), None),
        max_length=search.max_length + len(forced),
        bad_words_ids=[[i] for i in ids.never_generated],  # suppress_tokens would also ban the forced token
        **search_defaults(search),
    )
    if getattr(hf_model.config, "scale_decoder_outputs", True) is False and "lm_head.weight" not in tokenizer.ties:
        # For Flan-T5, transformers 4 reads this one flag as both "do not scale the outputs" and "do not tie the head".
        hf_model.config.tie_word_embeddings = False
    fp32_modules = set(own_list(hf_model))
    for name, weight in hf_model.named_parameters():
        if fp32_modules.isdisjoint(name.split(".")):
            weight.data = weight.data.to(DTYPES[precision])
    hf_model._keys_to_ignore_on_save = None  # Marian would drop its position table, which may be a custom one
    hf_model.save_pretrained(folder)
