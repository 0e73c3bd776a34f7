"""Measures the speedup from each fused kernel and back end, by timing the same work with and without it."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.rounds import Rows, median_and_range
from fpharness.kernels.backends import onednn
from fpharness.kernels.cpu import availability
from fpharness.kernels.process_settings import tune_process
from fpharness.machine.world import World
from fpharness.observer import SILENT
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.data.tokenizers.learnt import tokenizer_for
from fpharness.translation.recipe.files import Keys, load_recipe
from fpharness.translation.stored.translator import build_engine
from fpharness.translation.training.feed import TrainingData
from fpharness.translation.training.strategies import DataParallel
from fpharness.translation.training.trainer import Trainer

_GNMT: Keys = {"precision.mode": "bf16"}
_TRANSFORMER = _GNMT | {"train.batch_tokens": 3500}
_SEARCH: Keys = {"search.max_length": 16}
# Each case has a task, a recipe, changes to its keys, and the kernel modules that speed it up most.
_CASES: list[tuple[str, str, Keys, tuple[str, ...]]] = [
    ("train", "multi30k", _GNMT, ("backends.cpu_gemm", "ops.lstm_layer", "ops.cross_entropy", "ops.gradient_norm")),
    ("train", "multi30k", {"precision.mode": "mxfp4"}, ("quantization",)),
    ("train", "multi30k", _GNMT | {"train.r_drop": 3}, ("ops.r_drop",)),
    ("train", "multi30k-tiny", _TRANSFORMER, ("ops.multi_head_attention", "ops.norm", "ops.dropout", "matmul")),
    ("translate", "multi30k", _GNMT | _SEARCH, ("ops.top_k", "ops.lstm")),
    ("translate", "multi30k-tiny", _GNMT | _SEARCH, ("ops.linear", "ops.kv_cache", "ops.norm")),
]
_TURNS_PER_ROUND = 2


def _work(task: str, name: str, changes: Keys, device: torch.device) -> Callable[[int], object]:
    """Return a function that does one turn of the task. Given the same turn number, it uses the same batch."""
    recipe = load_recipe(name, changes | {"train.probe_every": 0})
    corpus = load_corpus(recipe.data, SILENT)
    data = TrainingData(corpus, tokenizer_for(corpus, recipe.tokenizer, SILENT), recipe, SILENT)
    trainer = Trainer(recipe, data, DataParallel(World(device)))

    def train(turn: int) -> object:
        trainer.progress.position = turn
        return trainer.attempt()

    if task == "train":
        return train
    engine, sources = build_engine(recipe, data.tokenizer, trainer.weights(), device), [s for s, _ in corpus.val][:64]
    return lambda turn: engine.translate(sources, SILENT)


def _speedups(work: Callable[[int], object], kernel_off: AbstractContextManager[Any], rounds: int) -> Iterator[float]:
    for number in range(rounds + 1):
        seconds = {True: 0.0, False: 0.0}
        for turn in range(number * _TURNS_PER_ROUND, (number + 1) * _TURNS_PER_ROUND):
            for kernel_on in (True, False) if turn % 2 else (False, True):  # swap, as the second run is faster
                with nullcontext() if kernel_on else kernel_off:
                    began = time.perf_counter()
                    work(turn)
                    seconds[kernel_on] += time.perf_counter() - began
        if number:  # skip the first round, in which the kernels are compiled
            yield seconds[False] / seconds[True]


def kernels(device: torch.device, rounds: int) -> Rows:
    """Measure the speed with each fused kernel or back end, divided by the speed without it."""
    tune_process()
    rows = [["Work", "Kernel", "Speedup"]]
    for task, name, changes, modules in _CASES:
        work, label = _work(task, name, changes, device), f"{task} {name} in {changes['precision.mode']}"
        label += " with R-Drop" * ("train.r_drop" in changes)
        switches = {"all": patch.object(availability, "available", lambda: False)}
        for module in modules:
            switches[module] = patch.object(import_module(f"fpharness.kernels.{module}"), "fusable", lambda *_: False)
        rows += [
            [label, kernel, median_and_range([*_speedups(work, kernel_off, rounds)])]
            for kernel, kernel_off in switches.items()
        ]
    with patch.object(availability, "available", lambda: False):  # oneDNN is used only when our kernels are off
        work = _work("train", "multi30k", {"precision.mode": "fp32"}, device)
        speedups = [*_speedups(work, patch.object(onednn, "IS_FASTER", False), rounds)]
    return [*rows, ["train multi30k in fp32, without our kernels", "backends.onednn", median_and_range(speedups)]]
