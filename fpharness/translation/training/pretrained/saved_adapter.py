"""Merging a LoRA adapter, as saved by peft, into the weights of its base model."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch

from fpharness.errors import InputError, abridge
from fpharness.extras import require
from fpharness.translation.data.hub import using_transformers

_EMBEDDING = re.compile(r"\.(shared|embed_tokens|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$")
_SAVED_TWICE = re.compile(r"\.(modules_to_save|token_adapter)\.")  # peft writes these under a second name


def merge_adapter(model: Any, folder: Path, name: str) -> Any:
    """Return a plain model that computes what ``model`` does with the adapter. Its vocabulary may be larger."""
    require(f"{name} is a LoRA adapter, and merging it", "peft")
    with (
        using_transformers(f"Cannot merge the LoRA adapter {name}"),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng([]),
    ):
        import peft

        torch.default_generator.manual_seed(0)  # some kinds of LoRA use a randomized SVD of the base as they load

        config: Any = peft.LoraConfig.from_pretrained(str(folder))
        config.megatron_config = None  # otherwise peft would import whichever module the adapter names
        weights = peft.load_peft_weights(str(folder), device="cpu")
        rows = max((len(weight) for key, weight in weights.items() if _EMBEDDING.search(key)), default=None)
        if rows not in (None, model.config.vocab_size):  # it was trained with added tokens
            _resize(model, rows)
        adapted = peft.PeftModel(model, config).eval()
        report: Any = peft.set_peft_model_state_dict(adapted, weights)
        spare = [key for key in report.unexpected_keys if not _SAVED_TWICE.search(key)]
        if unfit := spare + [key for key in report.missing_keys if ".lora_" in key]:
            raise InputError(f"The LoRA adapter {name} does not fit its base or its config, at {abridge(unfit)}.")
        for layer in adapted.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                # Clone the base weight, so that merging does not change any other layer that is tied to it.
                base: Any = layer.get_base_layer()
                base.weight = torch.nn.Parameter(base.weight.clone())
        return adapted.merge_and_unload(safe_merge=True).requires_grad_()


def _resize(model: Any, rows: int) -> None:
    """Resize the embeddings, and keep an untied output layer untied. Flan-T5's config wrongly asks to tie it."""
    head = model.get_output_embeddings().weight
    tied = head is model.get_input_embeddings().weight
    model.resize_token_embeddings(rows, mean_resizing=False)
    if not tied:
        added = model.get_output_embeddings().weight[len(head) :]
        model.get_output_embeddings().weight = torch.nn.Parameter(torch.cat([head[:rows], added]))
