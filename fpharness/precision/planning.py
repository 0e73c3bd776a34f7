"""Fitting a plan to a model."""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn
from torch.jit import ScriptModule

from fpharness.errors import InputError, abridge
from fpharness.numerics.modes import FP32, UNQUANTIZED, Mode
from fpharness.numerics.plans import LayerPlan, Plan, pattern_for
from fpharness.numerics.targets import Target
from fpharness.precision.linear_layers import linear_shape, multiplies_by_weights, obstacle, output_layers
from fpharness.precision.notices import MODEL, warn

_OWN_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")  # as Hugging Face's models name them


def own_list(model: nn.Module) -> list[str]:
    """The ends of the names of what it wants to keep in FP32."""
    return sorted({entry for name in _OWN_LISTS for entry in getattr(model, name, None) or ()})


def _listed_by(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Each entry of such a list, with each module that it names. A parameter stands for its module."""
    for prefix, holder in model.named_modules():
        for entry in own_list(holder):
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
        warn(f"Keeping {abridge([name or MODEL for name in names])} in FP32, since TorchScript runs there.")
    return names


def _for_target(model: nn.Module, plan: Plan, asked: Plan, target: Target) -> Plan:
    """Narrow only the layers that a library would, and name each of those exactly."""
    outputs, narrow, wide = output_layers(model), [], defaultdict[str, list[str]](list)
    for module, names in _names_by_module(model).items():
        if (mode := plan.mode_of(*names)).operands and multiplies_by_weights(module):
            spared = module in outputs and not asked.named_mode(*names)
            if reason := "the output layer, which no pattern names" if spared else obstacle(module, mode.name):
                wide[reason].append(names[0] or MODEL)
            else:
                narrow.append((pattern_for(names[0]), mode))
    if wide or (not narrow and any(mode.operands for mode in plan.modes)):
        reasons = [f"{abridge(names, 10)} ({reason})" for reason, names in wide.items()]
        outcome = "" if narrow else " So no layer is narrowed."
        warn(f"For {target.name}, these stay in {UNQUANTIZED.name}: {'; '.join(reasons) or MODEL}.{outcome}")
    widened = [(pattern, UNQUANTIZED if mode.operands else mode) for pattern, mode in plan.layers]
    return Plan(UNQUANTIZED if plan.mode.operands else plan.mode, (*widened, *narrow))


def plan_for(model: nn.Module, plan: Plan) -> Plan:
    """``plan``, checked against the model's modules. Under it lies the model's own list of modules to keep in FP32."""
    names = dict(model.named_modules(remove_duplicate=False)).keys()
    listed = {name: entry for entry, name in _listed_by(model)} if plan.mode.half and not plan.mode.cast else {}
    scripted = [(pattern_for(name), FP32) for name in _scripted_beyond_reach(model, plan)]
    whole = Plan(plan.mode, (*((pattern_for(name), FP32) for name in listed), *plan.layers, *scripted)).fitted_to(names)
    if kept := [name for name in listed if whole.mode_of(name) == FP32 != plan.mode_of(name)]:
        entries = abridge(sorted({listed[name] for name in kept}))
        warn(
            f"Keeping {entries} in FP32 ({len(kept)} in all), by the model's own list. --layer or layers= overrides it."
        )
    return _for_target(model, whole, plan, plan.target).fitted_to(names) if plan.target else whole


def _names_by_module(model: nn.Module) -> dict[nn.Module, list[str]]:
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    return names


def modes_by_module(model: nn.Module, plan: Plan) -> dict[nn.Module, Mode]:
    names = _names_by_module(model)
    modes = {module: plan.mode_of(*own) for module, own in names.items()}
    for module, (name, *_) in names.items():
        if isinstance(module, nn.MultiheadAttention) and modes[module.out_proj] != modes[module]:
            raise InputError(
                f"{name or 'The model'} multiplies by the weights of its out_proj without calling it, so the two "
                "need the same mode. Let the pattern match the whole attention module."
            )
    return modes


def layer_plans(model: nn.Module, plan: Plan) -> dict[str, LayerPlan]:
    """Of a fitted plan that narrows anything: each narrow layer, and each module at which a wider mode begins."""
    modes, found = modes_by_module(model, plan), {}
    for name, module in model.named_modules() if any(mode.operands for mode in plan.modes) else ():
        mode, around = modes[module], modes[model.get_submodule(name.rpartition(".")[0])]
        if mode.operands and multiplies_by_weights(module):
            found[name] = LayerPlan(mode.name, linear_shape(module), obstacle(module, mode.name))
        elif not name or (UNQUANTIZED if mode.operands else mode) != (UNQUANTIZED if around.operands else around):
            found[name] = LayerPlan((UNQUANTIZED if mode.operands else mode).name)
    return found
