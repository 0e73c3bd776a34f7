"""How ``--horizon`` forecasts an arm's gap in a long run from short ones.

The *gap* is the arm's held-out loss minus the baseline's. It grows with the length of a run, because a model becomes
more sensitive to rounding as it learns. A *whole run* uses the arm's precision throughout. It drifts away from the
baseline by chance, and that noise hides the growth. So we measure *branches*: runs that train like the baseline, and
switch to the arm's precision for their last fifth. A branch has most of a whole run's gap, but little of its noise.

1. ``runs.py`` chooses the runs to add to the comparison: the baseline at a half and a quarter of its length, and each
   arm's branch at the full and the half length. An arm that changes more than the matmuls gets whole runs instead.
2. ``extrapolation.py`` extrapolates the two gaps to the horizon, with an interval.
3. ``judging.py`` checks the evidence of those runs, and turns the interval into a verdict and a cost.
"""
