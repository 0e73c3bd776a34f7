"""Times our beam search against a plain batched beam search with the same weights."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.rounds import Contender, Rows, median_and_range, time_in_processes
from benchmarks.stock import StockGNMT, plain_beam_search
from benchmarks.training import SENTENCES
from fpharness import Translator
from fpharness.observer import SILENT
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.tokenizers.learnt import Tokenizer
from fpharness.translation.stored.opening import recipe_of, weights_of
from fpharness.translation.training.request import Request
from fpharness.translation.training.session import Session


def translator(path: Path, device: torch.device, plain: bool) -> Callable[[], list[str]]:
    run = RunFolder.open(path)
    recipe, lines = recipe_of(run), run.read_text(run.final_split, "src")
    if not plain:
        options: dict[str, Any] = {"precision": "fp32", "device": str(device), "beam_size": 5, "batch_size": SENTENCES}
        return partial(Translator.load(path, **options).translate, lines)
    tokenizer, (weights, _) = Tokenizer.load(run.tokenizer_path, False), weights_of(run, None, recipe, SILENT)
    model = StockGNMT(len(weights["embedding.weight"]), recipe.model.hidden_size, recipe.model.layers)
    model.load_ours(dict(weights))
    model.to(device).eval()

    def translate() -> list[str]:
        sources, outputs = tokenizer.encode(lines), dict[int, list[int]]()
        order = sorted(range(len(lines)), key=lambda row: -len(sources[row]))
        for start in range(0, len(order), SENTENCES):
            rows = order[start : start + SENTENCES]
            source = pad_sequence([torch.tensor(sources[row]) for row in rows], batch_first=True).to(device)
            outputs |= dict(zip(rows, plain_beam_search(model, source), strict=True))
        return [tokenizer.decode(outputs[row]) for row in range(len(lines))]

    return translate


def _sentence_counts(path: Path, device: torch.device, plain: bool) -> Iterator[int]:
    translate = translator(path, device, plain)
    while True:
        yield len(translate())


def trained_run(recipe: str, changes: dict[str, Any]) -> Path:
    """Return a run of the recipe, and train it if need be. An untrained model would never end its sentences."""
    run = Path(f"runs/benchmark-{recipe}")
    if not RunFolder(run).summary():
        Session(Request(recipe, changes, run, resume=run.exists()), SILENT).train()
    return run


def search(device: torch.device, rounds: int, run: Path | None = None) -> Rows:
    """Translate the Multi30k test set with beam 5, using a trained multi30k-gnmt in fp32."""
    run = run or trained_run("multi30k-gnmt", {"train.epochs": 3})
    contenders: dict[str, Contender] = {
        name: partial(_sentence_counts, run, device, name == "plain") for name in ("plain", "ours")
    }
    results = time_in_processes(contenders, device, min(rounds, 3), 1, 1)
    plain, ours = (translator(run, device, is_plain)() for is_plain in (True, False))
    same = {"plain": "", "ours": f"{sum(a == b for a, b in zip(plain, ours, strict=True))} of {len(ours)}"}
    rows = [
        [name, median_and_range(r.throughputs, ",.0f"), median_and_range(r.speedup_over(results["plain"])), same[name]]
        for name, r in results.items()
    ]
    return [["", "Sentences/s", "Against plain", "Same output"], *rows]
