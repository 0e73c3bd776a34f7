"""How few bits each layer of a trained run needs: measure each in each mode, choose a plan, and measure that whole."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

from fpharness.advice.layers import Group, layer_modes
from fpharness.advice.result import Advice, AdvisedPlan, Forecast, LayerAdvice
from fpharness.advice.sensitivity import SensitivityMeter, narrowed_work
from fpharness.analysis.cost_model import bits_of, cheapest, learning_slope, predicted_rise
from fpharness.analysis.wording import nats
from fpharness.data.batches import Batch
from fpharness.errors import InputError
from fpharness.experiments.advise.sample import affordable, batches_of, measurable_pairs
from fpharness.machine.devices import choose_device
from fpharness.numerics.modes import MODES
from fpharness.numerics.plans import Plan
from fpharness.observer import SILENT, Observer
from fpharness.recipe.files import Keys, changed
from fpharness.recipe.schema import Recipe
from fpharness.run.checkpoints import Checkpoints
from fpharness.run.events import Step
from fpharness.run.folder import RunFolder
from fpharness.training.evaluation import ALL_FP32
from fpharness.training.feed import TrainingData
from fpharness.training.stored.opening import corpus_of
from fpharness.training.stored.tokenizers import open_tokenizer
from fpharness.training.stored.translator import build_engine
from fpharness.training.stored.trust import trusted_recipe

WIDE = "amp-bf16"  # what a narrow mode is, but for its products
AIM = 0.5  # of the margin. The rest is left for the error of the prediction, and for the interval of a comparison.
_COUNTED_PAIRS = 32
_CAVEAT = "This is a prediction, from a few batches at the run's last weights. Only training under the plan proves it."

Choice = dict[Group, str]
Table = dict[Group | None, dict[str, Forecast]]  # by mode; None is the whole model


@dataclass(frozen=True)
class _Forecaster:
    meter: SensitivityMeter
    slope: float

    def __call__(self, choice: Choice, rest: str) -> Forecast:
        sensitivity = self.meter.measure(Plan.parse(rest, layer_modes(choice)))
        return Forecast(
            predicted_difference=predicted_rise(sensitivity, self.slope),
            forward_loss=sensitivity.divergence,
            gradient_error=math.sqrt(sensitivity.noise),
            gradient_bias=math.sqrt(sensitivity.bias),
        )


class _Subject:
    """A run's model at its last checkpoint, and the pairs to measure it on."""

    def __init__(self, run: RunFolder, recipe: Recipe, device: torch.device, observer: Observer) -> None:
        self._run, self._smoothing = run, recipe.train.label_smoothing
        if (snapshot := next(Checkpoints(run, observer).good(), None)) is None:
            raise InputError(f"{run.path} has no whole checkpoint yet. To make one: {run.resume_command()}")
        if (summary := run.summary()) is None or summary.status != "finished":
            observer.note(f"{run.path} has not finished, so this advice is for a run of its present length.")
        self.update = snapshot.progress.update
        steps = (event for event in run.events() if isinstance(event, Step) and event.update <= self.update)
        self.slope = learning_slope([step.loss for step in steps])
        tokenizer = open_tokenizer(run, recipe)
        data = TrainingData(corpus_of(run, recipe.data, observer), tokenizer, recipe, SILENT)
        self.pairs, self._store, self.vocab_size = measurable_pairs(data), data.train.store, tokenizer.vocabulary.size
        self.length = float(self._store.lengths[self.pairs, 1].mean())
        self._model = build_engine(changed(recipe, ALL_FP32), tokenizer, snapshot.tensors["weights"], device).model
        state, kind = snapshot.tensors["optimizer"], "exp_avg_sq/"
        self._moments = {key.removeprefix(kind): value for key, value in state.items() if key.startswith(kind)}

    def work(self) -> dict[str, float]:
        return narrowed_work(self._model, [Batch.of(self._store, pair[None]) for pair in self.pairs[:_COUNTED_PAIRS]])

    def forecaster(self, pairs: np.ndarray) -> _Forecaster:
        meter = SensitivityMeter(self._model, batches_of(self._store, pairs), self._smoothing, self._moments)
        if not meter.sound:
            raise InputError(
                f"The gradients of {self._run.path} are zero or not finite, even in fp32. Name a sound run."
            )
        return _Forecaster(meter, self.slope)


def _measure(groups: Sequence[Group], modes: Sequence[str], forecast: _Forecaster, observer: Observer) -> Table:
    """The other layers run in FP32, or BF16's rounding would be counted again in every row."""
    table: Table = {group: {} for group in (*groups, None)}
    for done, (group, mode) in enumerate(product(table, modes), 1):
        choice = {each: mode if group in (each, None) else "fp32" for each in groups}
        table[group][mode] = forecast(choice, "fp32" if group else WIDE)
        observer.progress("Measuring", done, len(table) * len(modes))
    return table


def _choose(table: Table, shares: Mapping[Group, float], aim: float, check: _Forecaster) -> tuple[Choice, Forecast]:
    """Layers can do more harm together than in sum, so the budget shrinks until the whole plan is within the aim."""
    options = []
    for group, share in shares.items():
        harms = {WIDE: 0.0} | {mode: own.predicted_difference for mode, own in table[group].items()}
        options.append({mode: (share * bits_of(MODES[mode]), harm) for mode, harm in harms.items()})
    budget = aim
    while True:
        choice = dict(zip(shares, cheapest(options, budget), strict=True))
        if (whole := check(choice, WIDE)).predicted_difference <= aim:
            return choice, whole
        if not (spent := sum(own[mode][1] for own, mode in zip(options, choice.values(), strict=True))):
            return (choice := dict.fromkeys(shares, "fp32")), check(choice, "fp32")
        budget = spent * float(np.clip(aim / whole.predicted_difference, 0.5, 0.95))


def _plan_of(choice: Choice, forecast: Forecast, shares: Mapping[Group, float]) -> AdvisedPlan:
    widths, layers = {group: bits_of(MODES[mode]) for group, mode in choice.items()}, layer_modes(choice)
    by_bits = {
        bits: sum(share for group, share in shares.items() if widths[group] == bits)
        for bits in sorted(set(widths.values()), reverse=True)
    }
    return AdvisedPlan(
        mode=layers.pop("", "fp32" if "fp32" in choice.values() else WIDE),
        layers=layers,
        average_bits=round(sum(bits * share for bits, share in by_bits.items()), 6),
        share_by_bits=by_bits,
        forecast=forecast,
    )


def _answer(plan: AdvisedPlan, margin: float) -> str:
    if plan.mode == "fp32":
        return f"Not even {WIDE} is expected to stay safely within a margin of {margin:g} nats a token. Keep fp32."
    shares = ", ".join(f"{share:.1%} at {bits} bits" for bits, share in plan.share_by_bits.items())
    return (
        f"The plan's products average {plan.average_bits:.2f} bits: {shares}. Training under it is expected to change "
        f"the held-out loss by {nats(plan.forecast.predicted_difference)} nats a token against fp32. It aims at half "
        f"the margin of {margin:g}, to leave room for error and for a comparison's interval."
    )


def advise(
    run: RunFolder,
    observer: Observer,
    margin: float,
    modes: Sequence[str],
    changes: Keys,
    device: str | None,
    trust_code: bool,
) -> Advice:
    """The cheapest plan of ``modes`` that is expected to stay within ``margin``. ``changes`` say where the data is."""
    recipe, place = trusted_recipe(run, changes, trust_code), choose_device(device)
    subject = _Subject(run, recipe, place, observer)
    work = subject.work()
    groups, count = affordable(work, len(modes), subject.length, subject.vocab_size, place)
    shares, count = {group: group.work / sum(work.values()) for group in groups}, min(count, len(subject.pairs) // 2)
    together = f", in {len(groups)} groups," * (len(groups) < len(work))
    observer.note(
        f"Measuring {len(work)} layer{'s' * (len(work) > 1)}{together} in {', '.join(modes)}: at update "
        f"{subject.update:,}, on {count} training pairs."
    )
    table = _measure(groups, modes, subject.forecaster(subject.pairs[:count]), observer)
    # The choice favours figures that were lucky, so other pairs check it.
    choice, whole = _choose(table, shares, AIM * margin, subject.forecaster(subject.pairs[count : 2 * count]))
    plan = _plan_of(choice, whole, shares)
    return Advice(
        run=str(run.path),
        update=subject.update,
        loss_margin=margin,
        aim=AIM * margin,
        sentences=count,
        learning_slope=subject.slope,
        layers={
            group.label: LayerAdvice(modules=list(group.names), share=share, mode=choice[group], modes=table[group])
            for group, share in shares.items()
        },
        modes=table[None],
        plan=plan,
        answer=_answer(plan, margin),
        caveat=_CAVEAT,
    )
