"""How a verdict is reached.

A comparison trains each *arm* (one setting, such as a precision) with several seeds. The first arm is the *baseline*.
The *margin* is the largest rise in held-out loss that the user accepts. Each other arm is judged in four steps:

1. ``held_out.py`` pairs each of the arm's runs with the baseline's run of the same seed, and subtracts their losses on
   each held-out example. If one of its runs diverged, the verdict is ``diverged``.
2. ``statistics.py`` puts a confidence interval on the mean difference. The interval covers the noise of the seeds and
   of the held-out examples, and stays valid if the user adds seeds after looking at it.
3. ``verdict_of`` compares the interval with the margin. The arm is ``no_worse`` if the whole interval is within the
   margin, and ``worse`` if all of it is beyond. Otherwise, or with under three seeds, it is ``inconclusive``.
4. ``objections.py`` checks the evidence that the runs recorded: for example, that the format really ran. If the
   evidence falls short, the verdict is withheld, and the user is told the cause and the remedy instead.

``bleu.py`` gives a second verdict by BLEU, and ``speed_and_memory.py`` says what the arm saves. Neither changes the
verdict on the loss, and nor does ``trend.py``, which says whether the gap is still growing. ``compare/forecast``
extrapolates the gap to a longer run. ``compare/results/metrics.py`` calls all of these, and builds ``comparison.json``.
"""
