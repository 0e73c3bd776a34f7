"""Exports a run's precision plan as ``convert.py``, a script that quantizes the same layers with torchao.

The plan comes from the run's event log alone, so this works for a user's script as it does for a recipe. We refuse a
run whose quantization torchao cannot reproduce. To check the generated script, we convert a random linear layer of
each shape with it, and compare torchao's CPU emulation with our own matmul. Nothing is checked on a GPU.
"""

import logging
import runpy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fpharness import __version__
from fpharness.deploy.exporting import export_folder, load_template
from fpharness.errors import InputError, RunError, abridge, counted
from fpharness.extras import require
from fpharness.json_record import JsonRecord
from fpharness.numerics.modes import FP32, MODES, UNQUANTIZED
from fpharness.numerics.plans import LayerPlan
from fpharness.precision.notices import MODEL
from fpharness.precision.wrappers import wrap
from fpharness.run.files.events import Gradients, Start
from fpharness.run.files.folder import RunFolder

_MIN_IMPROVEMENT = 3  # a converted layer must be this many times closer to ours than an unconverted one is
_CHECK_ROWS, _CHECK_MAX_FEATURES = 100, 1024


@dataclass(frozen=True)
class TorchaoRecipe:
    factory: str  # source code for the function in convert.py that builds torchao's layer
    row_multiple: int  # the layer needs its number of input rows to be a multiple of this
    dtypes: str = "torch.bfloat16, torch.bfloat16"  # source code for the types of the input and the weight
    runs_on_cpu: bool = True


RECIPES = {
    "fp8": TorchaoRecipe("partial(float8, 'tensorwise')", 16, "torch.bfloat16, torch.float32"),
    "fp8-rowwise": TorchaoRecipe("partial(float8, 'rowwise')", 16, "torch.bfloat16, torch.float32"),
    "int8": TorchaoRecipe("int8", 32, "torch.float32, torch.float32"),  # torchao computes its scales in these types
    "mxfp8": TorchaoRecipe("mxfp8", 32),
    "fp8-blockwise": TorchaoRecipe("blockwise", 128, runs_on_cpu=False),
    "nvfp4": TorchaoRecipe("nvfp4", 128, runs_on_cpu=False),
}


class ModeCheck(JsonRecord):
    """One mode's check. It holds the worst layer's relative error against ours, with and without conversion."""

    mode: str
    layers: int
    converted: float | None  # None if torchao cannot run the mode on a CPU
    unconverted: float | None

    def describe(self) -> str:
        subject = f"{self.mode}, in {counted(self.layers, 'layer')}"
        if self.converted is None:
            return f"{subject}: not checked, since torchao cannot run it on a CPU."
        return (
            f"{subject}: checked. On layers of these shapes, torchao's emulated outputs and gradients differ "
            f"from ours by {self.converted:.2%}, against {self.unconverted:.2%} without conversion."
        )


class PlanExport(JsonRecord):
    format: str = "torchao"
    files: list[str]
    checks: list[ModeCheck]
    warnings: list[str]


def export_plan(run: RunFolder, output: Path) -> PlanExport:
    """Write and check one conversion script for each of the run's quantized models, and a README."""
    plans = _read_plans(run)
    require("An export to torchao", "torchao")
    for name in ("torchao", "torch"):  # importing torchao logs many irrelevant warnings
        logging.getLogger(name).setLevel(logging.ERROR)
    files = ["convert.py", *(f"convert_{n + 1}.py" for n in range(1, len(plans)))]
    checks, warnings = list[ModeCheck](), list[str]()
    with export_folder(output) as folder:
        for file, plan in zip(files, plans, strict=True):
            quantized = {name: layer for name, layer in plan.items() if layer.shape}
            unquantized = {name: layer.mode for name, layer in plan.items() if not layer.shape}
            code = load_template("fpharness.deploy", "convert.py").render(
                quantized={name: layer.mode for name, layer in quantized.items()},
                modes=sorted({layer.mode for layer in quantized.values()}),
                autocast={name: MODES[mode].half for name, mode in unquantized.items() if name},
                recipes=RECIPES,
            )
            (folder / file).write_text(code, encoding="utf-8")
            checks += _check_script(folder / file, quantized)
            warnings += [
                f"Part of the model ran in {mode}. {file} only quantizes layers, so set up {mode} yourself."
                for mode in sorted(set(unquantized.values()) - {FP32.name, UNQUANTIZED.name})
            ]
        readme = load_template("fpharness.deploy", "torchao").render(
            name=run.path.resolve().name,
            version=__version__,
            torchao=version("torchao"),
            rest=plans[0][""].mode,
            rest_type=MODES[plans[0][""].mode].compute.dtype,
            files=files,
            checks=checks,
            warnings=warnings,
        )
        (folder / "README.md").write_text(readme, encoding="utf-8", errors="backslashreplace")
    return PlanExport(files=files, checks=checks, warnings=warnings)


def _read_plans(run: RunFolder) -> list[dict[str, LayerPlan]]:
    """Return the most recent plan of each of the run's models that has quantized linear layers."""
    starts, probed = dict[int, Start](), dict[int, set[str]]()
    for event in run.events():
        if isinstance(event, Start):
            starts[event.model] = event
            probed.pop(event.model, None)
        elif isinstance(event, Gradients):
            probed[event.model] = {name for name, layer in event.layers.items() if layer.rounding}
    for model, start in starts.items():
        if start.switch_at:
            raise InputError(
                f"{run.path} switches its precision after update {start.switch_at:,}, which the torchao export cannot "
                "reproduce. Export a run without precision.switch_at."
            )
        if start.layer_plans:
            _refuse_unless_deployable(run, start, probed.get(model))
    plans = [start.layer_plans for start in starts.values() if any(each.shape for each in start.layer_plans.values())]
    if not plans:
        raise InputError(
            f"{run.path} has no quantized layer for torchao to convert. Export a run that was trained below 16 bits, "
            "for example with --precision fp8 --target h100."
        )
    return plans


def _refuse_unless_deployable(run: RunFolder, start: Start, probed: set[str] | None) -> None:
    """``probed`` holds the modules in which the last probe saw quantized matmuls, or is None if there was no probe."""
    quantized = {name: layer for name, layer in start.layer_plans.items() if MODES[layer.mode].operands}
    if unsupported := sorted({layer.mode for layer in quantized.values()} - RECIPES.keys()):
        hint = "Only Transformer Engine has it, as DelayedScaling. " if unsupported[0] == "fp8-delayed" else ""
        raise InputError(f"torchao cannot train in {unsupported[0]}. {hint}torchao has {', '.join(RECIPES)}.")
    remedy = "Train again with a target, such as --target h100 or Run(target=), and export that run."
    if probed is None and not start.target:
        raise InputError(f"The log of {run.path} does not show which matmuls were quantized. {remedy}")
    obstacles = dict.fromkeys(sorted(probed or ()), "not a linear layer")
    obstacles |= {name: layer.obstacle or "" for name, layer in quantized.items()}
    if reasons := [f"{name or MODEL} ({reason})" for name, reason in obstacles.items() if reason]:
        raise InputError(f"{run.path} quantized layers that torchao cannot: {abridge(reasons)}. {remedy}")


def _check_script(file: Path, quantized: Mapping[str, LayerPlan]) -> Iterator[ModeCheck]:
    script = runpy.run_path(str(file))
    for mode in script["RECIPES"]:
        shapes = [layer.shape for layer in quantized.values() if layer.mode == mode and layer.shape]
        if not RECIPES[mode].runs_on_cpu:
            yield ModeCheck(mode=mode, layers=len(shapes), converted=None, unconverted=None)
            continue
        converted, unconverted = max(_relative_errors(script, mode, shape) for shape in set(shapes))
        check = ModeCheck(mode=mode, layers=len(shapes), converted=converted, unconverted=unconverted)
        if _MIN_IMPROVEMENT * converted > unconverted or converted == torch.inf:
            raise RunError(f"The export failed its check, and was not kept. {check.describe()} Try torchao 0.18.")
        yield check


def _relative_errors(script: Mapping[str, Any], mode: str, shape: tuple[int, int]) -> tuple[float, float]:
    """Return torchao's largest error against our layer, and an unconverted layer's smallest, on random data."""
    generator = torch.Generator().manual_seed(0)
    outputs, inputs = (min(size, _CHECK_MAX_FEATURES) for size in shape)
    sizes = (outputs, inputs), (_CHECK_ROWS, inputs), (_CHECK_ROWS, outputs)
    weight, x, dy = (torch.randn(size, generator=generator) for size in sizes)
    plain, ours = (nn.Linear(inputs, outputs, bias=False, device="meta") for _ in range(2))
    plain.weight, ours.weight = nn.Parameter(weight), nn.Parameter(weight)
    wrap(ours, mode)
    expected, errors = _output_and_gradients(ours, x.requires_grad_(), dy), []
    for layer in (script["quantized"](plain, mode, emulate=True), plain):
        with torch.autocast("cpu", torch.bfloat16):
            actual = _output_and_gradients(layer, x, dy)
        ratios = ((a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True))
        errors.append([float(ratio.nan_to_num(torch.inf, torch.inf)) for ratio in ratios])  # max would pass over a NaN
    return max(errors[0]), min(errors[1])


def _output_and_gradients(layer: nn.Module, x: Tensor, dy: Tensor) -> list[Tensor]:
    y = layer(x).float()
    return [y.detach(), *torch.autograd.grad(y, (x, next(layer.parameters())), dy)]
