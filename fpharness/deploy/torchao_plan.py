"""Exports a run's precision plan as ``convert.py``, a script that quantizes the same layers with torchao.

The plan comes from the run's event log alone, so this works for a user's script as it does for a recipe. To check the
generated script, we convert a random linear layer of each shape with it, and compare its CPU emulation with our own
matmul. Nothing is checked on a GPU.
"""

import inspect
import logging
import runpy
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fpharness import __version__
from fpharness.deploy.exporting import export_folder, load_template
from fpharness.deploy.plans import QUANTIZED_MATMULS, RUNS_AS, UNQUANTIZED_MATMULS, ModelPlan, passes, read_plans
from fpharness.errors import RunError, counted
from fpharness.extras import require
from fpharness.json_record import JsonRecord
from fpharness.numerics.modes import MODES, UNQUANTIZED, find_mode
from fpharness.numerics.scaling import ROTATION_SIGNS
from fpharness.numerics.targets import find_target
from fpharness.precision.linear_layers import is_plain_linear
from fpharness.precision.wrappers import wrap
from fpharness.run.files.folder import RunFolder

# Compared with an unconverted layer, a converted one must be at least this many times closer to our own layer.
_MIN_IMPROVEMENT = 3
_CHECK_ROWS, _CHECK_MAX_FEATURES = 100, 1024
_NEEDS_GPU = "nvfp4"  # torchao has no emulation of it


class ModeCheck(JsonRecord):
    """The result of checking one mode: the worst layer's error relative to our matmul, converted and unconverted."""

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
    switch: str | None = None  # a sentence on the plan's switch, if it has one


def export_plan(run: RunFolder, output: Path) -> PlanExport:
    """Write and check one conversion script for each of the run's quantized models, and a README."""
    plans = read_plans(run)
    require("An export to torchao", "torchao")
    for name in ("torchao", "torch"):  # importing torchao logs many irrelevant warnings
        logging.getLogger(name).setLevel(logging.ERROR)
    files = ["convert.py", *(f"convert_{n + 1}.py" for n in range(1, len(plans)))]
    checks, warnings, first = list[ModeCheck](), list[str](), plans[0]
    rest = [MODES[mode] for mode in first.other_modules.get("", [UNQUANTIZED.name])]
    with export_folder(output) as folder:
        for file, plan in zip(files, plans, strict=True):
            (folder / file).write_text(_script(plan), encoding="utf-8")
            checks += _check_script(folder / file, plan)
            warnings += _warnings(file, plan)
        readme = load_template("fpharness.deploy", "torchao").render(
            name=run.path.resolve().name,
            version=__version__,
            torchao=version("torchao").partition("+")[0],
            plan=first,
            rest=max(rest, key=lambda mode: mode.half),
            files=files,
            checks=checks,
            warnings=warnings,
        )
        (folder / "README.md").write_text(readme, encoding="utf-8", errors="backslashreplace")
    switch = first.describe_switch() if first.switch_at else None
    return PlanExport(files=files, checks=checks, warnings=warnings, switch=switch)


def _script(plan: ModelPlan) -> str:
    modes = {mode for modes in plan.layers.values() for mode in modes}
    sources = QUANTIZED_MATMULS | UNQUANTIZED_MATMULS
    autocast = {name: [MODES[mode].half for mode in modes] for name, modes in plan.other_modules.items()}
    return load_template("fpharness.deploy", "convert.py").render(
        layers=plan.layers,
        # The user puts the whole model under autocast. The script does so only if the switch turns autocast on or off.
        autocast={name: enabled for name, enabled in autocast.items() if name or len(set(enabled)) > 1},
        switch_at=plan.switch_at,
        matmuls={name: sources[name] for mode in sorted(modes) for name in passes(mode)},
        has_pairs=any("+" in mode for mode in modes),
        fnuz=plan.target is not None and find_target(plan.target).fnuz,
        signs=ROTATION_SIGNS,
        is_plain_linear=inspect.getsource(is_plain_linear),
    )


def _warnings(file: str, plan: ModelPlan) -> Iterator[str]:
    for mode in sorted({mode for modes in plan.other_modules.values() for mode in modes} - UNQUANTIZED_MATMULS.keys()):
        if mode in RUNS_AS:
            yield f"Part of the run was in {mode}. {file} runs it in {RUNS_AS[mode]}, which has the same matmuls."
        else:
            yield f"Part of the model ran in {mode}. {file} only quantizes layers, so set up {mode} yourself."


def _check_script(file: Path, plan: ModelPlan) -> Iterator[ModeCheck]:
    script, layers = runpy.run_path(str(file)), plan.layers
    for mode in sorted({mode for modes in layers.values() for mode in modes if find_mode(mode).quantized}):
        shapes = [shape for name, shape in plan.shapes.items() if mode in layers[name]]
        if _NEEDS_GPU in passes(mode):
            yield ModeCheck(mode=mode, layers=len(shapes), converted=None, unconverted=None)
            continue
        converted, unconverted = max(_relative_errors(script, mode, plan.target, shape) for shape in set(shapes))
        check = ModeCheck(mode=mode, layers=len(shapes), converted=converted, unconverted=unconverted)
        if _MIN_IMPROVEMENT * converted > unconverted or converted == torch.inf:
            raise RunError(f"The export failed its check, and was not kept. {check.describe()} Try torchao 0.18.")
        yield check


def _relative_errors(
    script: Mapping[str, Any], mode: str, target: str | None, shape: tuple[int, int]
) -> tuple[float, float]:
    """Return two relative errors against our own layer, over the output and both gradients.

    The first is the largest error of the script's layer. The second is the smallest error of an unconverted layer,
    counting only the matmuls that the mode quantizes.
    """
    generator = torch.Generator().manual_seed(0)
    outputs, inputs = (min(size, _CHECK_MAX_FEATURES) for size in shape)
    sizes = (outputs, inputs), (_CHECK_ROWS, inputs), (_CHECK_ROWS, outputs)
    weight, x, dy = (torch.randn(size, generator=generator) for size in sizes)
    plain, ours = (nn.Linear(inputs, outputs, bias=False, device="meta") for _ in range(2))
    plain.weight, ours.weight = nn.Parameter(weight), nn.Parameter(weight)
    # Name the layer in `layers`, or a target would take it for an output layer and leave it unquantized.
    wrap(ours, mode, layers={"": mode}, target=target)
    expected, errors = _with_gradients(ours(x.requires_grad_()), ours, x, dy), []
    for layer in (script["quantized"](plain, [mode], emulate=True), plain):
        with torch.autocast("cpu", torch.bfloat16):
            y = layer(x)
        ratios = ((a - b).norm() / b.norm() for a, b in zip(_with_gradients(y, layer, x, dy), expected, strict=True))
        errors.append([float(ratio.nan_to_num(torch.inf, torch.inf)) for ratio in ratios])  # max would ignore a NaN
    forward, backward = passes(mode)[0], passes(mode)[-1]
    matmuls = zip((forward, backward, backward), errors[1], strict=True)
    return max(errors[0]), min(error for name, error in matmuls if name in QUANTIZED_MATMULS)


def _with_gradients(y: Tensor, layer: nn.Module, x: Tensor, dy: Tensor) -> list[Tensor]:
    return [y.detach().float(), *torch.autograd.grad(y.float(), (x, next(layer.parameters())), dy)]
