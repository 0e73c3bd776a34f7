"""A run's plan as a script that applies it with torchao. It is made from the log alone, so any run has one."""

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
from fpharness.deploy.exporting import export_folder, load_template, require_packages
from fpharness.errors import InputError, RunError, abridge, counted
from fpharness.json_record import JsonRecord
from fpharness.numerics.modes import FP32, MODES, UNQUANTIZED
from fpharness.numerics.plans import LayerPlan
from fpharness.precision.notices import MODEL
from fpharness.precision.wrappers import wrap
from fpharness.run.files.events import Gradients, Start
from fpharness.run.files.folder import RunFolder

NEARER = 3  # times, than an unconverted layer
_ROWS, _LARGEST_SIDE = 100, 1024  # of the layers in the check


@dataclass(frozen=True)
class TorchaoRecipe:
    """``maker`` and ``dtypes`` are code of ``convert.py``."""

    maker: str
    rows: int
    dtypes: str = "torch.bfloat16, torch.bfloat16"
    runs_on_a_cpu: bool = True


RECIPES = {
    "fp8": TorchaoRecipe("partial(float8, 'tensorwise')", 16, "torch.bfloat16, torch.float32"),
    "fp8-rowwise": TorchaoRecipe("partial(float8, 'rowwise')", 16, "torch.bfloat16, torch.float32"),
    "int8": TorchaoRecipe("int8", 32, "torch.float32, torch.float32"),  # it computes its scales in that type
    "mxfp8": TorchaoRecipe("mxfp8", 32),
    "fp8-blockwise": TorchaoRecipe("blockwise", 128, runs_on_a_cpu=False),
    "nvfp4": TorchaoRecipe("nvfp4", 128, runs_on_a_cpu=False),
}


class ModeCheck(JsonRecord):
    """The distances are from our output and gradients, as a share of their norm, in the layer that agrees least."""

    mode: str
    layers: int
    converted: float | None  # None if torchao cannot run the mode on a CPU
    unconverted: float | None

    def describe(self) -> str:
        subject = f"{self.mode}, in {counted(self.layers, 'layer')}"
        if self.converted is None:
            return f"{subject}: not checked, since torchao cannot run it on a CPU."
        return (
            f"{subject}: checked. On layers of these shapes, the outputs and gradients of torchao's emulation lie "
            f"within {self.converted:.2%} of ours, and those without conversion {self.unconverted:.2%} away."
        )


class PlanExport(JsonRecord):
    format: str = "torchao"
    files: list[str]
    checks: list[ModeCheck]
    warnings: list[str]


def _refuse_unless_deployable(run: RunFolder, start: Start, seen: set[str] | None) -> None:
    """``seen`` are the layers in which a probe found narrow products."""
    plans = start.layer_plans
    if lacking := sorted({own.mode for own in plans.values() if own.mode not in RECIPES and MODES[own.mode].operands}):
        hint = "Only Transformer Engine has it, as DelayedScaling. " if lacking[0] == "fp8-delayed" else ""
        raise InputError(f"torchao cannot train in {lacking[0]}. {hint}It has {', '.join(RECIPES)}.")
    remedy = "Judge the plan under a target, as with --target h100 or Run(target=), and export that run."
    if seen is None and not start.target:
        raise InputError(f"{run.path} has no probe to show which of its products were narrow. {remedy}")
    obstacles = dict.fromkeys(sorted(seen or ()), "not a linear layer")
    obstacles |= {name: own.obstacle or "" for name, own in plans.items() if MODES[own.mode].operands}
    if reasons := [f"{name or MODEL} ({reason})" for name, reason in obstacles.items() if reason]:
        raise InputError(f"{run.path} narrowed what torchao cannot: {abridge(reasons)}. {remedy}")


def plans_of(run: RunFolder) -> list[dict[str, LayerPlan]]:
    """Of each of its models that has narrow layers, as the run last took them up."""
    starts, seen = dict[int, Start](), dict[int, set[str]]()
    for event in run.events():
        if isinstance(event, Start):
            starts[event.model] = event
            seen.pop(event.model, None)
        elif isinstance(event, Gradients):
            seen[event.model] = {name for name, layer in event.layers.items() if layer.rounding}
    for model, start in starts.items():
        if start.layer_plans:
            _refuse_unless_deployable(run, start, seen.get(model))
    plans = [start.layer_plans for start in starts.values() if any(own.shape for own in start.layer_plans.values())]
    if not plans:
        raise InputError(
            f"The log of {run.path} names no narrow layer for torchao to convert. Export a run in a narrow mode, as "
            "from --precision fp8 --target h100."
        )
    return plans


def _results(layer: nn.Module, inputs: Tensor, d_outputs: Tensor) -> list[Tensor]:
    outputs = layer(inputs).float()
    return [outputs.detach(), *torch.autograd.grad(outputs, (inputs, *layer.parameters())[:2], d_outputs)]


def _distances(script: Mapping[str, Any], mode: str, shape: tuple[int, int]) -> tuple[float, float]:
    """Of torchao's layer, and of a plain one."""
    generator = torch.Generator().manual_seed(0)
    outputs, inputs = (min(size, _LARGEST_SIDE) for size in shape)
    sizes = (outputs, inputs), (_ROWS, inputs), (_ROWS, outputs)
    weight, x, dy = (torch.randn(size, generator=generator) for size in sizes)
    plain, ours = (nn.Linear(inputs, outputs, bias=False, device="meta") for _ in range(2))
    plain.weight, ours.weight = nn.Parameter(weight), nn.Parameter(weight)
    wrap(ours, mode)
    expected, distances = _results(ours, x.requires_grad_(), dy), []
    for layer in (script["narrowed"](plain, mode, emulate=True), plain):
        with torch.autocast("cpu", torch.bfloat16):
            found = _results(layer, x, dy)
        distances.append([float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)])
    return max(distances[0]), min(distances[1])


def _checks(file: Path, narrow: Mapping[str, LayerPlan]) -> Iterator[ModeCheck]:
    script = runpy.run_path(str(file))
    for mode in script["RECIPES"]:
        shapes = [own.shape for own in narrow.values() if own.mode == mode and own.shape]
        if not RECIPES[mode].runs_on_a_cpu:
            yield ModeCheck(mode=mode, layers=len(shapes), converted=None, unconverted=None)
            continue
        converted, unconverted = max(_distances(script, mode, shape) for shape in set(shapes))
        check = ModeCheck(mode=mode, layers=len(shapes), converted=converted, unconverted=unconverted)
        if not NEARER * converted <= unconverted:
            raise RunError(f"The export failed its check, and was not kept. {check.describe()} Try torchao 0.18.")
        yield check


def export_plan(run: RunFolder, output: Path) -> PlanExport:
    plans = plans_of(run)
    require_packages("torchao", {"torchao": "torchao"})
    with export_folder(output) as draft:
        return write_torchao(run, plans, draft)


def write_torchao(run: RunFolder, plans: list[dict[str, LayerPlan]], folder: Path) -> PlanExport:
    for name in ("torchao", "torch"):  # as it is imported, it warns of much that is no matter here
        logging.getLogger(name).setLevel(logging.ERROR)
    files = ["convert.py", *(f"convert_{n + 1}.py" for n in range(1, len(plans)))]
    checks, warnings = list[ModeCheck](), list[str]()
    for file, plan in zip(files, plans, strict=True):
        narrow = {name: own for name, own in plan.items() if own.shape}
        wide = {name: own.mode for name, own in plan.items() if not own.shape}
        code = load_template("fpharness.deploy", "convert.py").render(
            narrow={name: own.mode for name, own in narrow.items()},
            modes=sorted({own.mode for own in narrow.values()}),
            autocast={name: MODES[mode].half for name, mode in wide.items() if name},
            recipes=RECIPES,
        )
        (folder / file).write_text(code, encoding="utf-8")
        checks += _checks(folder / file, narrow)
        warnings += [
            f"In the run, some of the model was in {mode}. This script narrows layers, and leaves that to you."
            for mode in sorted({*wide.values()} - {FP32.name, UNQUANTIZED.name})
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
