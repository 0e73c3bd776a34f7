"""A run's tokenized data, and the micro-batches that are cut from it. A thread prepares each batch one update ahead."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fpharness.errors import InputError, abridge
from fpharness.numerics.tensors import device_of
from fpharness.observer import Observer
from fpharness.translation.data.batches import Batch, BatchPlan, WeightedPlan
from fpharness.translation.data.checks.report import findings_in
from fpharness.translation.data.corpus import Corpus
from fpharness.translation.data.store import TokenStore, open_store
from fpharness.translation.data.tokenizers.base import BaseTokenizer
from fpharness.translation.data.tokenizers.subword_dropout import SubwordDropout
from fpharness.translation.recipe.schema import Recipe
from fpharness.translation.search.tags import Tags


class TrainingData:
    def __init__(self, corpus: Corpus, tokenizer: BaseTokenizer, recipe: Recipe, observer: Observer) -> None:
        self.corpus, self.tokenizer = corpus, tokenizer
        train = recipe.train
        store = open_store(corpus.train, tokenizer, observer)
        most, limit, remedy = train.max_length, "train.max_length", "Raise train.max_length."
        if tokenizer.longest is not None and tokenizer.longest <= most:  # a sentence of that length may be truncated
            most, limit, remedy = tokenizer.longest - 1, "the model's limit", "Split them, or choose another model."
        too_long = (store.lengths.max(1) > most) & ~corpus.held_out
        pairs = np.flatnonzero(~too_long & ~corpus.held_out).astype(np.int32)
        if not len(pairs):
            raise InputError(f"Every training pair is longer than {most} tokens. {remedy}")
        if too_long.any():
            name, line = corpus.train.origin(int(too_long.argmax()))
            observer.note(
                f"Left out {too_long.sum():,} training pairs of more than {limit} = {most} "
                f"tokens; the first is {name}, line {line}."
            )
        batching = (recipe.seed, train.batch_sentences, train.batch_tokens)
        if weights := recipe.data.train_weights:
            self.train: BatchPlan = WeightedPlan(store, pairs, np.repeat(weights, corpus.train.sizes), *batching)
        else:
            self.train = BatchPlan(store, pairs, *batching)
        self.subword_dropout = None
        if train.subword_dropout:
            self.subword_dropout = SubwordDropout(tokenizer, train.subword_dropout, corpus.train.tags, train.max_length)
        self.planned_updates = train.planned_updates(len(self.train))
        self._val_tokens = max(1, int(store.lengths[self.train.pairs].sum()) // len(self.train) // train.accumulate)
        self.val = self.val_for(tokenizer, observer)

    def val_for(self, tokenizer: BaseTokenizer, observer: Observer) -> BatchPlan:
        store = open_store(self.corpus.val, tokenizer, observer)
        return BatchPlan(store, np.arange(len(self.corpus.val)), 0, None, min(self._val_tokens, 8192))


def check_tags(corpus: Corpus, recipe: Recipe, observer: Observer) -> None:
    """Raise if the model needs a tag that a split lacks.

    If the model knows only one tag, a validation or test set without that tag gets a warning instead.
    """
    tags = Tags(recipe.tags)
    for name, split in corpus.splits().items() if tags.required else ():
        if (split.tags and {*split.tags} <= {*tags.known}) or all(not s or tags.split(s)[0] for s, _ in split):
            continue
        problem = (
            f"The model needs one of the tags {abridge(tags.known, 20)} before each source, and the {name} set has "
            f"sources with none of them. Set data.{name}_tags, with a tag for each of its corpora."
        )
        if name == "train" or len(tags.known) > 1:
            raise InputError(problem)
        observer.note(f"Warning: {problem}")


def describe_corpus(corpus: Corpus, observer: Observer) -> None:
    for name, split in corpus.splits().items():
        for note in (*split.notes, *split.describe_corpora(name)):
            observer.note(note)
        if split.dropped:
            observer.note(f"Dropped from {name}: {abridge(split.describe_drops(), 6)}.")
        for finding in findings_in(corpus, name).values():
            if finding.serious:
                observer.note(f"Warning: {finding.message}")
    kind = "Synthetic training" if corpus.train.synthetic else "Training"
    observer.note(
        f"{kind} pairs: {len(corpus.train) + corpus.train.dropped.total():,} read, {(~corpus.held_out).sum():,} used. "
        f"Validation: {len(corpus.val):,}. Test: {len(corpus.test or ()):,}."
    )
    if corpus.overlap:
        observer.note(f"{corpus.overlap:,} test sentences are also training sentences, which inflates the score.")


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    seed: int  # the seed of its dropout masks
    weights: tuple[float, ...]  # the weights of the loss terms: likelihood, smoothing and, with R-Drop, divergence

    @property
    def options(self) -> dict[str, bool]:
        """Return the keyword arguments for the model's ``forward``."""
        return {"r_drop": True} if len(self.weights) == 3 else {}

    def named_losses(self, terms: tuple[Tensor, ...]) -> dict[str, Tensor]:
        likelihood, smoothing, *divergence = (term * weight for term, weight in zip(terms, self.weights, strict=True))
        return {"likelihood": sum(divergence, likelihood), "smoothing": smoothing}

    def losses(self, model: nn.Module) -> dict[str, Tensor]:
        seed_generators(self.seed, device := device_of(model))
        return self.named_losses(model(*self.batch.on(device), **self.options))


def seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would also queue work for devices not in use
    if device.type == "cuda":
        with torch.cuda.device(device):  # manual_seed seeds the current GPU, which may not be ``device``
            torch.cuda.manual_seed(seed)


@dataclass(frozen=True)
class Work:
    """This process's micro-batches for one attempt."""

    pairs: np.ndarray  # the indices of the whole batch's pairs, over all processes
    parts: list[MicroBatch]
    tokens: int
    per_target_token: float  # this factor converts the backpropagated loss to a loss per target token


class Feed:
    """Cuts each batch into ``pieces`` micro-batches per data-parallel replica, and keeps those of ``replica``."""

    def __init__(
        self, data: TrainingData, recipe: Recipe, pieces: int, replica: int, replicas: int, pinned: bool
    ) -> None:
        self._plan, self._recipe, self._pinned, self._dropout = data.train, recipe, pinned, data.subword_dropout
        self._pieces, self._replica, self._replicas = pieces, replica, replicas
        self._thread = ThreadPoolExecutor(1, "feed")
        self._ahead: dict[int, Future[Work]] = {}

    def at(self, position: int) -> Work:
        self._ahead = {
            p: self._ahead.get(p) or self._thread.submit(lambda p: self.work(self._plan.at(p), p), p)
            for p in (position, position + 1)
        }
        return self._ahead[position].result()

    def tokens(self, pairs: np.ndarray, position: int) -> tuple[TokenStore, np.ndarray]:
        """Return a store with these pairs' token ids, and their rows in it. ``position`` seeds subword dropout."""
        if self._dropout is None:
            return self._plan.store, pairs
        return self._dropout.store_of(self._plan.store, pairs, self._recipe.seed, position), np.arange(len(pairs))

    def work(self, pairs: np.ndarray, position: int) -> Work:
        train, (store, rows) = self._recipe.train, self.tokens(pairs, position)
        lengths, passes = store.lengths[rows], 2 if train.r_drop else 1
        shares = (1 - train.label_smoothing, train.label_smoothing, *([train.r_drop] if train.r_drop else []))
        labels = int(lengths[:, 1].sum()) - len(pairs)
        divisor = labels if train.loss_per == "token" else len(pairs)
        parts = []
        cuts = np.array_split(rows, min(self._pieces, -(-len(pairs) // self._replicas)) * self._replicas)
        for index, part in list(enumerate(cuts))[self._replica :: self._replicas]:
            # A process that gets no pairs must still join the all-reduce, so it runs one pair with zero weight.
            weight = self._replicas / divisor / passes if len(part) else 0.0  # the wrapper averages over the replicas
            seed = int(np.random.SeedSequence([self._recipe.seed, position, index]).generate_state(1)[0])
            batch = Batch.of(store, np.tile(part if len(part) else rows[:1], passes), self._pinned)
            parts.append(MicroBatch(batch, seed, tuple(weight * share for share in shares)))
        return Work(pairs, parts, int(lengths.sum()), divisor / labels)
