"""Estimating the memory and the disk space that a run needs, and finding options that would make it fit."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from fpharness.errors import InputError, RunError
from fpharness.kernels.ops.cross_entropy import MIN_CHUNK_ROWS
from fpharness.machine import memory
from fpharness.translation.recipe.files import Keys, changed, keys_of
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.training.pretrained.lora import adapted_layers, in_adapter
from fpharness.translation.training.recompute import blocks_of

_MOMENT_BYTES = {"fp32": 8, "int8": 2.125, "int4": 1.125}
_PROCESS_BYTES = 500 * 2**20  # used by Python, torch and the corpus
# The activations that are saved for the backward pass take this many bytes per token, for each input or output feature
# of a weight matrix. The values were measured on t5-small and GNMT.
_ACTIVATION_BYTES = {True: 3.5, False: 5.0}  # keyed by whether the mode is half precision
_LEAN: Keys = {"precision.mode": "bf16-lean", "optimizer.moments": "int8"}


@dataclass(frozen=True)
class Sizes:
    """The sizes of a model and of its largest batch. A size that is not known yet is zero."""

    parameters: int  # without any adapter
    per_rank: int = 0  # the parameters of a LoRA adapter of rank 1
    widths: int = 0  # the sum of the input and output features of all weight matrices
    blocks: int = 0
    vocabulary: int = 0
    tokens: int = 0  # the tokens on the longer side of the batch, with padding

    @classmethod
    def of(cls, model: nn.Module, vocabulary: int, tokens: int) -> "Sizes":
        params = [param for name, param in model.named_parameters() if not in_adapter(name)]
        return cls(
            parameters=sum(param.numel() for param in params),
            per_rank=sum(sum(layer.weight.shape) for layer in adapted_layers(model).values()),
            widths=sum(sum(param.shape) for param in params if param.dim() == 2 and len(param) < vocabulary),
            blocks=len([*blocks_of(model)]),
            vocabulary=vocabulary,
            tokens=tokens,
        )

    def trained(self, recipe: Recipe) -> int:
        return self.per_rank * recipe.train.lora if recipe.train.lora else self.parameters


def moment_bytes(recipe: Recipe) -> float:
    """Return the bytes of optimizer state for each trained parameter."""
    optimizer = recipe.optimizer
    halved = optimizer.name == "sgd" or (recipe.precision.plan.mode.half_moments and optimizer.moments == "fp32")
    return 4 if halved else _MOMENT_BYTES[optimizer.moments]


def state_bytes(recipe: Recipe, sizes: Sizes) -> float:
    """Return the least memory that an update needs: the weights, the gradients and the optimizer's state."""
    mode, train = recipe.precision.plan.mode, recipe.train
    weights, gradients = (2, 4 if train.accumulate > 1 else 2) if mode.masterless else (4, 4)
    base = sizes.parameters * (2 if mode.half else 4) if train.lora else 0
    return base + sizes.trained(recipe) * (weights + gradients + moment_bytes(recipe) + 4 * bool(train.ema_decay))


def memory_bytes(recipe: Recipe, sizes: Sizes) -> float:
    mode, train = recipe.precision.plan.mode, recipe.train
    tokens = sizes.tokens / train.accumulate * (2 if train.r_drop else 1)
    # Recomputation keeps one block's activations, and the inputs of the other blocks.
    kept = min(1, 2.5 / sizes.blocks) if train.recompute and sizes.blocks else 1
    activations = tokens * sizes.widths * _ACTIVATION_BYTES[mode.half] * kept
    logit_rows = min(tokens, 2 * MIN_CHUNK_ROWS) if train.recompute and not mode.operands else tokens
    logits = logit_rows * sizes.vocabulary * (2 if mode.half else 4)
    # A half-precision mode needs 2 more bytes for each weight, for the half-precision copy of the master weights. A
    # mode without master weights needs them too, because saving a checkpoint makes an FP32 copy.
    copies = 2 * sizes.trained(recipe) * mode.half
    loading = 4 * sizes.parameters if recipe.model.pretrained else 0
    return _PROCESS_BYTES + max(state_bytes(recipe, sizes) + copies + activations + logits, loading)


def disk_bytes(recipe: Recipe, sizes: Sizes) -> float:
    """Return the peak disk use: all kept checkpoints, the best one, and one that is being written."""
    train = recipe.train
    kept = max(train.keep_checkpoints, recipe.validation.average) + len(train.keep_updates) + train.evaluate + 1
    checkpoint = sizes.trained(recipe) * (4 + moment_bytes(recipe) + 4 * bool(train.ema_decay))
    return kept * checkpoint + 4 * sizes.parameters * bool(recipe.model.pretrained or train.init_from)


def _remedies(recipe: Recipe, sizes: Sizes) -> Iterator[Keys]:
    """Yield changes to the recipe that save memory, starting with the one that affects the results least."""
    passes: list[Keys] = [{}, {"train.recompute": True}]
    passes += [{"train.recompute": True, "train.accumulate": recipe.train.accumulate * n} for n in (2, 4, 8)]
    lora: Keys = {"train.lora": recipe.train.lora or 8}
    adapters = [lora, lora | {"precision.mode": "bf16"}] if recipe.model.pretrained and sizes.per_rank else []
    states: list[Keys] = [{}, {"optimizer.moments": "int8"}, _LEAN, *adapters]
    for state in states:
        yield from (state | more for more in passes)


def _as_flags(recipe: Recipe, keys: Keys) -> str:
    flags, now = {"train.lora": "--lora ", "precision.mode": "--precision "}, keys_of(recipe)
    new = {key: value for key, value in keys.items() if now.get(key) != value}
    return " ".join(flags.get(key, f"--set {key}=") + str(value).lower() for key, value in new.items())


def _remedy(recipe: Recipe, sizes: Sizes, need: Callable[[Recipe, Sizes], float], room: float) -> str | None:
    for keys in _remedies(recipe, sizes):
        try:
            needed = need(changed(recipe, keys), sizes)
        except InputError:  # these keys are not valid for this recipe
            continue
        if needed <= room:
            return f"With {_as_flags(recipe, keys)} it would take about {in_gib(needed)}."
    return None


def in_gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{max(1, size / 2**20):,.0f} MiB"


def check_memory(recipe: Recipe, sizes: Sizes, device: torch.device) -> str | None:
    """Raise if the run cannot fit in memory, or return a warning if it may not fit.

    Without this check, Linux would kill the process with no message.
    """
    on_gpu = device.type == "cuda"
    room = torch.cuda.get_device_properties(device).total_memory if on_gpu else memory.machine_memory()
    if (needed := memory_bytes(recipe, sizes)) <= room:
        return None
    remedy = _remedy(recipe, sizes, memory_bytes, room) or recipe.model.how_to_shrink
    problem = f"and this {'GPU' if on_gpu else 'machine'} has {in_gib(room)}. {remedy}"
    if (least := state_bytes(recipe, sizes)) > room and not (on_gpu and recipe.parallel.strategy != "ddp"):
        subject = f"Training {sizes.parameters:,} parameters"
        raise RunError(f"Out of memory. {subject} needs at least {in_gib(least)}, {problem}")
    return f"Warning: the run may need {in_gib(needed)} of memory, {problem}"


def describe_needs(recipe: Recipe, sizes: Sizes, device: torch.device, processes: int, folder: Path) -> list[str]:
    """Return a note on the memory and disk that the run needs, and any warnings. Raise if it cannot fit in memory."""
    disk, warning = disk_bytes(recipe, sizes), check_memory(recipe, sizes, device)
    needs = f"{in_gib(memory_bytes(recipe, sizes))} of memory{' in each process' * (processes > 1)}"
    notes = [f"Expect about {needs}, and up to {in_gib(disk)} of disk.", *([warning] if warning else [])]
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if disk > (room := shutil.disk_usage(existing).free):
        remedy = _remedy(recipe, sizes, disk_bytes, room) or "Make room, or choose another --out."
        notes.append(f"Warning: the run may need {in_gib(disk)} of disk, and {in_gib(room)} are free. {remedy}")
    return notes


def how_to_shrink_batches(recipe: Recipe) -> str:
    train = recipe.train
    return (
        f"Add --set train.accumulate={2 * train.accumulate}, which splits the same batch into smaller parts"
        f"{'' if train.recompute else ', or --set train.recompute=true'}, or lower "
        f"train.batch_{'tokens' if train.batch_tokens else 'sentences'} or train.max_length."
    )
