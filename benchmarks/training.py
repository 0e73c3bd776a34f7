"""Measures our training speed and memory against stock PyTorch, and our half-precision modes against our FP32."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.rounds import Contender, Result, Rows, fastest_stock, median_and_range, time_in_processes
from benchmarks.stock import StockGNMT, StockTransformer, bucketed_batches, stock_updates
from examples import gpt
from fpharness import Run, wrap
from fpharness.kernels.backends.hardware import has_half_hardware
from fpharness.kernels.matmul import Matmul
from fpharness.kernels.process_settings import tune_process
from fpharness.machine.world import World
from fpharness.numerics.modes import MODES
from fpharness.observer import SILENT
from fpharness.run.files.events import Step
from fpharness.run.tracker import PROBE_EVERY
from fpharness.translation.data.batches import BatchPlan
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.data.store import TokenStore, open_store
from fpharness.translation.data.tokenizers.base import Vocabulary
from fpharness.translation.data.tokenizers.learnt import tokenizer_for
from fpharness.translation.recipe.files import changed, load_recipe
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.training.strategies import DataParallel
from fpharness.translation.training.trainer import Trainer

SENTENCES = 128


@dataclass(frozen=True)
class Workload:
    recipe: Recipe
    store: TokenStore
    device: torch.device
    updates_per_round: int
    sentences: int = SENTENCES  # per update

    def typical_batches(self, batches: list[np.ndarray]) -> list[np.ndarray]:
        """Return one round's batches, evenly spaced by sentence length, so that they represent a whole epoch."""
        ordered = sorted(batches, key=lambda pairs: self.store.lengths[pairs].mean())
        return [ordered[int((i + 0.5) * len(ordered) / self.updates_per_round)] for i in range(self.updates_per_round)]

    def flops_per_token(self) -> float:
        """Return the FLOPs per unpadded token of the weight matmuls, in the forward and backward passes."""
        size, layers = self.recipe.model.hidden_size, self.recipe.model.layers
        encoder = (16 + 12 + 8 * (layers - 2) + 1) * size**2
        decoder = (8 + 12 * (layers - 1) + 1) * size**2 + size * self.recipe.tokenizer.vocab_size
        if self.recipe.model.arch == "transformer":  # cross-attention's keys and values count as source FLOPs
            encoder, decoder = 14 * layers * size**2, 14 * layers * size**2 + size * self.recipe.tokenizer.vocab_size
        source, target = self.store.lengths.mean(0)
        return 6 * (source * encoder + (target - 1) * decoder) / (source + target)


def multi30k_workload(device: torch.device, changes: dict[str, Any] | None = None) -> Workload:
    recipe = load_recipe("multi30k-gnmt", changes or {})
    corpus = load_corpus(recipe.data, SILENT)
    store = open_store(corpus.train, tokenizer_for(corpus, recipe.tokenizer, SILENT), SILENT)
    return Workload(recipe, store, device, 6 if device.type == "cpu" else 50)


def wmt_workload(device: torch.device, changes: dict[str, Any] | None = None, longest: int = 50) -> Workload:
    """Return the WMT model with random sentences of 5 to 50 tokens, whose source and target have similar lengths."""
    rng = np.random.default_rng(0)
    recipe = load_recipe("wmt16-gnmt", {"train.batch_sentences": SENTENCES, **(changes or {})})
    typical = rng.triangular(5, 22, 50, (50_000, 1))
    lengths = np.clip(typical * rng.normal(1, 0.1, (len(typical), 2)), 5, longest).astype(np.int32)
    ids = rng.integers(4, recipe.tokenizer.vocab_size, lengths.sum(), np.uint16)
    return Workload(recipe, TokenStore(ids, lengths, 0), device, 1 if device.type == "cpu" else 30)


def our_updates(workload: Workload, changes: dict[str, Any], longest_first: bool = False) -> Iterator[int]:
    """Train with our trainer, and yield each update's tokens.

    With ``longest_first``, a two-sentence batch first allocates Adam's state, and the longest batch follows. The peak
    memory then includes both.
    """
    tune_process()
    fixed = {"precision.init_scale": 256, "optimizer.lr": 1e-4, "train.probe_every": 0, "train.log_every": 10**9}
    recipe = changed(workload.recipe, fixed | changes)
    plan: Any = BatchPlan(workload.store, np.arange(len(workload.store.lengths)), 0, workload.sentences, None)
    batches = workload.typical_batches([plan.at(position) for position in range(len(plan))])
    first = [plan.pairs[:2], plan.largest()] * longest_first
    plan.at = lambda position: first[position] if position < len(first) else batches[position % len(batches)]
    tokenizer = SimpleNamespace(vocabulary=Vocabulary(recipe.tokenizer.vocab_size))
    data: Any = SimpleNamespace(train=plan, tokenizer=tokenizer, subword_dropout=None, planned_updates=10**4)
    trainer = Trainer(recipe, data, DataParallel(World(workload.device)))
    while True:
        yield outcome.tokens if isinstance(outcome := trainer.attempt(), Step) else 0


def baseline_updates(
    workload: Workload, amp: torch.dtype | None = None, longest_first: bool = False, compiled: bool = False
) -> Iterator[int]:
    settings = workload.recipe.model
    sizes = (workload.recipe.tokenizer.vocab_size, settings.hidden_size, settings.layers)
    model = StockGNMT(*sizes) if settings.arch == "gnmt" else StockTransformer(*sizes, settings.heads)
    model.compile(dynamic=True, disable=not compiled)
    batches = bucketed_batches(workload.store, workload.sentences)
    chosen = [batches[0][:2], batches[-1]] * longest_first + workload.typical_batches(batches) * 1000
    return stock_updates(model.to(workload.device), workload.store, chosen, amp)


def large_matmuls(device: torch.device, mode: str) -> Iterator[int]:
    """Multiply large matrices and yield the FLOPs, to measure the machine's peak speed alongside the contenders."""
    tune_process()
    rows, inner, columns = (1024, 1024, 4096) if device.type == "cpu" else (4096, 4096, 8192)
    matmul = Matmul(MODES[mode], device)
    left, right = (matmul.inputs(torch.randn(size, inner, device=device)) for size in (rows, columns))
    while True:
        for _ in range(16):
            matmul.multiply(left, right.T)
        yield 16 * 2 * rows * inner * columns


def _table(workload: Workload, results: dict[str, Result]) -> Rows:
    baseline = fastest_stock(results)
    fp32_peak = results.pop("fp32 matmuls")
    half_peak = results.pop("fp16 matmuls", fp32_peak)
    rows = [["", "Tokens/s", f"Against {baseline}", "Against our fp32", "Of peak FLOP/s", "Peak MiB"]]
    for name, result in results.items():
        share = (
            np.median(result.speedup_over(fp32_peak if name.endswith("fp32") else half_peak))
            * workload.flops_per_token()
        )
        ratios = (median_and_range(result.speedup_over(results[other])) for other in (baseline, "fp32"))
        rows.append(
            [
                name,
                median_and_range(result.throughputs, ",.0f"),
                *ratios,
                f"{share:.0%}",
                f"{result.memory / 2**20:,.0f}",
            ]
        )
    return rows


def _contenders(workload: Workload, modes: tuple[str, ...], longest_first: bool) -> dict[str, Contender]:
    contenders: dict[str, Contender] = {"stock fp32": partial(baseline_updates, workload, None, longest_first)}
    contenders["fp32 matmuls"] = partial(large_matmuls, workload.device, "fp32")
    if workload.device.type == "cuda":  # on most CPUs, stock AMP cannot run an LSTM
        contenders["stock amp"] = partial(baseline_updates, workload, torch.float16, longest_first)
        contenders["stock amp-bf16"] = partial(baseline_updates, workload, torch.bfloat16, longest_first)
        contenders["fp16 matmuls"] = partial(large_matmuls, workload.device, "fp16")
    if workload.recipe.model.arch == "transformer":  # torch.compile does not trace an nn.LSTM
        amp = torch.bfloat16 if has_half_hardware(workload.device.type, torch.bfloat16) else None
        contenders[f"stock compiled {'amp-bf16' if amp else 'fp32'}"] = partial(
            baseline_updates, workload, amp, longest_first, compiled=True
        )
    return contenders | {
        mode: partial(our_updates, workload, {"precision.mode": mode}, longest_first) for mode in modes
    }


def multi30k(device: torch.device, rounds: int) -> Rows:
    """Train multi30k-gnmt: hidden size 256, 2 layers, a vocabulary of 8,000, and 128 sentences per batch."""
    workload = multi30k_workload(device)
    contenders, turns = _contenders(workload, ("fp32", "fp16", "amp", "bf16"), False), workload.updates_per_round
    return _table(workload, time_in_processes(contenders, device, rounds, turns, warm_up=turns))


def compiled_peer(device: torch.device, rounds: int) -> Rows:
    """Train a Transformer on Multi30k: hidden size 128, 2 + 2 layers, and 128 sentences per batch."""
    workload = multi30k_workload(device, {"model.arch": "transformer", "model.hidden_size": 128})
    contenders, turns = _contenders(workload, ("fp32", "bf16"), False), workload.updates_per_round
    return _table(workload, time_in_processes(contenders, device, rounds, turns, warm_up=turns))


def wmt(device: torch.device, rounds: int) -> Rows:
    """Train the WMT GNMT (hidden size 1,024, 4 layers) on batches of 128 random sentences, the longest included."""
    return _at_full_size(wmt_workload(device), rounds)


def transformer(device: torch.device, rounds: int) -> Rows:
    """Train Transformer base (hidden size 512, 6 + 6 layers) on batches of 128 random sentences."""
    base = {"arch": "transformer", "hidden_size": 512, "layers": 6, "heads": 8, "dropout": 0.1}
    return _at_full_size(wmt_workload(device, {f"model.{key}": value for key, value in base.items()}), rounds)


def _at_full_size(workload: Workload, rounds: int) -> Rows:
    device, on_cpu = workload.device, workload.device.type == "cpu"
    contenders = _contenders(workload, ("fp32",) if on_cpu else ("fp32", "fp16", "amp", "bf16", "amp-bf16"), True)
    rounds, warm_up = (min(rounds, 2), 2) if on_cpu else (rounds, 2 + workload.updates_per_round)
    return _table(workload, time_in_processes(contenders, device, rounds, workload.updates_per_round, warm_up))


def diagnostics(device: torch.device, rounds: int) -> Rows:
    """Measure the cost of the default diagnostics in fp16, by running them 100 times as often."""
    workload, mode = multi30k_workload(device), {"precision.mode": "fp16"}
    often = mode | {"train.probe_every": 1, "train.log_every": 1}
    results = time_in_processes(
        {"off": partial(our_updates, workload, mode), "on": partial(our_updates, workload, often)},
        device,
        rounds,
        workload.updates_per_round,
        2,
    )
    costs = [ratio - 1 for ratio in results["off"].speedup_over(results["on"])]
    return [
        ["", "Extra time"],
        ["On every update", median_and_range(costs, ".1%")],
        ["On every 100th, the default", median_and_range([c / 100 for c in costs], ".2%")],
    ]


class _LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.output = nn.Embedding(2000, 256), nn.Linear(256, 2000)
        self.lstm = nn.LSTM(256, 256, num_layers=2, batch_first=True)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.output(self.lstm(self.embedding(ids))[0])


def _own_loop(mode: str, device: torch.device) -> Iterator[int]:
    model = _LanguageModel().to(device)
    wrapper = wrap(model, mode, grad_clip=5)
    optimizer = torch.optim.Adam(wrapper.fp32_params)
    for ids in cycle(torch.randint(2000, (8, 64, 33), device=device)):
        result = wrapper.step(
            nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()), optimizer
        )
        yield ids[:, 1:].numel() * result.applied


def own_loop(device: torch.device, rounds: int) -> Rows:
    """Train a two-layer nn.LSTM language model in a user's own loop (hidden size 256, batches of 64 x 32 tokens)."""
    results = time_in_processes(
        {mode: partial(_own_loop, mode, device) for mode in ("fp32", "fp16", "amp", "bf16")}, device, rounds, 8, 3
    )
    rows = [
        [mode, median_and_range(result.throughputs, ",.0f"), median_and_range(result.speedup_over(results["fp32"]))]
        for mode, result in results.items()
    ]
    return [["", "Tokens/s", "Against fp32"], *rows]


def _gpt_loop(mode: str, tracked: bool) -> Iterator[int]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        run = stack.enter_context(Run(Path(folder, "run"), precision=mode)) if tracked else None
        model = gpt.GPT()
        wrapper = run.wrap(model) if run else wrap(model, mode)
        optimizer = torch.optim.AdamW(model.parameters())
        for ids in cycle(torch.randint(256, (8, 8, 65))):
            loss = nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
            yield wrapper.step(loss, optimizer).applied


def tracking(device: torch.device, rounds: int) -> Rows:
    """Measure the time that fpharness.Run adds to an update of the example's GPT. Each round has one gradient probe."""
    rows = [["", "Extra time"]]
    for mode in ("fp32", "bf16", "mxfp4"):
        loops: dict[str, Contender] = {str(tracked): partial(_gpt_loop, mode, tracked) for tracked in (False, True)}
        plain, tracked = time_in_processes(loops, device, min(rounds, 3), PROBE_EVERY, 5).values()
        rows.append([mode, median_and_range([ratio - 1 for ratio in plain.speedup_over(tracked)], ".1%")])
    return rows
