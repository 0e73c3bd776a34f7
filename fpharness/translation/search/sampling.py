"""Samples translations from a model's distribution."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fpharness.numerics.tensors import upcast
from fpharness.translation.data.tokenizers.base import Vocabulary
from fpharness.translation.models.base import TranslationModel
from fpharness.translation.search.search import Hypothesis, length_limits
from fpharness.translation.search.settings import Sampling, SearchSettings


def _draw(log_p: Tensor, sampling: Sampling, generators: Sequence[np.random.Generator]) -> Tensor:
    """Sample a token for each row with the Gumbel-max trick, in two stages: a group of tokens, then one within it.

    That needs 2 sqrt(V) random numbers instead of V. Inverting the cumulative sum would need only one. But the last
    bits of the probabilities depend on the rest of the batch, and would often move that draw to a neighboring token.
    """
    if sampling.top_k is not None and sampling.top_k < log_p.shape[1]:
        kept, tokens = log_p.topk(sampling.top_k)
        log_p = torch.full_like(log_p, -math.inf).scatter_(1, tokens, kept)
    side = math.isqrt(log_p.shape[1] - 1) + 1
    weights = (log_p - log_p.amax(1, keepdim=True)) / sampling.temperature
    weights = F.pad(weights, (0, side**2 - log_p.shape[1]), value=-math.inf).unflatten(1, (side, side))
    noise = torch.from_numpy(np.stack([generator.gumbel(size=(2, side)) for generator in generators])).to(weights)
    groups = (weights.logsumexp(2) + noise[:, 0]).argmax(1)
    return groups * side + (weights[torch.arange(len(groups)), groups] + noise[:, 1]).argmax(1)


def sample(
    model: TranslationModel,
    source: Tensor,
    keys: Sequence[Sequence[int]],
    sampling: Sampling,
    settings: SearchSettings,
    vocabulary: Vocabulary,
) -> list[Hypothesis]:
    """Sample one translation for each row of ``source``. A row's random numbers depend only on the seed and its key.

    Raises ``FloatingPointError`` if the model's output is not finite.
    """
    generators = [np.random.default_rng([*key, sampling.seed]) for key in keys]
    limits = length_limits(source, settings, vocabulary).tolist()
    drawn, totals = [[vocabulary.start] for _ in source], [0.0] * len(source)
    rows = list(range(len(source)))  # the sentences that have not ended

    state, tokens = model.start_search(source), torch.full((len(source),), vocabulary.start, device=source.device)
    while rows:
        states, _, state = model.search_step(tokens[:, None], state)
        log_p = upcast(model.classifier(states[:, 0])).log_softmax(1)[:, : vocabulary.size]
        if log_p.isnan().any():
            raise FloatingPointError("the model's output is not finite")
        log_p[:, vocabulary.never_generated] = -math.inf
        tokens = _draw(log_p, sampling, [generators[row] for row in rows])
        unfinished = []
        steps = zip(rows, tokens.tolist(), log_p.gather(1, tokens[:, None])[:, 0].tolist(), strict=True)
        for place, (row, token, step) in enumerate(steps):
            drawn[row].append(token)
            totals[row] += step
            if token != vocabulary.end and len(drawn[row]) < limits[row]:
                unfinished.append(place)
        if 0 < len(unfinished) < len(rows):
            places = torch.tensor(unfinished, device=source.device)
            state, tokens = state.select(places, torch.zeros_like(places)[:, None]), tokens[places]
        rows = [rows[place] for place in unfinished]
    return [Hypothesis(ids, total, total) for ids, total in zip(drawn, totals, strict=True)]
