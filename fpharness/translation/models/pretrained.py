"""Adapts a Hugging Face encoder-decoder to ``TranslationModel``, keeping the names of its modules and weights."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpharness.kernels.ops.cross_entropy import loss_terms
from fpharness.machine.memory import trim_heap
from fpharness.translation.models.base import DecoderState, TranslationModel


def dropout_key(config: Any) -> str:
    return "dropout_rate" if hasattr(config, "dropout_rate") else "dropout"


def loading_options(config: Any) -> dict[str, Any]:
    """Return safe options for loading.

    The attention implementation is set here, because a config could otherwise name a kernel to download and run.
    """
    from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING as CLASSES

    model_class: Any = CLASSES[type(config)]
    attention = "sdpa" if model_class._supports_sdpa else "eager"
    return {"attn_implementation": attention, "dtype": torch.float32, "trust_remote_code": False}


def ties_of(model: nn.Module) -> dict[str, str]:
    """Map each alias of a tied weight to its first name."""
    first = {weight: name for name, weight in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[weight] for name, weight in every if name != first[weight]}


def blank_model(config: Any, ties: Mapping[str, str]) -> Any:
    """Build the Hugging Face model in FP32. Its weights are uninitialized, so they use no memory until written."""
    from transformers import AutoModelForSeq2SeqLM
    from transformers.initialization import no_init_weights

    with no_init_weights():  # this also skips weight tying
        model = AutoModelForSeq2SeqLM.from_config(copy.deepcopy(config), **loading_options(config))
    for name, first in ties.items():
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, model.get_parameter(first))
    return model


class Head(nn.Linear):
    """The model's output layer. Given labels, it runs the fused loss instead of returning logits."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        # Under LoRA, these functions apply the trained embeddings of added characters. Both have the same effect, but
        # adjust_logits avoids copying the weight matrix.
        self.adjust_weight: Callable[[Tensor], Tensor] | None = None
        self.adjust_logits: Callable[[Tensor, Tensor], Tensor] | None = None

    def forward(self, states: Tensor, labels: Tensor | None = None, logits_bias: Tensor | None = None) -> Any:
        bias = self.bias if logits_bias is None else logits_bias[0]
        if labels is not None:
            weight = self.adjust_weight(self.weight) if self.adjust_weight else self.weight
            return loss_terms(states, weight, bias, labels)
        logits = F.linear(states, self.weight, bias)
        return self.adjust_logits(logits, states) if self.adjust_logits else logits


class _CachedState(DecoderState):
    """A search state around Hugging Face's KV cache, with one row for each hypothesis. ``select`` works in place."""

    def __init__(self, memory: Tensor, mask: Tensor) -> None:
        self.memory, self.mask, self.beams = memory, mask, 1
        self.cache: Any = None

    def select(self, sentences: Tensor, parents: Tensor) -> DecoderState:
        rows = (sentences[:, None] * self.beams + parents).flatten()
        self.cache.self_attention_cache.batch_select_indices(rows)
        if parents.shape != (len(self.memory) // self.beams, self.beams):  # sentences or beam width changed
            self.cache.cross_attention_cache.batch_select_indices(rows)
            self.memory, self.mask, self.beams = self.memory[rows], self.mask[rows], parents.shape[1]
        return self


def _drop_ties(model: Any, weights: dict[str, Tensor], prefix: str, *unused: Any) -> None:
    for name in model.ties:
        del weights[prefix + name]


def _restore_ties(model: Any, weights: dict[str, Tensor], prefix: str, *unused: Any) -> None:
    weights |= {
        prefix + name: weights[prefix + first] for name, first in model.ties.items() if prefix + first in weights
    }


class Pretrained(TranslationModel):
    """Takes over the submodules of ``model``. The decoder reads the ``lead`` tokens before the target's start token.

    The caller passes the tied weights as ``ties``, because Flan-T5's config gets them wrong. The state dict holds each
    tied weight only once, since an embedding can be most of a model.
    """

    def __init__(self, model: Any, ties: Mapping[str, str], pad_id: int, lead: Sequence[int]) -> None:
        nn.Module.__init__(self)
        self.pad_id, self.ties, self._lead = pad_id, dict(ties), tuple(lead)
        names = {module: name for name, module in model.named_modules()}
        output_layer, head = self._head_of(model)
        parts = (model.get_encoder(), model.get_decoder(), output_layer)
        self._encoder_name, self._decoder_name, self._head_name = (names[part] for part in parts)
        for name, child in model.named_children():
            self.add_module(name, child)
        self.set_submodule(self._head_name, head)
        self.register_buffer("final_logits_bias", getattr(model, "final_logits_bias", None))
        self._keep_in_fp32_modules = model._keep_in_fp32_modules
        self._scale = model.config.d_model**-0.5 if getattr(model.config, "scale_decoder_outputs", False) else None
        self.register_state_dict_post_hook(_drop_ties)
        self.register_load_state_dict_pre_hook(_restore_ties)

    @staticmethod
    def _head_of(model: Any) -> tuple[nn.Linear, Head]:
        """Return the model's output layer, and the module that replaces it."""
        layer = model.get_output_embeddings()
        return layer, Head(layer)

    def classifier(self, states: Tensor, labels: Tensor | None = None) -> Any:  # type: ignore[override]
        return self.get_output_embeddings()(states, labels, self.final_logits_bias)

    def get_output_embeddings(self) -> nn.Module:
        return self.get_submodule(self._head_name)

    def input_embeddings(self) -> list[nn.Module]:
        parts: list[Any] = [*map(self.get_submodule, (self._encoder_name, self._decoder_name))]
        return [part.get_input_embeddings() for part in parts]

    def encode(self, source: Tensor) -> Tensor:
        encoder = self.get_submodule(self._encoder_name)
        return encoder(input_ids=source, attention_mask=source != self.pad_id, return_dict=True).last_hidden_state

    def _decode(self, memory: Tensor, mask: Tensor, target: Tensor, cache: Any, use_cache: bool) -> tuple[Tensor, Any]:
        length = target.shape[1]
        if self._lead and cache is None:
            target = torch.cat([target.new_tensor(self._lead).expand(len(target), -1), target], 1)
        output = self.get_submodule(self._decoder_name)(
            input_ids=target,
            encoder_hidden_states=memory,
            encoder_attention_mask=mask,
            cache=cache,
            use_cache=use_cache,
            return_dict=True,
        )
        states = output.last_hidden_state[:, -length:]
        return states if self._scale is None else states * self._scale, output.cache

    def decode(self, memory: Tensor, source: Tensor, target: Tensor) -> Tensor:
        return self._decode(memory, source != self.pad_id, target, None, use_cache=False)[0]

    def start_search(self, source: Tensor) -> DecoderState:
        return _CachedState(self.encode(source), source != self.pad_id)

    def search_step(self, tokens: Tensor, state: Any) -> tuple[Tensor, Tensor | None, DecoderState]:
        trim_heap()
        states, state.cache = self._decode(state.memory, state.mask, tokens.reshape(-1, 1), state.cache, use_cache=True)
        return states[:, 0].unflatten(0, tokens.shape), None, state
