"""N-best lists, samples, ensembles and the scores of given pairs."""

import json
import math
from collections import Counter
from pathlib import Path

import pytest
import torch
from runs import sets
from torch import nn

from fpharness import TranslationModel, Translator
from fpharness.errors import InputError
from fpharness.translation.data.tokenizers.base import Vocabulary
from fpharness.translation.search.sampling import sample
from fpharness.translation.search.search import beam_search
from fpharness.translation.search.settings import Sampling, SearchSettings

LINES = ["The dog sees a cat.", "", "A girl buys a book.", "Today the king can see a red door."]
FIRST = {3: 0.5, 4: 0.3, 5: 0.15, 6: 0.05}  # 3 is the end token


class Fixed(TranslationModel):
    """Its first token has the probabilities ``FIRST``, and its second is the end."""

    def __init__(self):
        super().__init__(7, 7)
        self.classifier = nn.Identity()

    def encode(self, source):
        return source

    def decode(self, memory, source, target):
        logits = torch.full((*target.shape, 7), -50.0)
        logits[:, 0, list(FIRST)], logits[:, 1:, 3] = torch.tensor([*FIRST.values()]).log(), 0
        return logits


@pytest.fixture(scope="module")
def translator(_trained):
    return Translator.load(_trained)


@pytest.mark.parametrize("start", [2, 0, 3], ids=["own", "pad", "end"])
def test_an_n_best_list_has_the_expected_scores_for_any_id_of_the_start_token(start):
    settings = SearchSettings(beam_size=3, length_penalty=1, length_offset=0)
    (found,) = beam_search(Fixed(), torch.tensor([[4, 3]]), settings, Vocabulary(7, start=start), 3)
    assert [each.ids for each in found] == [[start, 3], [start, 4, 3], [start, 5, 3]]
    assert [each.log_probability for each in found] == pytest.approx([math.log(p) for p in (0.5, 0.3, 0.15)])
    assert [each.score for each in found] == pytest.approx([math.log(0.5) / 2, math.log(0.3) / 3, math.log(0.15) / 3])


@pytest.mark.parametrize(("temperature", "top_k"), [(1, None), (0.5, None), (2, 3), (1, 1)])
def test_samples_follow_the_tempered_and_truncated_distribution(temperature, top_k):
    count, sampling = 2000, Sampling(temperature, top_k)
    keys, source = [(row,) for row in range(count)], torch.tensor([[4, 3]] * count)
    drawn = sample(Fixed(), source, keys, sampling, SearchSettings(), Vocabulary(7))
    weights = {token: p ** (1 / temperature) for token, p in [*FIRST.items()][:top_k]}
    shares = {token: n / count for token, n in Counter(each.ids[1] for each in drawn).items()}
    assert shares == pytest.approx({token: w / sum(weights.values()) for token, w in weights.items()}, abs=0.035)
    assert all(each.log_probability == pytest.approx(math.log(FIRST[each.ids[1]])) for each in drawn[:50])


def test_a_sample_depends_on_its_seed_and_line_and_not_on_its_batch(cli, _trained, translator):
    lines = [*LINES, *LINES[:1] * 8]
    Path("in.txt").write_text("\n".join(lines))
    drawn = translator.translate(lines, sample=True, seed=7)
    assert (
        cli("translate", _trained, "--input", "in.txt", "--sample", "--seed", 7, "--batch-size", 1).out.splitlines()
        == drawn
    )
    assert translator.translate(lines[:1], sample=True, seed=7) == drawn[:1]
    assert translator.translate(lines, sample=True, seed=8) != drawn
    assert len(set(drawn[4:])) > 1 and drawn[1] == ""
    assert translator.translate(LINES, sample=True, top_k=1) == Translator.load(_trained, beam_size=1).translate(LINES)


@pytest.mark.parametrize("options", [{}, {"sample": True, "temperature": 0.7}])
def test_score_gives_the_log_probability_of_an_n_best_entry(translator, options):
    tokenizer = translator._engine.tokenizer
    entries = [
        (line, each)
        for line, found in zip(LINES, translator.n_best(LINES, 8, **options), strict=True)
        for each in found
        if each.finished and tuple(tokenizer.pieces(tokenizer.encode([each.text])[0][1:-1])) == each.pieces
    ]
    scores = translator.score([line for line, _ in entries], [each.text for _, each in entries])
    assert len(entries) > 12 and scores == pytest.approx([each.log_probability for _, each in entries], abs=1e-4)


def test_the_commands_print_what_the_translator_gives(cli, _trained, translator):
    Path("in.txt").write_text("\n".join(LINES))
    expected, arguments = translator.n_best(LINES, 3), ("translate", _trained, "--input", "in.txt", "--n-best", 3)
    rows = [row.split("\t") for row in cli(*arguments).out.splitlines()]
    assert [row[0] for row in rows] == [*"111333444"]
    assert rows[4][1:] == [f"{(one := expected[2][1]).score:.4f}", f"{one.log_probability:.4f}", one.text]
    records = [*map(json.loads, cli(*arguments, "--json").out.splitlines())]
    assert [record["translation"] for record in records] == translator.translate(LINES)
    assert [[each["score"] for each in record["n_best"]] for record in records] == [
        sorted((each.score for each in found), reverse=True) for found in expected
    ]
    Path("src").write_text("A cat.\n\nA cat.\n\n")
    Path("tgt").write_text("Eine Katze.\nEine Katze.\n\n\n")
    scores = [*map(float, cli("score", _trained, "--src", "src", "--tgt", "tgt").out.split())]
    assert scores == pytest.approx(translator.score(["A cat.", ""] * 2, ["Eine Katze."] * 2 + [""] * 2), abs=1e-5)
    Path("tgt").write_text("Eine Katze.\nEine Katze.\n")
    assert "has 4 lines and tgt has 2" in cli("score", _trained, "--src", "in.txt", "--tgt", "tgt", status=2).err


def test_the_n_best_of_a_split_line_are_the_best_combinations(_trained, translator):
    first, second = translator.n_best([LINES[0], LINES[2]], 4)
    sums = sorted(((a.score + b.score, f"{a.text} {b.text}") for a in first for b in second), reverse=True)
    (found,) = Translator.load(_trained, split_sentences=True).n_best([f"{LINES[0]} {LINES[2]}"], 4)
    assert [(each.score, each.text) for each in found] == sums[:4]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_ensemble_of_a_run_with_itself_changes_nothing(_trained, precision):
    alone, twice = (Translator.load(_trained, precision=precision, ensemble=more) for more in ((), _trained))
    assert twice.n_best(LINES, 5) == alone.n_best(LINES, 5)
    assert twice.n_best(LINES, 2, sample=True) == alone.n_best(LINES, 2, sample=True)
    assert twice.score(LINES, LINES) == alone.score(LINES, LINES)


def test_an_ensemble_averages_probabilities_and_needs_one_tokenizer(cli, tiny, _trained, translator):
    quick = ("train", tiny, "--no-eval", *sets("train.max_updates=2"))
    cli(*quick, "--out", "other", "--precision", "bf16", *sets("model.arch=transformer", "model.hidden_size=16"))
    members, both = (translator, Translator.load("other")), Translator.load(_trained, ensemble=["other"])
    ends = [math.exp(each.score(LINES[:1], [""])[0]) for each in members]  # an empty target is just the end token
    assert both.score(LINES[:1], [""]) == pytest.approx([math.log(sum(ends) / 2)], abs=1e-4)
    assert both.n_best(LINES[:1], 1)[0][0].log_probability < translator.n_best(LINES[:1], 1)[0][0].log_probability
    cli(*quick, "--out", "odd", *sets("tokenizer.vocab_size=400"))
    with pytest.raises(InputError, match="another tokenizer"):
        Translator.load(_trained, ensemble="odd")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--top-k", 5), "Add --sample"),
        (("--sample", "--temperature", 0), "temperature"),
        (("--sample", "--temperature", "nan"), "temperature"),
        (("--sample", "--seed", -1), "seed"),
        (("--sample", "--beam-size", 4), "no beam"),
        (("--n-best", 4, "--beam-size", 2), "at least as wide"),
        (("--n-best", 10**6), "1,024"),
        (("--ensemble", "nowhere"), "no run in nowhere"),
    ],
)
def test_options_that_cannot_work_are_refused(cli, _trained, options, message):
    assert message in cli("translate", _trained, "--input", _trained / "test.src", *options, status=2).err
