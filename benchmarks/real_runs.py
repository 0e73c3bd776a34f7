"""Times real ``fpharness train`` runs of the shipped recipes, in each mode and against the last release."""

import io
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from benchmarks.rounds import Contender, Result, Rows, median_and_range, time_in_processes
from benchmarks.worker import ROOT, run_worker
from fpharness.errors import InputError

RELEASE = "69287a8"  # the commit of the last release
RECIPES = ("multi30k", "multi30k-tiny")
QUANTIZED = ("fp8", "fp8-rowwise", "fp8-delayed", "fp8-blockwise", "mxfp8", "mxfp6", "mxfp4", "nvfp4", "int8")
T5 = "google-t5/t5-small"
T5_KEYS = (f"model.pretrained={T5}", "data.source_prefix=translate English to German:")
TURNS_PER_ROUND = 3


def real_run(
    tree: Path,
    recipe: Path | str,
    mode: str,
    device: torch.device,
    measure: int | str = 25_000,
    keys: Sequence[str] = (),
    kernels: bool = True,
) -> Iterator[int]:
    """Train in turns of ``measure`` tokens. If ``measure`` is "saved", yield each update's activation bytes instead."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--precision", mode, "--device", device, "--out", Path(folder, "run"), "--no-eval"]
        options += [word for key in ("train.max_updates=9999", *keys) for word in ("--set", key)]
        yield from run_worker(sys.executable, "train.py", measure, recipe, *options, tree=tree, kernels=kernels)


@contextmanager
def released_tree() -> Iterator[Path]:
    """Yield a temporary checkout of the last release."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True, check=False)
    if archive.returncode:
        raise InputError(f"This part needs commit {RELEASE}: run it in a full clone of the repository.")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
        yield Path(folder)


def _runs(name: str, device: torch.device, measure: int | str = 25_000) -> dict[str, Contender]:
    recipe = ROOT / "recipes" / f"{name}.toml"
    return {mode: partial(real_run, ROOT, recipe, mode, device, measure) for mode in ("fp32", "fp16", "bf16")}


def speed_rows(results: Mapping[str, Result]) -> Rows:
    """Return a row for each contender, with its throughput and its speedup over the first."""
    first = next(iter(results.values()))
    return [
        [name, median_and_range(result.throughputs, ",.0f"), median_and_range(result.speedup_over(first))]
        for name, result in results.items()
    ]


def modes(device: torch.device, rounds: int) -> Rows:
    """Compare the training speed of fp16 and bf16 with that of fp32."""
    rows = [["", "", "Tokens/s", "Against fp32"]]
    for name in RECIPES:
        rows += [
            [name, *row]
            for row in speed_rows(time_in_processes(_runs(name, device), device, rounds, TURNS_PER_ROUND, 1))
        ]
    return rows


def release(device: torch.device, rounds: int) -> Rows:
    """Compare the training speed in bf16 with that of the last release."""
    rows = [["", "", "Tokens/s", "Against the release"]]
    with released_tree() as old:
        for name in RECIPES:
            recipe, trees = old / "recipes" / f"{name}.toml", {RELEASE: old, "now": ROOT}
            runs = {label: partial(real_run, tree, recipe, "bf16", device) for label, tree in trees.items()}
            rows += [[name, *row] for row in speed_rows(time_in_processes(runs, device, rounds, TURNS_PER_ROUND, 1))]
    return rows


def activations(device: torch.device, rounds: int) -> Rows:
    """Measure the activations that an update saves for its backward pass, over the first batches of each recipe."""
    rows = [["", "", "MiB", "Against fp32"]]
    for name in RECIPES:
        sizes = {mode: sum(islice(run(), rounds)) for mode, run in _runs(name, device, "saved").items()}
        rows += [
            [name, mode, f"{size / rounds / 2**20:,.1f}", f"{size / sizes['fp32']:.2f}"] for mode, size in sizes.items()
        ]
    return rows


def quantized(device: torch.device, rounds: int) -> Rows:
    """Compare the training speed of each low-precision mode with that of amp-bf16, on multi30k-quick."""
    recipe = ROOT / "recipes/multi30k-quick.toml"
    runs = {mode: partial(real_run, ROOT, recipe, mode, device) for mode in ("amp-bf16", *QUANTIZED)}
    return [
        ["", "Tokens/s", "Against amp-bf16"],
        *speed_rows(time_in_processes(runs, device, rounds, TURNS_PER_ROUND, 1)),
    ]


def without_kernels(device: torch.device, rounds: int) -> Rows:
    """Train multi30k-quick without our CPU kernels, as on a Mac or on Windows."""
    runs = {
        mode: partial(real_run, ROOT, "multi30k-quick", mode, device, 10_000, kernels=False)
        for mode in ("amp-bf16", "fp32", "fp8")
    }
    return [
        ["", "Tokens/s", "Against amp-bf16"],
        *speed_rows(time_in_processes(runs, device, rounds, TURNS_PER_ROUND, 1)),
    ]


def int8(device: torch.device, rounds: int) -> Rows:
    """Compare int8 with bf16 on a Transformer of width 512 with 3 + 3 layers. Its classifier stays in BF16."""
    shape = ("model.hidden_size=512", "model.feed_forward=2048", "model.heads=8", "model.layers=3")
    keys = (*shape, "train.batch_tokens=4000", "train.accumulate=1")
    keys_of = {"bf16": keys, "int8": (*keys, "precision.layers.classifier=amp-bf16")}
    runs = {mode: partial(real_run, ROOT, "multi30k-tiny", mode, device, 7000, keys_of[mode]) for mode in keys_of}
    return [["", "Tokens/s", "Against bf16"], *speed_rows(time_in_processes(runs, device, rounds, TURNS_PER_ROUND, 2))]


def moments(device: torch.device, rounds: int) -> Rows:
    """Compare the training speed with 8-bit, 4-bit and FP32 Adam moments, in bf16-lean."""
    rows = [["", "", "Tokens/s", "Against FP32 moments"]]
    for name, keys, tokens in (("multi30k", (), 25_000), ("t5-small", T5_KEYS, 3000)):
        runs = {
            fmt: partial(real_run, ROOT, "multi30k", "bf16-lean", device, tokens, (*keys, f"optimizer.moments={fmt}"))
            for fmt in ("fp32", "int8", "int4")
        }
        rows += [[name, *row] for row in speed_rows(time_in_processes(runs, device, rounds, TURNS_PER_ROUND, 1))]
    return rows
