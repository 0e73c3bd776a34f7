"""Loads a translation run's last checkpoint and a sample of its data, and asks ``fpharness.advice`` for a plan."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.advice.layers import GROUPS, Group, affordable_work, grouped, layers_of
from fpharness.advice.limits import modes_to_advise
from fpharness.advice.question import Question
from fpharness.advice.result import Advice
from fpharness.advice.search import advice_for
from fpharness.advice.sensitivity import Subject
from fpharness.advice.terms import NATS
from fpharness.errors import InputError, counted
from fpharness.machine.devices import choose_device
from fpharness.numerics.targets import Target
from fpharness.numerics.tensors import device_of
from fpharness.observer import SILENT, Observer
from fpharness.optim.adam_state import second_moments
from fpharness.precision.update import Wrapper
from fpharness.precision.wrappers import wrap
from fpharness.run.files.events import Step
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.batches import Batch
from fpharness.translation.data.store import TokenStore
from fpharness.translation.recipe.files import Keys, changed
from fpharness.translation.stored.checkpoints import Checkpoints
from fpharness.translation.stored.opening import corpus_of, with_base
from fpharness.translation.stored.tokenizers import open_tokenizer
from fpharness.translation.stored.translator import build_engine
from fpharness.translation.stored.trust import trusted_recipe
from fpharness.translation.training.evaluation import ALL_FP32
from fpharness.translation.training.feed import TrainingData
from fpharness.translation.training.optimizers import saved_states

_COUNTED_PAIRS = 32  # each layer's multiplications are counted on this many pairs
BATCHES = 4
SENTENCES = (16, 192)  # the smallest and the largest size of a sample
_MAX_LOGITS = 2**27  # the most logits in a sample, which bounds its memory
# Quantizing the weights and handling their gradients costs each batch as much as this many tokens do.
_FIXED_TOKENS = 150


def measurable_pairs(data: TrainingData) -> np.ndarray:
    """Return the training pairs, shuffled, without those whose source is also in the validation or the test set."""
    corpus, pairs = data.corpus, np.unique(data.train.pairs)
    judged = [np.frombuffer(split.source_keys, np.uint32) for split in (corpus.val, corpus.test) if split]
    pairs = pairs[~np.isin(np.frombuffer(corpus.train.source_keys, np.uint32)[pairs], np.concatenate(judged))]
    if len(pairs) < 2 * BATCHES:
        raise InputError(
            f"advise needs {2 * BATCHES} training pairs that are in neither the validation nor the test set, and this "
            f"run has {len(pairs)}. Train on more text, with held-out sets of their own."
        )
    return np.random.default_rng(0).permutation(pairs)


def batches_of(store: TokenStore, pairs: np.ndarray) -> list[Batch]:
    """Split the pairs into batches of similar length, as training does."""
    by_length = pairs[store.lengths[pairs, 1].argsort(kind="stable")]
    return [Batch.of(store, part) for part in np.array_split(by_length, BATCHES)]


def affordable(
    layers: Sequence[Group], modes: int, length: float, vocab_size: int, device: torch.device
) -> tuple[list[Group], int]:
    """Return the groups to measure, and the number of sentences in a sample. A large model gets fewer of both."""
    tokens = affordable_work(device) / sum(layer.work for layer in layers) / modes  # for all groups together
    fixed = BATCHES * _FIXED_TOKENS
    groups = grouped(layers, int(np.clip(tokens / (SENTENCES[0] * length + fixed), *GROUPS)))
    sentences = np.clip((tokens / (len(groups) + 1) - fixed) / length, *SENTENCES)
    return groups, max(BATCHES, int(min(sentences, _MAX_LOGITS / vocab_size / length)))


def token_losses(wrapper: Wrapper, smoothing: float, batch: Batch) -> Tensor:
    model: Any = wrapper.model
    source, target, positions = batch.on(device_of(model))
    with wrapper.compute():
        states = model.decode(model.encode(source), source, target[:, :-1])
        logits = model.classifier(states.flatten(0, 1).index_select(0, positions))
    labels = target[:, 1:].flatten()[positions]
    return F.cross_entropy(logits.float().clamp(min=-1e4), labels, reduction="none", label_smoothing=smoothing)


def advise(
    run: RunFolder,
    observer: Observer,
    margin: float,
    asked_modes: Sequence[str] | None,
    target: Target | None,
    horizon: int | None,
    changes: Keys,
    device: str | None,
    trust_code: bool,
) -> Advice:
    """Return the advice. ``changes`` holds ``data.*`` keys for a moved corpus, and ``target`` defaults to the run's."""
    recipe, torch_device = trusted_recipe(run, changes, trust_code), choose_device(device)
    target = target or recipe.precision.plan.target
    modes = modes_to_advise(asked_modes, recipe.precision.modes, target, horizon)
    if (snapshot := next(Checkpoints(run, observer).good(), None)) is None:
        raise InputError(f"{run.path} has no whole checkpoint yet. To make one: {run.resume_command()}")
    if (summary := run.summary()) is None or summary.status != "finished":
        observer.note(f"{run.path} has not finished, so this advice holds only for its current length.")
    update, state = snapshot.progress.update, snapshot.tensors["optimizer"]
    steps = [event.loss for event in run.events() if isinstance(event, Step) and event.update <= update]
    tokenizer = open_tokenizer(run, recipe)
    data = TrainingData(corpus_of(run, recipe.data, observer), tokenizer, recipe, SILENT)
    pairs, store = measurable_pairs(data), data.train.store

    weights = with_base(run, recipe, snapshot.tensors["weights"])
    model = build_engine(changed(recipe, ALL_FP32), tokenizer, weights, torch_device).model.train()
    wrapper = wrap(model, "fp32")
    moments = second_moments(dict(saved_states(state, dict(model.named_parameters()))))
    subject = Subject([wrapper], partial(token_losses, wrapper, recipe.train.label_smoothing), moments)

    singles = [Batch.of(store, pair[None]) for pair in pairs[:_COUNTED_PAIRS]]  # a batch size of 1 needs no padding
    tokens = sum(len(batch.positions) for batch in singles)
    layers = [replace(layer, work=layer.work / tokens) for layer in layers_of(subject, singles, modes, target)]
    groups, count = affordable(layers, len(modes), tokens / len(singles), tokenizer.vocabulary.size, torch_device)
    count = min(count, len(pairs) // 2)
    together = f", in {len(groups)} groups," if len(groups) < len(layers) else ""
    observer.note(
        f"Measuring {counted(len(layers), 'layer')}{together} in {', '.join(modes)}: at update "
        f"{update:,}, on {count} training pairs."
    )
    samples = batches_of(store, pairs[:count]), batches_of(store, pairs[count : 2 * count])
    question = Question(str(run.path), subject, steps, groups, samples, modes, margin, NATS, target, horizon)
    return advice_for(question, observer).model_copy(update={"sentences": count})
