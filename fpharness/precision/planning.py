"""Fitting a plan to a model: working out the mode of each module.

Besides the user's patterns, three things can keep a module in higher precision: the model's own list of FP32 modules,
TorchScript, and a target GPU whose libraries could not quantize it.
"""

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

_OWN_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")  # attributes of Hugging Face's models


def own_list(model: nn.Module) -> list[str]:
    """Return the name suffixes of the modules and parameters that the model asks to keep in FP32."""
    return sorted({entry for name in _OWN_LISTS for entry in getattr(model, name, None) or ()})


def _listed_by(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Yield (entry, module name) for each module that the model's own list of FP32 modules matches.

    An entry matches a module if it is a suffix of the module's name, or of the name of one of its parameters.
    """
    for prefix, holder in model.named_modules():
        for entry in own_list(holder):
            for name, module in holder.named_modules(prefix=prefix):
                own = (f"{name}.{param}" for param, _ in module.named_parameters(recurse=False))
                if any(f".{full}".endswith(f".{entry}") for full in (name, *own)):
                    yield entry, name


def _scripted_modules(model: nn.Module, plan: Plan) -> list[str]:
    """Return the scripted modules that cannot follow their mode. TorchScript obeys only autocast."""
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, ScriptModule) and (plan.mode_of(name).masters or plan.mode_of(name).operands)
    ]
    if names:
        warn(f"Keeping {abridge([name or MODEL for name in names])} in FP32, since TorchScript runs there.")
    return names


def _unquantized(mode: Mode) -> Mode:
    if not mode.quantized:
        return mode
    return UNQUANTIZED if mode.forward.operands else mode.forward


def _obstacle(module: nn.Module, mode: Mode) -> str | None:
    return next(filter(None, (obstacle(module, each.name) for each in mode.passes if each.operands)), None)


def _for_target(model: nn.Module, plan: Plan, asked: Plan, target: Target) -> Plan:
    """Return a plan that quantizes only the layers that the target's libraries would quantize.

    The new plan lists each of those layers by its exact name.
    """
    outputs, quantized, left_out = output_layers(model), [], defaultdict[str, list[str]](list)
    for module, names in _names_by_module(model).items():
        if (mode := plan.mode_of(*names)).quantized and multiplies_by_weights(module):
            spared = module in outputs and not asked.named_mode(*names)
            if reason := "the output layer, which no pattern names" if spared else _obstacle(module, mode):
                left_out[reason].append(names[0] or MODEL)
            else:
                quantized.append((pattern_for(names[0]), target.variant_of(mode)))
    if left_out or (not quantized and any(mode.operands for mode in plan.modes)):
        reasons = [f"{abridge(names, 10)} ({reason})" for reason, names in left_out.items()]
        lowest = next(mode for mode in plan.entries if mode.quantized)
        outcome = "" if quantized else " So no layer is quantized."
        warn(f"For {target.name}, these stay in {_unquantized(lowest).name}: {'; '.join(reasons) or MODEL}.{outcome}")
    others = [(pattern, _unquantized(mode)) for pattern, mode in plan.layers]
    return Plan(_unquantized(plan.mode), (*others, *quantized))


def plan_for(model: nn.Module, plan: Plan) -> Plan:
    """Return ``plan`` fitted to the model. The user's patterns override the model's own list of FP32 modules."""
    if plan.switch:
        return plan.for_each_phase(lambda phase: plan_for(model, phase))
    names = dict(model.named_modules(remove_duplicate=False)).keys()
    listed = {name: entry for entry, name in _listed_by(model)} if plan.mode.half and not plan.mode.cast else {}
    scripted = [(pattern_for(name), FP32) for name in _scripted_modules(model, plan)]
    in_fp32 = [(pattern_for(name), FP32) for name in listed]
    fitted = Plan(plan.mode, (*in_fp32, *plan.layers, *scripted)).fitted_to(names)
    if kept := [name for name in listed if fitted.mode_of(name) == FP32 != plan.mode_of(name)]:
        entries = abridge(sorted({listed[name] for name in kept}))
        warn(
            f"Keeping {entries} in FP32 ({len(kept)} in all), by the model's own list. --layer or layers= overrides it."
        )
    return _for_target(model, fitted, plan, plan.target).fitted_to(names) if plan.target else fitted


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


def layer_plans(model: nn.Module, plan: Plan) -> list[dict[str, LayerPlan]]:
    """Return one table per phase, of the quantized layers and the modules whose mode differs from their parent's.

    If no phase quantizes, every table is empty.
    """
    quantizes = any(mode.operands for mode in plan.modes)
    return [_layer_plans(model, phase) if quantizes else {} for phase in plan.phases]


def _layer_plans(model: nn.Module, plan: Plan) -> dict[str, LayerPlan]:
    modes, found = modes_by_module(model, plan), {}
    for name, module in model.named_modules():
        mode, parent_mode = modes[module], modes[model.get_submodule(name.rpartition(".")[0])]
        if mode.quantized and multiplies_by_weights(module):
            found[name] = LayerPlan(mode.name, linear_shape(module), _obstacle(module, mode))
        elif not name or _unquantized(mode) != _unquantized(parent_mode):
            found[name] = LayerPlan(_unquantized(mode).name)
    return found
