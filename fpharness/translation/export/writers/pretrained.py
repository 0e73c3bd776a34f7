"""A fine-tuned model, back in the class that it came from."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from fpharness.precision.planning import own_list
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.export.writers.to_transformers import DTYPES, search_defaults
from fpharness.translation.models.base import TranslationModel
from fpharness.translation.models.pretrained import blank_model
from fpharness.translation.search.settings import SearchSettings
from fpharness.translation.training.pretrained.lora import base_of, merged


def stock_model(model: TranslationModel, tokenizer: PretrainedTokenizer) -> Any:
    stock, weights = blank_model(tokenizer.config, tokenizer.ties), dict(merged(base_of(model) | model.state_dict()))
    stock.load_state_dict(weights | {name: weights[first] for name, first in tokenizer.ties.items()})
    return stock.eval().requires_grad_(False)


def write_tokenizer(tokenizer: PretrainedTokenizer, folder: Path) -> None:
    """It opens with the run's languages."""
    if tokenizer.languages:
        tokenizer.backend.init_kwargs.update(zip(("src_lang", "tgt_lang"), tokenizer.languages, strict=True))
    tokenizer.backend.save_pretrained(folder)


def write_stock_model(
    stock: Any, tokenizer: PretrainedTokenizer, search: SearchSettings, folder: Path, precision: str
) -> None:
    """``generate`` then opens a translation as we do, and has none of the original's rules of search."""
    ids, (first, *forced) = tokenizer.vocabulary, tokenizer.opening
    stock.generation_config = GenerationConfig(
        pad_token_id=ids.pad,
        eos_token_id=ids.end,
        decoder_start_token_id=first,
        forced_bos_token_id=next(iter(forced), None),
        max_length=search.max_length + len(forced),
        bad_words_ids=[[i] for i in ids.never_generated],  # suppress_tokens would ban the forced one too
        **search_defaults(search),
    )
    if getattr(stock.config, "scale_decoder_outputs", True) is False and "lm_head.weight" not in tokenizer.ties:
        stock.config.tie_word_embeddings = False  # how Flan-T5 says both to transformers 4, which else ties the head
    kept = set(own_list(stock))
    for name, weight in stock.named_parameters():
        if kept.isdisjoint(name.split(".")):
            weight.data = weight.data.to(DTYPES[precision])
    stock._keys_to_ignore_on_save = None  # a Marian model may have a position table of its own
    stock.save_pretrained(folder)
