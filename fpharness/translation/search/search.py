"""Batched beam search, with GNMT's length and coverage penalties (Wu et al., 2016).

The beam is pruned by plain log-probability, and the penalties only rank the hypotheses that are left at the end. A
sentence leaves the batch as soon as it is done. In shapes, B counts the sentences and K the hypotheses of each.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.ops.top_k import top_k_tokens
from fpharness.translation.data.tokenizers.base import Vocabulary
from fpharness.translation.models.base import TranslationModel
from fpharness.translation.search.settings import SearchSettings


class Hypothesis(NamedTuple):
    ids: list[int]  # with the start token and, unless the length limit cut it off, the end token
    log_probability: float
    score: float  # after the penalties


def length_limits(source: Tensor, settings: SearchSettings, vocabulary: Vocabulary) -> Tensor:
    """Return the maximum number of ids in each row's translation."""
    limits = torch.full((len(source),), settings.max_length, device=source.device)
    if not settings.max_length_ratio:
        return limits
    lengths = (source != vocabulary.pad).sum(1)
    return limits.minimum((lengths * settings.max_length_ratio).long() + settings.spare_tokens)


def _continuations(
    model: TranslationModel, states: Tensor, finished: Tensor, k: int, banned: Tensor, pad: int
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and ids [B, K, k] of each hypothesis's ``k`` best next tokens.

    A finished hypothesis can only continue with padding, at no cost, so it keeps exactly one slot in the beam.
    """
    live = ~finished
    best, ids = top_k_tokens(model.classifier(states[live]), banned, k)
    scores = best.new_full((*finished.shape, k), -math.inf)
    scores[:, :, 0] = 0
    tokens = torch.full_like(scores, pad, dtype=torch.long)
    scores[live], tokens[live] = best, ids
    return scores, tokens


def _lengths(history: Tensor, pad: int) -> Tensor:
    return 1 + (history[:, :, 1:] != pad).sum(2)  # the start token may have the same id as the padding


def _length_penalty(lengths: Tensor, settings: SearchSettings) -> Tensor:
    return ((settings.length_offset + lengths) / (settings.length_offset + 1)) ** settings.length_penalty


def _penalized(log_p: Tensor, lengths: Tensor, coverage: Tensor, padding: Tensor, settings: SearchSettings) -> Tensor:
    received = coverage.clamp(torch.finfo(coverage.dtype).tiny, 1).log().masked_fill(padding[:, None], 0)
    return log_p / _length_penalty(lengths, settings) + settings.coverage_penalty * received.sum(2)


def _is_decided(log_p: Tensor, scores: Tensor, finished: Tensor, limits: Tensor, settings: SearchSettings) -> Tensor:
    """Return True [B] where the best finished hypothesis is certain to win, so that the search can stop early.

    The log-probability of an unfinished hypothesis can only fall. So the winner is certain if it beats the best
    unfinished hypothesis in two ways. It has the higher log-probability, so it cannot be pushed off the beam. And it
    has the higher score, even if the unfinished one gets the length penalty of the longest possible output.
    """
    rival = log_p.masked_fill(finished, -math.inf).amax(1, keepdim=True)
    best, place = scores.masked_fill(~finished, -math.inf).max(1, keepdim=True)
    return ((log_p.gather(1, place) > rival) & (best > rival / _length_penalty(limits[:, None], settings)))[:, 0]


def _winners(
    log_p: Tensor, history: Tensor, coverage: Tensor, padding: Tensor, settings: SearchSettings, pad: int, count: int
) -> list[list[Hypothesis]]:
    lengths = _lengths(history, pad)
    scores, order = _penalized(log_p, lengths, coverage, padding, settings).sort(dim=1, descending=True, stable=True)
    best = torch.arange(len(order), device=order.device)[:, None], order[:, :count]
    columns = (part.tolist() for part in (history[best], lengths[best], log_p[best], scores[:, :count]))
    return [
        [Hypothesis(ids[:n], total, score) for ids, n, total, score in zip(*row, strict=True) if total > -math.inf]
        for row in zip(*columns, strict=True)
    ]


def beam_search(
    model: TranslationModel, source: Tensor, settings: SearchSettings, vocabulary: Vocabulary, count: int
) -> list[list[Hypothesis]]:
    """Return the ``count`` best hypotheses for each row of ``source``, best first.

    Raises ``FloatingPointError`` if the model's output is not finite.
    """
    padding, limits = source == vocabulary.pad, length_limits(source, settings, vocabulary)
    results: list[list[Hypothesis]] = [[] for _ in source]
    rows = torch.arange(len(source), device=source.device)  # the sentences that are still being searched

    state = model.start_search(source)
    history = torch.full((len(source), 1, 1), vocabulary.start, device=source.device)  # [B, K, steps]; K is 1 at first
    scores = torch.zeros(len(source), 1, device=source.device)  # [B, K], summed log-probabilities
    finished = torch.zeros_like(scores, dtype=torch.bool)
    coverage = torch.zeros(len(source), 1, source.shape[1], device=source.device)  # [B, K, source], summed attention
    k = min(settings.beam_size, vocabulary.size)
    banned = torch.zeros(vocabulary.size, dtype=torch.bool, device=source.device)
    banned[vocabulary.never_generated] = True
    while len(rows):
        states, attention, state = model.search_step(history[:, :, -1], state)
        coverage = coverage + (1 if attention is None else attention.masked_fill(finished[:, :, None], 0))
        steps, tokens = _continuations(model, states, finished, k, banned, vocabulary.pad)
        candidates = (scores[:, :, None] + steps).flatten(1)
        scores, chosen = candidates.topk(min(settings.beam_size, candidates.shape[1]))
        parents, tokens = chosen // k, tokens.flatten(1).gather(1, chosen)

        places = torch.arange(len(rows), device=source.device)
        history = torch.cat([history[places[:, None], parents], tokens[:, :, None]], 2)
        coverage = coverage[places[:, None], parents]
        finished = (tokens == vocabulary.end) | (tokens == vocabulary.pad) | ~scores.isfinite()
        done = finished.all(1) | (history.shape[2] >= limits)
        if count == 1 and finished.any():
            penalized = _penalized(scores, _lengths(history, vocabulary.pad), coverage, padding, settings)
            done |= _is_decided(scores, penalized, finished, limits, settings)
        if done.any():
            if scores.isnan().any():
                raise FloatingPointError("the model's output is not finite")
            ended = (scores[done], history[done], coverage[done], padding[done])
            for row, best in zip(rows[done].tolist(), _winners(*ended, settings, vocabulary.pad, count), strict=True):
                results[row] = best
            places = places[~done]
            carried = (rows, limits, padding, history, scores, finished, coverage, parents)
            rows, limits, padding, history, scores, finished, coverage, parents = (part[places] for part in carried)
        state = state.select(places, parents)
    return results
