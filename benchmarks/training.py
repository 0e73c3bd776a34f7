"""Training speed and memory: ours against the stock baseline, and the half modes against our FP32."""

import runpy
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

from benchmarks.guest import ROOT
from benchmarks.rounds import Contender, Result, Rows, race, spread
from benchmarks.stock import StockGNMT, StockTransformer, bucketed_batches, stock_updates
from fpharness import Run, wrap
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
from fpharness.translation.data.tokenizers.learnt import tokenizer_for
from fpharness.translation.data.tokenizers.vocabulary import Vocabulary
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
    pieces: int  # updates to a round
    sentences: int = SENTENCES  # to an update

    def typical(self, batches: list[np.ndarray]) -> list[np.ndarray]:
        """A round's batches, spread evenly over an epoch's lengths, so that a few stand for all."""
        ordered = sorted(batches, key=lambda pairs: self.store.lengths[pairs].mean())
        return [ordered[int((i + 0.5) * len(ordered) / self.pieces)] for i in range(self.pieces)]

    def flops_per_token(self) -> float:
        """Of the weight products alone, forward and backward, on unpadded tokens."""
        size, layers = self.recipe.model.hidden_size, self.recipe.model.layers
        encoder = (16 + 12 + 8 * (layers - 2) + 1) * size**2
        decoder = (8 + 12 * (layers - 1) + 1) * size**2 + size * self.recipe.tokenizer.vocab_size
        if self.recipe.model.arch == "transformer":  # the memory's keys and values count for the source
            encoder, decoder = 14 * layers * size**2, 14 * layers * size**2 + size * self.recipe.tokenizer.vocab_size
        source, target = self.store.lengths.mean(0)
        return 6 * (source * encoder + (target - 1) * decoder) / (source + target)


def multi30k_workload(device: torch.device) -> Workload:
    recipe = load_recipe("multi30k-gnmt", {})
    corpus = load_corpus(recipe.data, SILENT)
    store = open_store(corpus.train, tokenizer_for(corpus, recipe.tokenizer, SILENT), SILENT)
    return Workload(recipe, store, device, 6 if device.type == "cpu" else 50)


def wmt_workload(device: torch.device, changes: dict[str, Any] | None = None, longest: int = 50) -> Workload:
    """The WMT model on random ids, in sentences of 5 to 50 tokens whose two sides are about as long."""
    rng = np.random.default_rng(0)
    recipe = load_recipe("wmt16-gnmt", {"train.batch_sentences": SENTENCES, **(changes or {})})
    typical = rng.triangular(5, 22, 50, (50_000, 1))
    lengths = np.clip(typical * rng.normal(1, 0.1, (len(typical), 2)), 5, longest).astype(np.int32)
    ids = rng.integers(4, recipe.tokenizer.vocab_size, lengths.sum(), np.uint16)
    return Workload(recipe, TokenStore(ids, lengths, 0), device, 1 if device.type == "cpu" else 30)


def ours(load: Workload, changes: dict[str, Any], longest_first: bool = False) -> Iterator[int]:
    """The real trainer. With ``longest_first``, two sentences make Adam's state, and then comes the longest batch."""
    tune_process()
    fixed = {"precision.init_scale": 256, "optimizer.lr": 1e-4, "train.probe_every": 0, "train.log_every": 10**9}
    recipe = changed(load.recipe, fixed | changes)
    plan: Any = BatchPlan(load.store, np.arange(len(load.store.lengths)), 0, load.sentences, None)
    batches, first = (
        load.typical([plan.at(position) for position in range(len(plan))]),
        [plan.pairs[:2], plan.largest()] * longest_first,
    )
    plan.at = lambda position: first[position] if position < len(first) else batches[position % len(batches)]
    tokenizer = SimpleNamespace(vocabulary=Vocabulary(recipe.tokenizer.vocab_size))
    data: Any = SimpleNamespace(train=plan, tokenizer=tokenizer, subword_dropout=None, planned_updates=10**4)
    trainer = Trainer(recipe, data, DataParallel(World(load.device)))
    while True:
        yield outcome.tokens if isinstance(outcome := trainer.attempt(), Step) else 0


def stock(load: Workload, amp: torch.dtype | None = None, longest_first: bool = False) -> Iterator[int]:
    settings = load.recipe.model
    sizes = (load.recipe.tokenizer.vocab_size, settings.hidden_size, settings.layers)
    model = StockGNMT(*sizes) if settings.arch == "gnmt" else StockTransformer(*sizes, settings.heads)
    batches = bucketed_batches(load.store, load.sentences)
    chosen = [batches[0][:2], batches[-1]] * longest_first + load.typical(batches) * 1000
    return stock_updates(model.to(load.device), load.store, chosen, amp)


def large_products(device: torch.device, mode: str) -> Iterator[int]:
    """Counts FLOPs. It takes turns like any contender, since a machine's speed drifts."""
    tune_process()
    rows, inner, columns = (1024, 1024, 4096) if device.type == "cpu" else (4096, 4096, 8192)
    product = Matmul(MODES[mode], device)
    left, right = (product.inputs(torch.randn(size, inner, device=device)) for size in (rows, columns))
    while True:
        for _ in range(16):
            product.multiply(left, right.T)
        yield 16 * 2 * rows * inner * columns


def _table(load: Workload, results: dict[str, Result]) -> Rows:
    baseline = "stock amp" if "stock amp" in results else "stock fp32"
    wide = results.pop("fp32 products")
    half = results.pop("fp16 products", wide)
    rows = [["", "Tokens/s", f"Against {baseline}", "Against our fp32", "Of product rate", "Peak MiB"]]
    for name, result in results.items():
        share = np.median(result.against(wide if name.endswith("fp32") else half)) * load.flops_per_token()
        ratios = (spread(result.against(results[other])) for other in (baseline, "fp32"))
        rows.append([name, spread(result.rates, ",.0f"), *ratios, f"{share:.0%}", f"{result.memory / 2**20:,.0f}"])
    return rows


def _contenders(load: Workload, modes: tuple[str, ...], longest_first: bool) -> dict[str, Contender]:
    contenders: dict[str, Contender] = {"stock fp32": partial(stock, load, None, longest_first)}
    contenders["fp32 products"] = partial(large_products, load.device, "fp32")
    if load.device.type == "cuda":  # on most CPUs, stock AMP cannot run an LSTM
        contenders["stock amp"] = partial(stock, load, torch.float16, longest_first)
        contenders["stock amp-bf16"] = partial(stock, load, torch.bfloat16, longest_first)
        contenders["fp16 products"] = partial(large_products, load.device, "fp16")
    return contenders | {mode: partial(ours, load, {"precision.mode": mode}, longest_first) for mode in modes}


def multi30k(device: torch.device, rounds: int) -> Rows:
    """multi30k-gnmt: H = 256, L = 2, 8,000 pieces, 128 sentences a batch"""
    load = multi30k_workload(device)
    return _table(
        load, race(_contenders(load, ("fp32", "fp16", "amp", "bf16"), False), device, rounds, load.pieces, load.pieces)
    )


def wmt(device: torch.device, rounds: int) -> Rows:
    """The WMT model, H = 1,024 and L = 4, on 128 random sentences a batch; the peak includes the longest batch"""
    return _at_full_size(wmt_workload(device), rounds)


def transformer(device: torch.device, rounds: int) -> Rows:
    """Transformer base, H = 512 with 6 + 6 layers, on the same random sentences"""
    base = {"arch": "transformer", "hidden_size": 512, "layers": 6, "heads": 8, "dropout": 0.1}
    return _at_full_size(wmt_workload(device, {f"model.{key}": value for key, value in base.items()}), rounds)


def _at_full_size(load: Workload, rounds: int) -> Rows:
    device, on_cpu = load.device, load.device.type == "cpu"
    contenders = _contenders(load, ("fp32",) if on_cpu else ("fp32", "fp16", "amp", "bf16", "amp-bf16"), True)
    return _table(
        load,
        race(contenders, device, min(rounds, 2) if on_cpu else rounds, load.pieces, 2 + (not on_cpu) * load.pieces),
    )


def diagnostics(device: torch.device, rounds: int) -> Rows:
    """The default diagnostics in fp16, measured by running them 100 times as often"""
    load, mode = multi30k_workload(device), {"precision.mode": "fp16"}
    often = mode | {"train.probe_every": 1, "train.log_every": 1}
    results = race({"off": partial(ours, load, mode), "on": partial(ours, load, often)}, device, rounds, load.pieces, 2)
    costs = [ratio - 1 for ratio in results["off"].against(results["on"])]
    return [
        ["", "Extra time"],
        ["On every update", spread(costs, ".1%")],
        ["On every 100th, the default", spread([c / 100 for c in costs], ".2%")],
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
    """A plain two-layer nn.LSTM language model (H = 256, 64 x 32 tokens) in a loop of one's own"""
    results = race(
        {mode: partial(_own_loop, mode, device) for mode in ("fp32", "fp16", "amp", "bf16")}, device, rounds, 8, 3
    )
    rows = [
        [mode, spread(result.rates, ",.0f"), spread(result.against(results["fp32"]))]
        for mode, result in results.items()
    ]
    return [["", "Tokens/s", "Against fp32"], *rows]


def _gpt_loop(mode: str, tracked: bool) -> Iterator[int]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        run = stack.enter_context(Run(Path(folder, "run"), precision=mode)) if tracked else None
        model = runpy.run_path(str(ROOT / "examples/gpt.py"))["GPT"]()
        wrapper = run.wrap(model) if run else wrap(model, mode)
        optimizer = torch.optim.AdamW(model.parameters())
        for ids in cycle(torch.randint(256, (8, 8, 65))):
            loss = nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
            yield wrapper.step(loss, optimizer).applied


def tracking(device: torch.device, rounds: int) -> Rows:
    """What fpharness.Run adds to an update of the example's GPT, on a CPU. A round has one probe of the gradients"""
    rows = [["", "Extra time"]]
    for mode in ("fp32", "bf16", "mxfp4"):
        loops: dict[str, Contender] = {str(tracked): partial(_gpt_loop, mode, tracked) for tracked in (False, True)}
        plain, tracked = race(loops, device, min(rounds, 3), PROBE_EVERY, 5).values()
        rows.append([mode, spread([ratio - 1 for ratio in plain.against(tracked)], ".1%")])
    return rows
