import numpy as np
import pytest
import sacrebleu

from fpharness.compare.verdicts import bleu
from fpharness.compare.verdicts.bleu import BleuDifference, bleu_verdict, describe_bleu, paired_difference
from fpharness.translation.data.demo import demo_corpus

TRIALS, SENTENCES, SEEDS, QUALITY = 200, 300, 3, 0.35


def simulate(rng, true_difference, seed_noise, test_noise):
    """Return two arms' BLEU statistics. Each n-gram matches with a set probability, so their true BLEU is known."""
    lengths = np.full((SEEDS, SENTENCES, 1), 2000)
    difficulty = QUALITY + rng.normal(0, 0.05, (SENTENCES, 1))
    shift = (
        true_difference
        + rng.normal(0, seed_noise, (SEEDS, 1, 1))
        + rng.normal(0, test_noise * SENTENCES**0.5, (SENTENCES, 1))
    )
    totals = np.repeat(lengths, 4, 2)
    return [
        np.concatenate([lengths, lengths, rng.binomial(totals, np.clip(chance, 0, 1)), totals], 2).astype(float)
        for chance in (difficulty, difficulty + shift / 100)
    ]


@pytest.mark.parametrize(("seed_noise", "test_noise"), [(0.3, 0), (0, 0.2), (0.2, 0.2)])
def test_the_interval_covers_the_truth_and_a_real_loss_is_not_called_equivalent(seed_noise, test_noise):
    rng = np.random.default_rng(0)
    trials = [paired_difference(*simulate(rng, -1.0, seed_noise, test_noise), resamples=100) for _ in range(TRIALS)]
    coverage = np.mean([trial.interval[0] <= -1.0 <= trial.interval[1] for trial in trials])
    assert 0.91 <= coverage <= 0.995
    assert np.mean([bleu_verdict(trial, 0.5) == "equivalent" for trial in trials]) < 0.05


@pytest.mark.parametrize(
    ("difference", "expected", "words"),
    [
        (BleuDifference(0.1, 3, 0.05, 0.05), "equivalent", "within the margin"),
        (BleuDifference(-2, 3, 0.1, 0.1), "worse", "beyond the margin"),
        (BleuDifference(2, 3, 0.1, 0.1), "better", "beyond the margin"),
        (BleuDifference(0, 3, 0.4, 0.0), "inconclusive", "--seeds 5"),
        (BleuDifference(0, 3, 0.1, 0.5), "inconclusive", "larger test set"),
        (BleuDifference(0, 1, 0, 0), "inconclusive", "one seed"),
    ],
)
def test_verdicts(difference, expected, words):
    assert bleu_verdict(difference, 0.5) == expected and words in describe_bleu(difference, 0.5)


def test_counts_give_sacrebleus_score_and_identical_outputs_differ_by_nothing():
    references = [target for _, target in demo_corpus()["val"]]
    hypotheses = [" ".join(line.split()[1:]).replace("die", "der") for line in references]
    counts = bleu.sentence_counts(hypotheses, references, "13a")
    assert bleu._bleu(counts.sum(0)) == pytest.approx(sacrebleu.corpus_bleu(hypotheses, [references]).score)
    assert paired_difference(np.stack([counts] * 2), np.stack([counts] * 2), 20).interval == (0, 0)
