"""Loading a pretrained model for a run: its revision, its tokenizer and its weights."""

import copy
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fpharness.errors import InputError, abridge
from fpharness.observer import Observer
from fpharness.precision.planning import plan_for
from fpharness.translation.data.hub import FAMILIES, locate_config, read_config, using_transformers
from fpharness.translation.data.model_folder import config_folder, model_folder
from fpharness.translation.data.tokenizers.base import BaseTokenizer
from fpharness.translation.data.tokenizers.pretrained import PretrainedTokenizer
from fpharness.translation.data.tokenizers.vocabulary_files import first_new_id
from fpharness.translation.models.base import TranslationModel
from fpharness.translation.models.build import build_model
from fpharness.translation.models.fsmt import Fsmt
from fpharness.translation.models.pretrained import Pretrained, blank_model, dropout_key, loading_options, ties_of
from fpharness.translation.recipe.files import changed
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.stored.checkpoints import Tensors
from fpharness.translation.training.pretrained.added_rows import ROWS, AddedRows, train_added_rows
from fpharness.translation.training.pretrained.initial_model import InitialModel
from fpharness.translation.training.pretrained.lora import add_adapter, base_of, cast_base, has_adapter, in_adapter
from fpharness.translation.training.pretrained.saved_adapter import merge_adapter


def _adopt(model: Any, tokenizer: PretrainedTokenizer) -> Pretrained:
    adapter = Fsmt if tokenizer.config.model_type == "fsmt" else Pretrained
    return adapter(model, tokenizer.ties, tokenizer.vocabulary.pad, tokenizer.opening[:-1])


def model_for(recipe: Recipe, tokenizer: BaseTokenizer) -> TranslationModel:
    """Build a run's model. For a pretrained model, the caller must then load the weights."""
    if not isinstance(tokenizer, PretrainedTokenizer):
        return build_model(recipe.model, tokenizer.vocabulary.size, tokenizer.vocabulary.pad)
    with using_transformers(f"Cannot build the model {tokenizer.name}"):
        config = copy.deepcopy(tokenizer.config)
        setattr(config, dropout_key(config), recipe.model.dropout)
        config.encoder_layerdrop = config.decoder_layerdrop = 0.0  # processes must agree on which layers get gradients
        model = _adopt(blank_model(config, tokenizer.ties), tokenizer).train()
        if recipe.train.lora:
            add_adapter(model, recipe.train.lora)
            if tokenizer.added:
                train_added_rows(model, first_new_id(tokenizer), tokenizer.added)
    if recipe.train.lora:
        cast_base(model, plan_for(model, recipe.precision.plan))
    return model


def load_pretrained(model: nn.Module, weights: Tensors, share: bool = False) -> None:
    """Copy the weights one tensor at a time or, with ``share``, use them without a copy.

    If ``weights`` has no LoRA adapter, the model's adapter is left as it is.
    """
    targets = base_of(model) | model.state_dict(keep_vars=True)
    wanted = {*targets} if has_adapter(weights) else {name for name in targets if not in_adapter(name)}
    if unfit := sorted(wanted.symmetric_difference(weights)):
        raise ValueError(f"Only the model or only the checkpoint has {abridge(unfit)}.")
    for name in weights:
        target, value = targets[name], weights[name].detach()
        if value.shape != target.shape:
            raise ValueError(f"{name} has a different shape.")
        if share:
            target.data = value if target.requires_grad else value.to(target.dtype)
        else:
            target.detach().copy_(value)
    for name, module in () if has_adapter(weights) else model.named_modules():
        if isinstance(module, AddedRows):
            module.fit_to(weights[f"{name.removesuffix(ROWS)}weight"])


def pinned(recipe: Recipe) -> Recipe:
    """Return the recipe, pinned to the model's current commit. If it sets no dropout, the model's own is filled in."""
    name = str(recipe.model.pretrained)
    folder, commit = locate_config(name, recipe.model.revision)
    config = read_config(config_folder(folder, commit, name), name)
    if "dropout" in recipe.model.model_fields_set:
        return changed(recipe, {"model.revision": commit})
    return changed(recipe, {"model.revision": commit, "model.dropout": getattr(config, dropout_key(config), 0)})


def fetch_tokenizer(recipe: Recipe, observer: Observer) -> PretrainedTokenizer:
    """Fetch the tokenizer without downloading the weights."""
    name = str(recipe.model.pretrained)
    with model_folder(name, recipe.model.revision, observer, with_weights=False) as (folder, _):
        return PretrainedTokenizer(folder, name, recipe.tokenizer).with_prefix(recipe.data.source_prefix)


def fetch(recipe: Recipe, observer: Observer) -> InitialModel:
    name = str(recipe.model.pretrained)
    with model_folder(name, recipe.model.revision, observer) as (folder, adapter):
        tokenizer = PretrainedTokenizer(folder, name, recipe.tokenizer).with_prefix(recipe.data.source_prefix)
        original = _load(folder, name, tokenizer.config)
    if adapter:
        original = merge_adapter(original, adapter, name)
        if original.config.vocab_size != tokenizer.config.vocab_size:
            config = original.config.to_json_string().encode()
            tokenizer = tokenizer.with_files(tokenizer.files | {"config.json": config})
    tokenizer.ties = ties_of(original)
    with using_transformers(f"{name} is not built like {FAMILIES}, and cannot be used"):
        model = _adopt_and_check(original, tokenizer)
    if tokenizer.languages:
        observer.note("The model is told to translate from {} to {}.".format(*tokenizer.languages))
    for doubt in tokenizer.doubts():
        observer.note(f"Warning: {doubt}")
    return InitialModel(tokenizer, model.state_dict())


def _load(folder: Path, name: str, config: Any) -> Any:
    with using_transformers(f"Cannot load the weights of {name}"), torch.random.fork_rng([]):
        from transformers import AutoModelForSeq2SeqLM

        try:
            model, report = AutoModelForSeq2SeqLM.from_pretrained(
                folder,
                weights_only=True,
                local_files_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # we report these ourselves, below
                **loading_options(config),
            )
        except pickle.UnpicklingError:
            raise InputError(
                f"The weights of {name} are damaged, or hold more than tensors, so that loading them could run code. "
                "Use a copy in safetensors."
            ) from None
    if unfit := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise InputError(f"The weights of {name} do not fit its config.json, and would leave {abridge(unfit)} random.")
    return model.eval()


@torch.no_grad()
def _adopt_and_check(original: Any, tokenizer: PretrainedTokenizer) -> Pretrained:
    """Wrap the model, and check that calling its encoder, decoder and output layer in turn matches its ``forward``.

    We call those parts ourselves, and a model family that we do not know may do more between them.
    """
    source, target = (torch.tensor([ids]) for ids in tokenizer.encode_pairs([("A test.", "A test.")]))
    given = torch.tensor([[*tokenizer.opening[:-1], *target[0].tolist()]])
    expected = original(input_ids=source, decoder_input_ids=given, use_cache=False).logits[0, -target.shape[1] :]
    if not expected.isfinite().all():
        raise InputError(f"The output of {tokenizer.name} is not finite even in FP32. Its weights are broken.")
    model = _adopt(original, tokenizer)
    state = model.start_search(source)
    stepwise = torch.cat([model.search_step(token[None], state)[0][0] for token in target.T])
    for states in (model.decode(model.encode(source), source, target)[0], stepwise):
        if (model.classifier(states) - expected).abs().max() > 1e-3 * expected.abs().max():
            raise ValueError("its parts, called in turn, do not give its own output")
    return model
