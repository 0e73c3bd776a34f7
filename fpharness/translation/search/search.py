"""Batched beam search, with GNMT's length and coverage penalties."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fpharness.kernels.ops.top_k import top_k_tokens
from fpharness.translation.data.tokenizers.vocabulary import Vocabulary
from fpharness.translation.models.base import TranslationModel
from fpharness.translation.search.settings import SearchSettings


class Hypothesis(NamedTuple):
    ids: list[int]  # with the start and, unless the limit cut it off, the end
    log_probability: float
    score: float  # after the penalties


def length_limits(source: Tensor, settings: SearchSettings, vocabulary: Vocabulary) -> Tensor:
    """The most ids that each row's translation may have."""
    limits = torch.full((len(source),), settings.max_length, device=source.device)
    if not settings.max_length_ratio:
        return limits
    return limits.minimum(
        ((source != vocabulary.pad).sum(1) * settings.max_length_ratio).long() + settings.spare_tokens
    )


def _continuations(
    model: TranslationModel, states: Tensor, finished: Tensor, k: int, banned: Tensor, pad: int
) -> tuple[Tensor, Tensor]:
    """The log-probabilities and ids [B, K, k] of each hypothesis's best next tokens.

    A finished hypothesis has one continuation, free of cost, so it keeps exactly one slot.
    """
    live = ~finished
    best, ids = top_k_tokens(model.classifier(states[live]), banned, k)
    scores = best.new_full((*finished.shape, k), -math.inf)
    scores[:, :, 0] = 0
    tokens = torch.full_like(scores, pad, dtype=torch.long)
    scores[live], tokens[live] = best, ids
    return scores, tokens


def _lengths(history: Tensor, pad: int) -> Tensor:
    return 1 + (history[:, :, 1:] != pad).sum(2)  # the start may be the same id as the padding


def _length_penalty(lengths: Tensor, settings: SearchSettings) -> Tensor:
    return ((settings.length_offset + lengths) / (settings.length_offset + 1)) ** settings.length_penalty


def _penalised(log_p: Tensor, lengths: Tensor, coverage: Tensor, padding: Tensor, settings: SearchSettings) -> Tensor:
    received = coverage.clamp(torch.finfo(coverage.dtype).tiny, 1).log().masked_fill(padding[:, None], 0)
    return log_p / _length_penalty(lengths, settings) + settings.coverage_penalty * received.sum(2)


def _is_decided(log_p: Tensor, scores: Tensor, finished: Tensor, limits: Tensor, settings: SearchSettings) -> Tensor:
    """Whether a finished hypothesis must win: no other can push it off the beam, or outscore it even at the limit."""
    rival = log_p.masked_fill(finished, -math.inf).amax(1, keepdim=True)
    best, place = scores.masked_fill(~finished, -math.inf).max(1, keepdim=True)
    return ((log_p.gather(1, place) > rival) & (best > rival / _length_penalty(limits[:, None], settings)))[:, 0]


def _winners(
    log_p: Tensor, history: Tensor, coverage: Tensor, padding: Tensor, settings: SearchSettings, pad: int, count: int
) -> list[list[Hypothesis]]:
    lengths = _lengths(history, pad)
    scores, order = _penalised(log_p, lengths, coverage, padding, settings).sort(dim=1, descending=True, stable=True)
    best = torch.arange(len(order), device=order.device)[:, None], order[:, :count]
    columns = (part.tolist() for part in (history[best], lengths[best], log_p[best], scores[:, :count]))
    return [
        [Hypothesis(ids[:length], own, score) for ids, length, own, score in zip(*row, strict=True) if own > -math.inf]
        for row in zip(*columns, strict=True)
    ]


def beam_search(
    model: TranslationModel, source: Tensor, settings: SearchSettings, vocabulary: Vocabulary, count: int
) -> list[list[Hypothesis]]:
    """For each row of ``source``, the ``count`` best of its final beam, best first.

    Raises ``FloatingPointError`` if the model's output is not finite.
    """
    padding, limits = source == vocabulary.pad, length_limits(source, settings, vocabulary)
    results: list[list[Hypothesis]] = [[] for _ in source]
    rows = torch.arange(len(source), device=source.device)  # the sentences that are still being searched

    state = model.start_search(source)
    history = torch.full((len(source), 1, 1), vocabulary.start, device=source.device)  # [B, K, steps]; K is 1 at first
    scores = torch.zeros(len(source), 1, device=source.device)
    finished = torch.zeros_like(scores, dtype=torch.bool)
    coverage = torch.zeros(len(source), 1, source.shape[1], device=source.device)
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
        coverage = coverage[places[:, None], parents]  # it belongs to the hypothesis, not to the slot
        finished = (tokens == vocabulary.end) | (tokens == vocabulary.pad) | ~scores.isfinite()
        done = finished.all(1) | (history.shape[2] >= limits)
        if count == 1 and finished.any():
            penalised = _penalised(scores, _lengths(history, vocabulary.pad), coverage, padding, settings)
            done |= _is_decided(scores, penalised, finished, limits, settings)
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
