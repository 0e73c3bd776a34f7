"""Measures the bytes per parameter in each mode, and how a run's start-up time and memory grow with the corpus."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from benchmarks.rounds import Rows
from fpharness import SAM, Adam, GradBalancer, wrap
from fpharness.numerics.modes import MODES
from fpharness.observer import SILENT
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.data.tokenizers.learnt import tokenizer_for
from fpharness.translation.experiments.compare.one_batch import observe_update
from fpharness.translation.recipe.files import load_recipe
from fpharness.translation.training.feed import TrainingData

_LAYERS, _WIDTH = 100, 256


def _peak_per_parameter(mode: str, moments: str, technique: str) -> float:
    """Return the allocator's peak bytes per parameter during an update, for a model with negligible activations."""
    model = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(_LAYERS))

    def losses() -> dict[str, torch.Tensor]:
        total = torch.stack([param.mean().float() for param in model.parameters()]).sum()
        return {"one": total, "other": total * 2}

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for param in model.parameters():
            param.data = param.data.clone()  # so that the profiler counts the weights' allocation
        wrapper = wrap(model, mode, loss_scale=64, balancer=GradBalancer() if technique == "balancing" else None)
        adam = Adam(wrapper.parameters(), moments=moments)
        optimizer = SAM(adam) if technique == "SAM" else adam
        for step in range(4 if technique == "accumulation" else 2):
            wrapper.step(losses, optimizer, update=technique != "accumulation" or step % 2 == 1)
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(trace := f"{folder}/trace.json")
        events = json.loads(Path(trace).read_bytes())["traceEvents"]
    # Keep our own total, because the profiler's also subtracts freed blocks that were allocated before it started.
    live: dict[int, int] = {}  # the size of each live block, by its address
    allocated = peak = 0
    for event in sorted((e for e in events if e.get("name") == "[memory]"), key=lambda e: e["ts"]):
        address, size = event["args"]["Addr"], max(0, event["args"]["Bytes"])
        allocated += size - live.get(address, 0)
        live[address], peak = size, max(peak, allocated)
    return peak / (_LAYERS * _WIDTH**2)


def bytes_per_parameter(device: torch.device, rounds: int) -> Rows:
    """Measure the bytes per parameter during an Adam step, and how much each technique adds to the peak."""
    techniques = ("accumulation", "SAM", "balancing")
    columns = ["Mode", "Weights", "Gradients", "Master weights", "Moments", "Total", "Peak"]
    rows = [[*columns, *(f"+ {name}" for name in techniques)]]
    settings = [(name, "fp32") for name, mode in MODES.items() if not (mode.tf32 or mode.operands)]
    for mode, moments in [*settings, ("bf16-lean", "int8"), ("bf16-lean", "int4")]:
        recipe = load_recipe("demo", {"precision.mode": mode, "optimizer.moments": moments, "model.hidden_size": 512})
        corpus = load_corpus(recipe.data, SILENT)
        data = TrainingData(corpus, tokenizer_for(corpus, recipe.tokenizer, SILENT), recipe, SILENT)
        observed = observe_update(recipe, data, device, None, 1024)
        assert observed is not None
        sizes, plain = list(observed[1].values()), _peak_per_parameter(mode, moments, "none")
        added = [_peak_per_parameter(mode, moments, technique) - plain for technique in techniques]
        rows.append([f"{mode}, {moments} moments", *(f"{size:.2f}" for size in (*sizes, sum(sizes), plain, *added))])
    return rows


def growth(device: torch.device, rounds: int) -> Rows:
    """Time the first update of `small` with an empty cache, on 5 and 50 numbered copies of Multi30k."""
    pairs = list(load_corpus(load_recipe("multi30k", {}).data, SILENT).train)
    rows = [["Pairs", "Seconds to the first update", "Peak MiB"]]
    for copies in (5, 50):
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, "corpus.tsv")).open("w", encoding="utf-8") as file:
                file.writelines(
                    f"{source} {copy}\t{target} {copy}\n" for copy in range(copies) for source, target in pairs
                )
            command = [sys.executable, "-m", "fpharness", "train", "--train", str(path), "--out", f"{folder}/run"]
            command += ["--no-eval", "--device", "cpu", "--set", "train.max_updates=1"]
            began = time.perf_counter()
            subprocess.run(command, env=os.environ | {"FPHARNESS_CACHE": folder}, check=True, capture_output=True)
            seconds = time.perf_counter() - began
            peak = json.loads(Path(folder, "run/summary.json").read_bytes())["peak_memory_bytes"]
        rows.append([f"{copies * len(pairs):,}", f"{seconds:.1f}", f"{peak / 2**20:,.0f}"])
    return rows
