import numpy as np
import pytest
from scipy import stats

from fpharness.advice.limits import MOST_SEEDS
from fpharness.compare.verdicts.held_out import judge_losses
from fpharness.compare.verdicts.statistics import alpha_at, half_width, loss_difference, t_quantile
from fpharness.run.files.example_losses import ExampleLosses

MARGIN = 0.01


def simulate(trials, seeds, truth, seed_noise, sentence_noise, own_noise, sentences=60):
    """Return differences [trial, seed, sentence] and lengths. Each noise is an SD of one seed's loss per token."""
    rng = np.random.default_rng(0)
    tokens = rng.integers(5, 30, sentences)
    spread = np.sqrt(tokens * tokens.sum())
    shared = sentence_noise * spread * rng.standard_t(5, (trials, 1, sentences)) / (5 / 3) ** 0.5
    own = own_noise * spread * rng.normal(size=(trials, seeds, sentences))
    return (truth + seed_noise * rng.normal(size=(trials, seeds, 1))) * tokens + shared + own, tokens


def ever_settled(differences, tokens):
    """Return the shares of trials that ever give no_worse, and worse, if the user looks after every added seed."""
    bounds = [loss_difference(differences[:, :n], tokens).bounds() for n in range(3, differences.shape[1] + 1)]
    low, high = np.array(bounds).transpose(1, 0, 2)
    return (high <= MARGIN).any(0).mean(), (low > MARGIN).any(0).mean()


@pytest.mark.parametrize(
    "noise", [(1e-5, 0, 0), (0.003, 0, 0), (0.1, 0, 0), (0, 0.003, 0), (0, 0, 0.003), (0.002, 0.002, 0.002)]
)
def test_an_arm_at_the_margin_seldom_gets_a_verdict_even_if_seeds_are_added_until_it_does(noise):
    assert max(ever_settled(*simulate(12_000, 12, MARGIN, *noise, sentences=30))) <= 0.05


def test_three_seeds_give_a_false_no_worse_in_three_percent_of_trials():
    assert ever_settled(*simulate(10_000, 3, MARGIN, 0.003, 0, 0))[0] == pytest.approx(0.03, abs=0.005)


@pytest.mark.parametrize("noise", [(0.0005, 0.0001, 0), (0.0025, 0, 0), (0.0015, 0.001, 0.0015)])
def test_three_seeds_call_an_equal_arm_no_worse(noise):
    """The first case has the highest noise that multi30k-quick has shown."""
    assert ever_settled(*simulate(2000, 3, 0, *noise))[0] >= 0.9


def seeds_until_no_worse(truth, deviation, alpha=alpha_at, trials=100_000):
    """Return the number of seeds at which each trial first gives no_worse, or infinity if it never does."""
    differences = np.random.default_rng(0).normal(truth, deviation, (trials, MOST_SEEDS))
    counts = np.arange(1, MOST_SEEDS + 1)
    means, squares = (differences.cumsum(1) / counts)[:, 2:], (differences**2).cumsum(1)[:, 2:]
    counts = counts[2:]
    factors = stats.t.isf([alpha(count) for count in counts], counts - 1)
    settled = means + factors * np.sqrt((squares / counts - means**2).clip(0) / (counts - 1)) <= MARGIN
    return np.where(settled.any(1), counts[settled.argmax(1)], np.inf)


def test_looking_after_every_seed_gives_at_most_five_percent_false_verdicts():
    assert np.isfinite(seeds_until_no_worse(MARGIN, 0.004)).mean() <= 0.05


def test_our_alphas_need_fewer_seeds_than_alphas_that_add_up_to_five_percent():
    def share(seeds):
        return 0.035 if seeds == 3 else 0.06 / (seeds * (seeds + 1))

    ours, added_up = (seeds_until_no_worse(0.005, 0.004, alpha, 5000) for alpha in (alpha_at, share))
    assert np.median(ours) <= 6 and np.median(added_up) >= 10 and ours.mean() < 0.8 * added_up.mean()


def test_each_further_seed_narrows_the_interval():
    widths = [half_width(1.0, seeds, alpha_at(seeds)) for seeds in range(3, MOST_SEEDS + 1)]
    assert widths == sorted(widths, reverse=True)


def test_the_standard_error_from_the_examples_agrees_with_a_bootstrap():
    (differences,), tokens = simulate(1, 1, 0.02, 0, 0.003, 0, sentences=500)
    drawn = np.random.default_rng(1).integers(0, 500, (2000, 500))
    resampled = differences[0, drawn].sum(1) / tokens[drawn].sum(1)
    for seeds in (1, 3):
        found = loss_difference(np.repeat(differences, seeds, 0), tokens)
        assert found.example_stderr == pytest.approx(resampled.std(), rel=0.05)


def arm(own, in_fp32=None, sentences=20):
    """Return one run's losses for each value in ``own``. Every token of a run has that same loss."""
    return [
        ExampleLosses(tokens=[10] * sentences, own_precision=[10 * a] * sentences, in_fp32=[10 * b] * sentences)
        for a, b in zip(own, in_fp32 or own, strict=True)
    ]


def test_without_sentence_noise_the_bounds_are_those_of_the_paired_t_test():
    theirs, ours = [2.0, 2.1, 1.9, 2.05], [2.001, 2.103, 1.9, 2.052]
    found = judge_losses(arm(theirs), arm(ours), MARGIN)
    assert found.level == pytest.approx(0.98360, abs=1e-5) and found.perplexity_ratio == pytest.approx(np.exp(0.0015))
    assert found.high == pytest.approx(
        stats.ttest_rel(ours, theirs, alternative="less").confidence_interval(found.level).high
    )
    assert found.low + found.high == pytest.approx(2 * 0.0015)


@pytest.mark.parametrize(
    ("losses", "verdict", "words"),
    [
        (arm([1.5, 1.6, 1.55]), "no_worse", "within the margin"),  # far better is no worse
        (arm([2.1, 2.11, 2.12]), "worse", "harm was done in training"),
        (arm([2.1, 2.11, 2.12], [2, 2, 2]), "worse", "done at inference"),
        (arm([1.994, 2, 2.006]), "inconclusive", "5 seeds would settle it. Use compare --seeds 5"),
        (arm([2.009, 2.01, 2.011]), "inconclusive", "these 3 seeds is too near the margin"),
        (arm([2, 2]), "inconclusive", "at least three"),
        (arm([3]), "inconclusive", "One seed"),
        (arm([2, 2, 2], sentences=1), "inconclusive", "One validation sentence"),
        (arm([2, np.nan, 2], [2, 2, 2]), "diverged", "overflows at inference"),
    ],
)
def test_verdicts(losses, verdict, words):
    found = judge_losses(arm([2] * len(losses), sentences=len(losses[0].tokens)), losses, MARGIN)
    assert found.verdict == verdict and words in found.reason
    assert (found.high is None) == (verdict == "diverged" or len(losses) < 3 or len(losses[0].tokens) == 1)


@pytest.mark.parametrize("degrees", [1, 2, 3, 7, 30, 99, 1013, 10**6])
def test_the_quantile_of_t_is_scipys(degrees):
    for alpha in (0.05, 0.025, 0.003, alpha_at(100)):
        assert t_quantile(degrees, alpha) == pytest.approx(stats.t.isf(alpha, degrees), rel=1e-6)


@pytest.mark.parametrize(("freedom", "quantile"), [(1, 12.706), (2, 4.303), (9, 2.262), (49, 2.010)])
def test_student_quantiles_match_the_tables(freedom, quantile):
    assert half_width((freedom + 1) ** 0.5, freedom + 1) == pytest.approx(quantile, abs=1e-3)
