import pytest

from fpharness.optim import schedules


def test_linear_warms_up_holds_and_falls_over_the_second_half():
    shares = [schedules.linear(k, 100, 10) for k in (1, 10, 51, 76, 100)]
    assert shares == pytest.approx([0.1, 1, 1, 0.5, 0.02])


def test_inverse_sqrt_peaks_at_the_end_of_the_warm_up():
    assert [schedules.inverse_sqrt(k, 8000, 2000) for k in (1000, 2000, 8000)] == pytest.approx([0.5, 1, 0.5])


@pytest.mark.parametrize("name", schedules.SCHEDULES)
@pytest.mark.parametrize(("planned", "warmup"), [(1, 1), (2, 0), (7, 100)])
def test_the_learning_rate_is_positive_even_for_the_shortest_runs(name, planned, warmup):
    assert all(0 < schedules.SCHEDULES[name](k, planned, warmup) <= 1 for k in range(1, planned + 1))
