"""Beam search in the cases that the golden files miss, mostly on a model with scripted probabilities and attention."""

import math

import pytest
import torch
from golden_model import FACTS, golden_model
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from toys import best_ids

from benchmarks.stock import StockGNMT, plain_beam_search
from fpharness import TranslationModel
from fpharness.kernels.ops.top_k import _top
from fpharness.translation.data.tokenizers.base import Vocabulary
from fpharness.translation.models.base import DecoderState
from fpharness.translation.search.search import beam_search, length_limits
from fpharness.translation.search.settings import SearchSettings

START, END, A, B, C = 2, 3, 4, 5, 6


class Scripted(TranslationModel):
    """``script`` maps a prefix, without its start token, to the next token's probabilities and to the attention."""

    def __init__(self, script, default=({END: 1}, (0.5, 0.5))):
        super().__init__(8, 8)
        self.script, self.default, self.classifier = script, default, nn.Identity()

    def encode(self, source):
        return source

    def search_step(self, tokens, state):
        prefixes = torch.cat([state.own[0], tokens[:, :, None]], 2)
        logits, attention = torch.full((*tokens.shape, 8), -50.0), torch.zeros(*tokens.shape, state.shared[0].shape[1])
        for b, hypotheses in enumerate(prefixes.tolist()):
            for k, prefix in enumerate(hypotheses):
                probabilities, weights = self.script.get(tuple(prefix[1:]), self.default)
                attention[b, k, :2] = torch.tensor(weights)
                for token, probability in probabilities.items():
                    logits[b, k, token] = math.log(probability)
        return logits, attention, DecoderState(state.shared, [prefixes])


def search(model, sources=((START, END),), **settings):
    settings = SearchSettings(**{"beam_size": 2, "coverage_penalty": 0, **settings})
    return best_ids(model, torch.tensor(sources), settings, Vocabulary(7))


@pytest.mark.parametrize(("short", "winner"), [(0.510, [START, A, END]), (0.517, [START, END])])
def test_the_length_penalty_counts_start_and_end(short, winner):
    # The two tie where ln p / ln (1 - p) = (7 / 8) ** 0.6, at p = 0.5139.
    assert search(Scripted({(): ({END: short, A: 1 - short}, (0.5, 0.5))})) == [winner]


def test_coverage_follows_its_hypothesis_when_the_beam_is_reordered():
    script = {
        (): ({A: 0.6, B: 0.4}, (1, 0)),
        (A,): ({C: 0.6, A: 0.2, B: 0.2}, (0, 1)),  # covers the source, and drops to second place here
        (B,): ({C: 1}, (1, 0)),
        (A, C): ({END: 1}, (0.99, 0.01)),
        (B, C): ({END: 1}, (0.99, 0.01)),
    }
    assert search(Scripted(script)) == [[START, B, C, END]]
    assert search(Scripted(script), [(START, END, 0)], coverage_penalty=0.1) == [[START, A, C, END]]


def test_a_finished_hypothesis_gathers_no_more_attention():
    script = {(): ({END: 0.55, A: 0.45}, (0.99, 0.01)), (A,): ({END: 1}, (0, 1)), (END,): ({END: 1}, (0, 1))}
    assert search(Scripted(script)) == [[START, END]]
    assert search(Scripted(script), coverage_penalty=0.1) == [[START, A, END]]


def test_padding_start_and_spare_ids_are_never_generated():
    assert search(Scripted({(): ({0: 0.4, START: 0.3, 7: 0.2, A: 0.1}, (1, 0))})) == [[START, A, END]]


def test_each_sentence_has_its_own_length_limit():
    endless, sources = Scripted({}, ({A: 0.5, B: 0.5}, (1, 0))), [(START, END, 0, 0), (START, A, A, END)]
    assert [len(ids) for ids in search(endless, sources)] == [14, 18]
    assert [len(ids) for ids in search(endless, sources, max_length=16)] == [14, 16]
    assert [len(ids) for ids in search(endless, sources, max_length=30, max_length_ratio=0)] == [30, 30]


def test_a_beam_wider_than_the_vocabulary_works():
    assert search(Scripted({(): ({A: 1}, (1, 0))}), beam_size=20) == [[START, A, END]]


def test_a_model_that_overflows_is_an_error():
    with pytest.raises(FloatingPointError):
        search(Scripted({(): ({A: math.inf}, (1, 0))}))


@pytest.mark.parametrize("columns", [2048, 2077])
def test_the_fast_top_k_is_exact(columns):
    values = torch.randn(200, columns)
    values[0, -1] = 9
    assert all(map(torch.equal, _top(values, 5), values.topk(5)))


def test_agrees_with_the_benchmarks_plain_search_with_coverage_on():
    model, plain = golden_model().eval(), StockGNMT(24, 24, 4).eval()
    plain.load_ours(model.state_dict())
    source = pad_sequence([torch.tensor(ids) for ids in FACTS["search"]["sources"]], batch_first=True)
    with torch.no_grad():
        assert best_ids(model, source, SearchSettings(), Vocabulary(24)) == plain_beam_search(plain, source)


def test_the_special_ids_come_from_the_vocabulary():
    """If the order of the vocabulary is reversed, in the ids and in the weights, the translations stay the same."""
    model, sources = golden_model().eval(), [torch.tensor(ids) for ids in FACTS["search"]["sources"]]
    source = pad_sequence(sources, batch_first=True)
    with torch.no_grad():
        expected = best_ids(model, source, SearchSettings(), Vocabulary(24))
        for weight in (model.embedding.weight, *model.classifier.parameters()):
            weight.copy_(weight.flip(0))
        model.pad_id = 23
        found = best_ids(model, 23 - source, SearchSettings(), Vocabulary(24, 23, 22, 21, 20))
    assert [[23 - token for token in ids] for ids in found] == expected


@pytest.mark.parametrize(("spare", "limits"), [({}, [13, 12]), ({"spare_tokens": 50}, [53, 52])])
def test_an_output_may_outgrow_its_source_by_the_spare_tokens(spare, limits):
    settings = SearchSettings(max_length_ratio=1, **spare)
    assert length_limits(torch.tensor([[2, 5, 3], [2, 3, 0]]), settings, Vocabulary(9)).tolist() == limits


@pytest.mark.parametrize("penalties", [(0, 0), (0.6, 0.1), (3, 1)])
@torch.no_grad()
def test_stopping_once_the_winner_is_certain_changes_no_winner(penalties):
    settings = SearchSettings(length_penalty=penalties[0], coverage_penalty=penalties[1], max_length=9)
    source, model, steps = torch.randint(4, 24, (60, 7)), golden_model().eval(), []
    model.classifier.bias[END] += 5  # so that hypotheses end at many lengths
    source[:, 0], source[:, -1] = START, END
    model.decoder.register_forward_hook(lambda _, args, __: steps.append(len(args[0])))
    found = {}
    for count in (1, 2):  # an n-best list cannot stop early
        steps.clear()
        found[count] = (
            [best[0].ids for best in beam_search(model, source, settings, Vocabulary(24), count)],
            sum(steps),
        )
    assert found[1][0] == found[2][0] and (found[1][1] < found[2][1] or penalties[0] == 3)
