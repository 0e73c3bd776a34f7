import csv
import math
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fpharness.compare.forecast.extrapolation import BaselineLosses, Estimate, Growth, whole_gap


def power_law(updates):
    return 1.5 + 8 * updates**-0.4


CURVE = BaselineLosses(*map(power_law, (250, 500, 1000)))


def test_a_power_law_of_the_loss_is_continued_exactly():
    assert CURVE.full - CURVE.fall * CURVE.falls_within(math.log2(6.5)) == pytest.approx(power_law(6500))


def test_the_extra_updates_make_up_the_gap():
    ratio = CURVE.length_to_make_up(0.05, 3)
    assert power_law(8000 * ratio) + 0.05 == pytest.approx(power_law(8000))
    assert CURVE.length_to_make_up(power_law(8000) - 1.5, 3) is None
    assert BaselineLosses(2.0, 1.9, 1.95).length_to_make_up(0.001, 3) is None  # it overfits


def test_a_gap_that_grows_with_the_fall_in_loss_is_continued_exactly():
    half, full, later = (0.1 * (2.5 - power_law(updates)) for updates in (500, 1000, 8000))
    assert Growth(half, full).after(3, CURVE).mean == pytest.approx(later)


def test_the_interval_holds_harm_that_adds_up_with_every_update():
    gap = Growth(0.001, 0.002).after(3, CURVE)
    assert gap.low < 0.016 <= gap.high


def test_whole_runs_count_by_their_precision_or_alone_if_they_prove_more_harm():
    branch = Estimate(0.01, 0.001)
    assert whole_gap(branch, Estimate(0.03, 1e-6), False).mean == pytest.approx(0.03)
    assert whole_gap(branch, Estimate(0.5, math.inf), False).mean == pytest.approx(0.014)
    assert whole_gap(Estimate(0, 1e-5), Estimate(0.05, 0.005), True) == (0.05, 0.005)


gaps = st.floats(-0.01, 0.2).map(lambda gap: round(gap, 5))


@given(gaps, gaps, st.floats(1e-5, 0.01), st.booleans(), st.sampled_from([CURVE, BaselineLosses(2, 2, 2)]))
def test_the_interval_holds_its_mean_and_widens_with_the_horizon(half, full, stderr, branches, curve):
    growth = Growth(half, full, stderr, Estimate(1.4 * full, stderr) if branches else None)
    intervals = [growth.after(doublings, curve, 2) for doublings in (1, 2, 3, 5)]
    assert all(low < mean < high for low, mean, high in intervals)
    assert all(np.diff([high - low for low, _, high in intervals]) > 0)


def test_the_published_runs_of_quartet_are_forecast_from_an_eighth_of_their_length():
    if not (table := Path(os.environ.get("FPHARNESS_DATA", "none"), "quartet2", "losses.csv")).exists():
        pytest.skip("needs quartet2/losses.csv in FPHARNESS_DATA")
    runs = defaultdict(dict)
    for row in csv.DictReader(table.read_text().splitlines()):
        runs[row["recipe"], row["parameters"]][int(row["tokens"])] = float(row["final_loss"])
    errors = []
    for (recipe, size), losses in runs.items():
        base = runs["baseline", size]
        if recipe != "baseline" and len(lengths := sorted(losses.keys() & base.keys())) == 6:
            gap, curve = [losses[n] - base[n] for n in lengths], BaselineLosses(*(base[n] for n in lengths[:3]))
            known_falls = (curve.full - base[lengths[-1]]) / curve.fall
            errors.append(abs(Growth(gap[1], gap[2]).after(3, curve, falls=known_falls).mean - gap[-1]))
    assert len(errors) > 50 and np.mean(errors) <= 0.006


def test_a_gap_that_the_branches_do_not_show_may_vanish():
    """A small MLP with an FP4 backward pass had these gaps after 120 updates, and +0.001 after 960."""
    gap = Growth(0.0001, 0.0003, 0.0001, whole=Estimate(0.023, 0.003)).after(3, BaselineLosses(0.9, 0.5, 0.3), 3)
    assert gap.low < 0.001 and gap.high > 0.023
