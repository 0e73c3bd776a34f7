"""Checks the rise in held-out loss that ``advise`` predicts against the rise that real training gives.

Each task of ``prediction_tasks.py`` is trained in FP32 and under several plans, with the same seeds. The benchmark also
searches for the cost model's two constants that fit those runs best, and prints them next to the ones in the code.
"""

import math
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.prediction_tasks import FITTED, TASKS, Task
from benchmarks.rounds import Rows
from fpharness import Run
from fpharness.advice.cost_model import DRIFT_COST, NOISE_COST, Sensitivity, predicted_rise
from fpharness.advice.search import Predictor
from fpharness.advice.sensitivity import Subject
from fpharness.numerics.modes import UNQUANTIZED
from fpharness.numerics.plans import Plan
from fpharness.precision.update import Wrapper

SEEDS = (1, 2, 3)
UPDATES = 300
MODES = ("int8", "fp8", "mxfp8", "mxfp6", "nvfp4", "mxfp4")
BUT_LAST = ("mxfp6", "nvfp4", "mxfp4")  # these modes are also tried with the last layer in high precision

Choice = tuple[str, dict[str, str]]  # the model's mode, and the modes of the layers that differ from it


@dataclass(frozen=True)
class Trained:
    run: Run
    task: Task
    wrapper: Wrapper
    optimizer: torch.optim.Optimizer
    losses: Callable[[Any], torch.Tensor]
    curve: list[float]
    loss: float


@contextmanager
def _trained(name: str, plan: Choice, seed: int) -> Iterator[Trained]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Run(Path(folder, "run"), precision=plan[0], layers=plan[1], seed=seed) as run,
    ):
        TASKS[name]()  # load and cache the data before seeding, since loading may draw random numbers
        torch.manual_seed(seed)
        task = TASKS[name]()
        wrapper = run.wrap(task.model, grad_clip=1.0)
        optimizer, losses = torch.optim.AdamW(task.model.parameters(), task.rate), partial(task.losses, wrapper)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 20, 1.5 * (1 - n / UPDATES), 1))
        curve = [wrapper.step(losses(task.draw()).mean(), optimizer, schedule).loss or 0.0 for _ in range(UPDATES)]
        yield Trained(run, task, wrapper, optimizer, losses, curve, run.validate(losses, task.held_out))


def _plans(task: Task) -> dict[str, Choice]:
    whole: dict[str, Choice] = {mode: (mode, {}) for mode in MODES}
    return whole | {f"{mode}, last layer wide": (mode, {task.last_layer: UNQUANTIZED.name}) for mode in BUT_LAST}


@dataclass(frozen=True)
class Case:
    task: str
    plan: str
    sensitivity: Sensitivity
    slope: float
    rises: list[float]  # the measured rise in held-out loss, for each seed

    @property
    def rise(self) -> float:
        return statistics.fmean(self.rises)

    @property
    def error(self) -> float:
        return statistics.stdev(self.rises) / math.sqrt(len(self.rises))

    @property
    def is_clear(self) -> bool:
        """Return True if the rise is above both three standard errors and a tenth of the default margin."""
        return self.rise > max(3 * self.error, 0.001)


def losses_under(name: str, plan: Choice) -> Iterator[float]:
    for seed in SEEDS:
        with _trained(name, plan, seed) as done:
            yield done.loss


def cases_of(name: str) -> Iterator[Case]:
    """Yield a case for each plan, including the advised one. All predictions use one FP32 run's final weights."""
    with _trained(name, ("fp32", {}), SEEDS[0]) as done:
        batches, plans = [done.task.draw() for _ in range(8)], _plans(done.task)
        advice = done.run.advise(done.losses, batches)
        plans[f"advised, {advice.details.plan.average_bits:.1f} bits"] = advice.precision, advice.layers
        moments = {param: state["exp_avg_sq"] for param, state in done.optimizer.state.items()}
        predict = Predictor(Subject([done.wrapper], done.losses, moments), batches[4:], done.curve)
        found = {label: predict.measure(Plan.parse(*plan)) for label, plan in plans.items()}
    baseline = list(losses_under(name, ("fp32", {})))
    for label, plan in plans.items():
        rises = [loss - exact for loss, exact in zip(losses_under(name, plan), baseline, strict=True)]
        yield Case(name, label, found[label], predict.slope, rises)


def _misfit(cases: list[Case], constants: tuple[float, float]) -> float:
    """Return the summed squared log errors. A prediction that is too low counts double, as it gives unsafe advice."""
    logs = [math.log(predicted_rise(case.sensitivity, case.slope, *constants) / case.rise) for case in cases]
    return sum(log**2 * (2 if log < 0 else 1) for log in logs)


def table_of(cases: list[Case]) -> Rows:
    rows = [["Model", "Plan", "Measured", "Standard error", "Predicted", "Over measured"]]
    for case in cases:
        predicted = predicted_rise(case.sensitivity, case.slope)
        figures = [f"{value:.4f}" for value in (case.rise, case.error, predicted)]
        model = f"{case.task} (fitted)" if case.task in FITTED else case.task
        rows.append([model, case.plan, *figures, f"{predicted / case.rise:.1f}" if case.is_clear else ""])
    fitted = [case for case in cases if case.task in FITTED and case.is_clear and "advised" not in case.plan]
    noise, drift = min(product([n / 20 for n in range(21)], [n / 10 for n in range(31)]), key=partial(_misfit, fitted))
    return [
        *rows,
        [f"The best constants are {noise} and {drift}; the code has {NOISE_COST} and {DRIFT_COST}", *[""] * 5],
    ]


def prediction(device: torch.device, rounds: int) -> Rows:
    """Compare the predicted rise in held-out loss with the measured one, over 300 updates and three seeds on a CPU."""
    return table_of([case for name in TASKS for case in cases_of(name)])
