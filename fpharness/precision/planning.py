"""Fitting a plan to a model."""

from collections.abc import Iterator

from torch import nn
from torch.jit import ScriptModule

from fpharness.errors import InputError, abridge
from fpharness.numerics.modes import FP32, Mode
from fpharness.numerics.plans import Plan, pattern_for
from fpharness.precision.notices import MODEL, notices

_OWN_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")  # as Hugging Face's models name them


def _listed_by(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Each entry of such a list, with each module that it names. A parameter stands for its module."""
    for prefix, holder in model.named_modules():
        for entry in sorted({entry for name in _OWN_LISTS for entry in getattr(holder, name, None) or ()}):
            for name, module in holder.named_modules(prefix=prefix):
                own = (f"{name}.{param}" for param, _ in module.named_parameters(recurse=False))
                if any(f".{full}".endswith(f".{entry}") for full in (name, *own)):
                    yield entry, name


def _scripted_beyond_reach(model: nn.Module, plan: Plan) -> list[str]:
    """TorchScript obeys autocast, and sees neither a half copy of a weight nor a narrow product."""
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, ScriptModule) and (plan.mode_of(name).masters or plan.mode_of(name).operands)
    ]
    if names:
        notices.warning("Keeping %s in FP32, since TorchScript runs there.", abridge([name or MODEL for name in names]))
    return names


def plan_for(model: nn.Module, plan: Plan) -> Plan:
    """``plan``, checked against the model's modules. Under it lies the model's own list of modules to keep in FP32."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    listed = {name: entry for entry, name in _listed_by(model)} if plan.mode.half else {}
    scripted = [(pattern_for(name), FP32) for name in _scripted_beyond_reach(model, plan)]
    whole = Plan(plan.mode, (*((pattern_for(name), FP32) for name in listed), *plan.layers, *scripted)).fitted_to(names)
    if kept := [name for name in listed if whole.mode_of(name) == FP32 != plan.mode_of(name)]:
        entries = abridge(sorted({listed[name] for name in kept}))
        notices.warning(
            "Keeping %s in FP32 (%d in all), by the model's own list. --layer or layers= overrides it.",
            entries,
            len(kept),
        )
    return whole


def modes_by_module(model: nn.Module, plan: Plan) -> dict[nn.Module, Mode]:
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    modes = {module: plan.mode_of(*own) for module, own in names.items()}
    for module, (name, *_) in names.items():
        if isinstance(module, nn.MultiheadAttention) and modes[module.out_proj] != modes[module]:
            raise InputError(
                f"{name or 'The model'} multiplies by the weights of its out_proj without calling it, so the two "
                "need the same mode. Let the pattern match the whole attention module."
            )
    return modes
