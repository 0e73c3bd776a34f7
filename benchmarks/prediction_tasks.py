"""Five small training tasks for ``prediction.py``. Three fit the cost model's constants, and two only test them."""

import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.worker import ROOT
from fpharness.observer import SILENT
from fpharness.precision.update import Wrapper
from fpharness.translation.data.batches import Batch
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.data.store import TokenStore, open_store
from fpharness.translation.data.tokenizers.learnt import tokenizer_for
from fpharness.translation.experiments.advise.procedure import token_losses
from fpharness.translation.models.build import build_model
from fpharness.translation.recipe.files import Keys, load_recipe

_VOCABULARY, _HELD_OUT = 2000, 512


@dataclass(frozen=True)
class Task:
    model: nn.Module
    losses: Callable[[Wrapper, Any], Tensor]
    draw: Callable[[], Any]  # returns a random training batch
    held_out: Sequence[Any]
    rate: float
    last_layer: str


@cache
def _pairs() -> TokenStore:
    recipe = load_recipe("multi30k", {"tokenizer.vocab_size": _VOCABULARY})
    corpus = load_corpus(recipe.data, SILENT)
    return open_store(corpus.train, tokenizer_for(corpus, recipe.tokenizer, SILENT), SILENT)


@cache
def _text() -> bytes:
    return " ".join(source for source, _ in load_corpus(load_recipe("multi30k", {}).data, SILENT).train).encode()


def _translation(changes: Keys, rate: float) -> Task:
    store = _pairs()
    by_length = _HELD_OUT + store.lengths[_HELD_OUT:].sum(1).argsort(kind="stable")
    batches = np.array_split(by_length, len(by_length) // 24)
    return Task(
        build_model(load_recipe("multi30k", changes).model, _VOCABULARY),
        lambda wrapper, batch: token_losses(wrapper, 0.0, batch),
        lambda: Batch.of(store, batches[int(torch.randint(len(batches), ()))]),
        [Batch.of(store, pairs) for pairs in np.split(np.arange(_HELD_OUT), 8)],
        rate,
        "classifier",
    )


def _of_rows(model: nn.Module, losses: Any, rows: Tensor, size: int, held_out: int, rate: float, last: str) -> Task:
    train = rows[held_out:]
    return Task(
        model, losses, lambda: train[torch.randint(len(train), (size,))], rows[:held_out].split(256), rate, last
    )


def _windows(width: int) -> Tensor:
    return torch.frombuffer(bytearray(_text()), dtype=torch.uint8).long().unfold(0, width, width)


def _gpt() -> Task:
    def losses(wrapper: Wrapper, batch: Tensor) -> Tensor:
        return -wrapper.model(batch[:, :-1]).log_softmax(2).gather(2, batch[:, 1:, None]).mean((1, 2))

    model = runpy.run_path(str(ROOT / "examples/gpt.py"))["GPT"]()
    return _of_rows(model, losses, _windows(65), 8, 256, 1e-3, "head")


class _ConvolutionalClassifier(nn.Module):
    """Predicts the middle character of 17 from the eight characters on each side of it."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, 32)
        stages = ((nn.Conv1d(size, 64, 3, 2, 1), nn.BatchNorm1d(64), nn.ReLU()) for size in (32, 64))
        self.features = nn.Sequential(*(layer for stage in stages for layer in stage), nn.Flatten())
        self.dense = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
        self.head = nn.Linear(256, 128)

    def forward(self, rows: Tensor) -> Tensor:
        context = torch.cat([rows[:, :8], rows[:, 9:]], 1)
        logits = self.head(self.dense(self.features(self.embedding(context).mT)))
        return F.cross_entropy(logits, rows[:, 8] % 128, reduction="none")


def _convolutional() -> Task:
    return _of_rows(_ConvolutionalClassifier(), lambda w, rows: w.model(rows), _windows(17), 128, 8192, 1e-3, "head")


def _regression() -> Task:
    """Return a task in which an MLP learns Friedman's (1991) first test function, with a squared-error loss."""
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(50_000, 32, generator=generator)
    y = 10 * (torch.pi * x[:, 0] * x[:, 1]).sin() + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    y = (y + torch.randn(len(y), generator=generator) - 14) / 5
    model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1))

    def losses(wrapper: Wrapper, rows: Tensor) -> Tensor:
        return (wrapper.model(rows[:, 1:])[:, 0] - rows[:, 0]).square()

    return _of_rows(model, losses, torch.cat([y[:, None], 4 * x - 2], 1), 128, 8192, 3e-3, "4")


_TRANSFORMER = {"model.arch": "transformer", "model.pre_norm": True, "model.hidden_size": 64, "model.heads": 4}
TASKS: dict[str, Callable[[], Task]] = {
    "gnmt": partial(_translation, {"model.hidden_size": 96, "model.dropout": 0.1}, 3e-3),
    "gpt": _gpt,
    "regression": _regression,
    "transformer": partial(_translation, _TRANSFORMER | {"model.dropout": 0.1}, 2e-3),
    "convolutional": _convolutional,
}
FITTED = ("gnmt", "gpt", "regression")
