"""LoRA (Hu et al., 2021), which freezes the base model and trains a low-rank adapter beside each linear layer.

The ``state_dict`` of such a model leaves the base out, so checkpoints and averages hold the adapter alone. The base's
weights keep the names that they had before the adapter was added.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fpharness.extras import require
from fpharness.numerics.plans import Plan
from fpharness.numerics.rounding import dtype_of
from fpharness.precision.planning import modes_by_module
from fpharness.translation.training.pretrained.added_rows import ROWS

ALPHA = 32  # the adapter's output is scaled by ALPHA / rank, so one learning rate suits all ranks
_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"  # as peft names them


def in_adapter(name: str) -> bool:
    return name.endswith((_DOWN, _UP)) or f".{ROWS}." in name


def has_adapter(weights: Mapping[str, Tensor]) -> bool:
    return any(map(in_adapter, weights))


def adapted_layers(model: Any) -> dict[str, nn.Linear]:
    """Return every linear layer except the output layer. This works both before and after the adapter is added."""
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    head = model.get_output_embeddings()
    return {name: module for name, module in linear.items() if module is not head and ".lora_" not in name}


def _frozen(model: nn.Module) -> dict[str, Tensor]:
    params = dict[str, Tensor](model.named_parameters())
    return {name: param for name, param in params.items() if not in_adapter(name)} if has_adapter(params) else {}


def base_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the frozen base parameters under their original names, or nothing if the model has no adapter."""
    return {name.replace(".base_layer.", "."): param for name, param in _frozen(model).items()}


def _drop_base(model: nn.Module, state: dict[str, Tensor], prefix: str, *unused: Any) -> None:
    for name in _frozen(model):
        del state[prefix + name]


def _allow_missing_base(model: nn.Module, report: Any) -> None:
    report.missing_keys[:] = filter(in_adapter, report.missing_keys)


def add_adapter(model: Any, rank: int) -> None:
    """Add a LoRA adapter, initialized from torch's global generator. It changes no output until it is trained."""
    require("--lora", "peft")
    import peft

    config = peft.LoraConfig(r=rank, lora_alpha=ALPHA, target_modules=list(adapted_layers(model)))
    peft.inject_adapter_in_model(config, model)
    model.register_state_dict_post_hook(_drop_base)
    model.register_load_state_dict_post_hook(_allow_missing_base)


def cast_base(model: nn.Module, plan: Plan) -> None:
    """Reallocate each frozen matrix in the dtype that its layers compute in. The caller must then load its values."""
    types: dict[Any, set[torch.dtype]] = {param: set() for param in _frozen(model).values() if param.dim() > 1}
    for module, mode in modes_by_module(model, plan).items() if types else ():
        for param in filter(types.__contains__, module.parameters(recurse=False)):
            types[param].add(dtype_of(mode.compute))
    for weight, (dtype, *others) in types.items():
        if not others:
            weight.data = torch.empty_like(weight, dtype=dtype)


def merged(weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Return the weights with any adapter merged into its base, for a plain model that computes the same."""
    if not has_adapter(weights):
        return weights
    plain = {name: weights[name].detach().clone() for name in weights if not in_adapter(name)}
    for layer in (name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)):
        down, up = weights[layer + _DOWN], weights[layer + _UP]
        plain[f"{layer}.weight"].addmm_(up, down, alpha=ALPHA / len(down))
    for rows in (name.removesuffix(".ids") for name in weights if name.endswith(f".{ROWS}.ids")):
        ids, change, scale = (weights[f"{rows}.{part}"].detach() for part in ("ids", "change", "scale"))
        plain[f"{rows.removesuffix(ROWS)}weight"].index_add_(0, ids, change * scale)
    return plain
