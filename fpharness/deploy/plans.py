"""Reads each model's precision plan from a run's event log, and refuses a plan that torchao cannot reproduce."""

from collections import defaultdict
from dataclasses import dataclass

from fpharness.errors import InputError, abridge
from fpharness.numerics.modes import MODES
from fpharness.numerics.plans import LayerPlan
from fpharness.precision.notices import MODEL
from fpharness.run.files.events import Gradients, Start
from fpharness.run.files.folder import RunFolder

# For each mode, the source code that names its matmul in templates/matmuls.py.jinja.
QUANTIZED_MATMULS = {
    "fp8": "partial(Float8, 'tensorwise')",
    "fp8-rowwise": "partial(Float8, 'axiswise')",
    "fp8-blockwise": "Blockwise",
    "int8": "Int8",
    "mxfp8": "MXFP8",
    "nvfp4": "NVFP4",
}
UNQUANTIZED_MATMULS = {
    "amp-bf16": "partial(Unquantized, torch.bfloat16)",
    "fp32": "partial(Unquantized, torch.float32)",
}
RUNS_AS = {"bf16": "amp-bf16"}  # a mode that is exported as another mode, which has the same matmuls
_ONLY_IN_TRANSFORMER_ENGINE = ("fp8-delayed", "nvfp4-4over6")


def passes(mode: str) -> list[str]:
    """Return the matmul of a mode, or the forward and the backward matmul of a pair."""
    return [RUNS_AS.get(name, name) for name in mode.split("+")]


@dataclass(frozen=True)
class ModelPlan:
    phases: list[dict[str, LayerPlan]]  # by module name. There are two phases if the run has a switch
    target: str | None
    switch_at: int | float | None  # an update, or a fraction of the run

    def modes_of(self, name: str) -> list[str]:
        """Return the module's mode in each phase. A module that the plan does not list has its parent's."""
        ancestors = [name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)] + [""]
        return [next(phase[each].mode for each in ancestors if each in phase) for phase in self.phases]

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """The shape of each linear layer that some phase quantizes."""
        return {name: layer.shape for phase in self.phases for name, layer in phase.items() if layer.shape}

    @property
    def layers(self) -> dict[str, list[str]]:
        """The exported mode of each quantized linear layer, for each phase."""
        return {name: ["+".join(passes(mode)) for mode in self.modes_of(name)] for name in self.shapes}

    @property
    def other_modules(self) -> dict[str, list[str]]:
        """The modes of the whole model, and of each other module whose mode differs from its parent's."""
        shapes = self.shapes
        return {name: self.modes_of(name) for phase in self.phases for name in phase if name not in shapes}

    def describe_switch(self) -> str:
        assert self.switch_at is not None
        later = ", ".join(sorted({modes[1] for modes in self.layers.values()}))
        if self.switch_at < 1:
            when = f"after {100 * self.switch_at:g}% of the updates"
        else:
            when = f"after update {self.switch_at:,}. For a run of another length, change SWITCH_AT in the script"
        return f"The layers switch to {later} {when}. Call set_updates before each update."


def read_plans(run: RunFolder) -> list[ModelPlan]:
    """Return the most recent plan of each of the run's models that has quantized linear layers."""
    plans, starts = dict[int, ModelPlan](), dict[int, Start]()
    probed = defaultdict[int, dict[int, set[str]]](dict)  # by model and phase, the modules that had quantized matmuls
    for event in run.events():
        if isinstance(event, Start):
            phases = [event.layer_plans, event.later_layer_plans][: 2 if event.switch_at else 1]
            plan = ModelPlan(phases, event.target, event.switch_fraction or event.switch_at)
            if plan != plans.get(event.model):
                probed.pop(event.model, None)
            plans[event.model], starts[event.model] = plan, event
        elif isinstance(event, Gradients) and event.model in starts:
            phase = int(event.update > (starts[event.model].switch_at or event.update))
            probed[event.model][phase] = {name for name, layer in event.layers.items() if layer.rounding}
    for model, plan in plans.items():
        if any(plan.phases):
            _refuse_modes(run, plan)
            _refuse_layers(run, plan, probed[model])
            _refuse_combinations(plan)
    if exportable := [plan for plan in plans.values() if plan.shapes]:
        return exportable
    raise InputError(
        f"{run.path} has no quantized layer for torchao to convert. Export a run that was trained below 16 bits, "
        "for example with --precision fp8 --target h100."
    )


def _is_quantized(name: str) -> bool:
    return name not in MODES or MODES[name].quantized  # a mode of the user's own is always a quantized one


def _refuse_modes(run: RunFolder, plan: ModelPlan) -> None:
    if not all(plan.phases):
        raise InputError(
            f"The log of {run.path} does not have the plan after its switch. Train again, and export that."
        )
    names = {name for phase in plan.phases for layer in phase.values() for name in passes(layer.mode)}
    if lacking := sorted(filter(_is_quantized, names - QUANTIZED_MATMULS.keys())):
        hint = "Only Transformer Engine has it. " if lacking[0] in _ONLY_IN_TRANSFORMER_ENGINE else ""
        raise InputError(f"torchao cannot train in {lacking[0]}. {hint}torchao has {', '.join(QUANTIZED_MATMULS)}.")


def _refuse_combinations(plan: ModelPlan) -> None:
    """Refuse a switch or a backward mode that autocast and the converted layers cannot reproduce.

    One example is a mode that needs a loss scale.
    """
    matmuls, shapes = QUANTIZED_MATMULS | UNQUANTIZED_MATMULS, plan.shapes
    for name, modes in (plan.layers | plan.other_modules).items():
        module = f"the layer {name}" if name else "the model"
        is_supported = all(each in matmuls for mode in modes for each in passes(mode))
        if len(set(modes)) > 1 and not is_supported:
            cause = f"switch {module} from {modes[0]} to {modes[1]}"
        elif (pairs := [mode for mode in modes if "+" in mode]) and not (is_supported and name in shapes):
            cause = f"run {module} in the pair {pairs[0]}"
        else:
            continue
        raise InputError(
            f"The torchao export cannot {cause}. Only a quantized linear layer can have a backward mode, and the "
            f"unquantized side of a pair or a switch must be one of {', '.join([*UNQUANTIZED_MATMULS, *RUNS_AS])}."
        )


def _refuse_layers(run: RunFolder, plan: ModelPlan, probed: dict[int, set[str]]) -> None:
    remedy = "Train again with a target, such as --target h100 or Run(target=), and export that run."
    for number, phase in enumerate(plan.phases):
        quantized = {name: layer for name, layer in phase.items() if layer.shape or layer.obstacle}
        if quantized and number not in probed and not plan.target:
            raise InputError(f"The log of {run.path} does not show which matmuls were quantized. {remedy}")
        obstacles = dict.fromkeys(sorted(probed.get(number, ())), "not a linear layer")
        obstacles |= {name: layer.obstacle or "" for name, layer in quantized.items()}
        if reasons := [f"{name or MODEL} ({reason})" for name, reason in obstacles.items() if reason]:
            raise InputError(f"{run.path} quantized layers that torchao cannot: {abridge(reasons)}. {remedy}")
