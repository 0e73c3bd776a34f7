"""Collecting a script's ``evidence.json`` as it trains: the facts that show whether its run can support a verdict."""

import math
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count, pairwise
from numbers import Number
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fpharness.errors import abridge
from fpharness.kernels.cpu.availability import is_transformed
from fpharness.kernels.dispatch.passive import remove_idle_modes
from fpharness.numerics.plans import Plan
from fpharness.optim.adam import Adam
from fpharness.optim.adam_state import quantized_share
from fpharness.precision.notices import warn
from fpharness.precision.update import Wrapper
from fpharness.run.evidence import given_numbers
from fpharness.run.evidence.batches import BatchSamples
from fpharness.run.evidence.coverage import Count, Flops, coverage_of, formats_of
from fpharness.run.evidence.files import InputFiles
from fpharness.run.evidence.perturbation import perturbed_score
from fpharness.run.evidence.weights import WeightHistory
from fpharness.run.files.evidence import Evidence, ScriptEvidence
from fpharness.run.fingerprints import fingerprint
from fpharness.run.masking import masked
from fpharness.run.validation import Validated
from fpharness.torch_compat import in_compiled_function, without_function_modes

_MOST_OPTIMIZERS = 8
_MOST_RECOUNTS = 10
_PERTURBED_EXAMPLES = 64  # few are enough, because the noise that we add is as large as the weights themselves
_NOT_SETTINGS = ("params", "param_names", "moments", "foreach", "fused", "capturable")  # arms may differ in moments
# Modes without master weights need our Adam. With these settings it takes the same steps as torch's, so swapping one
# for the other does not count as changing the experiment.
_ADAMS = (torch.optim.Adam, torch.optim.AdamW, Adam)
_USUAL_IN_ADAM = {"bias_correction": True, "seed": 0} | dict.fromkeys(
    ("amsgrad", "maximize", "differentiable", "eps_inside_sqrt", "half_moments"), False
)


def _settings_of(optimizer: Optimizer) -> dict[str, str]:
    name, usual = ("Adam", _USUAL_IN_ADAM) if type(optimizer) in _ADAMS else (type(optimizer).__name__, {})
    settings = {"optimizer": name}
    for number, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            known = key in _NOT_SETTINGS or (key in usual and value == usual[key])
            if not known and isinstance(value, Number | str | tuple | Tensor):
                settings[f"{key} of group {number}" if number else key] = str(value)
    return settings


class EvidenceRecorder:
    """Gathers each fact at the right moment of training, and decides in which updates to count FLOPs.

    FLOPs are counted in the first update, after 1, 7, 70, 700 updates and so on, and after a switch of modes. Counting
    starts as soon as the previous update ends. We chose those numbers because runs rarely end at them, which would
    leave the counter on for the code that follows training. A compiled model runs eagerly while we count, so the
    wrapper also uses those updates to look for hidden overflows.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._began, self._training_began = plan, time.time(), 0.0
        self.wrappers: list[Wrapper] = []
        self.first_batch: str | None = None  # a hash of the inputs of the first training pass
        self._files, self._weights, self._batches = InputFiles(), WeightHistory(), BatchSamples()
        self._arguments = given_numbers.in_command()
        self._environment = given_numbers.in_environment(self._files.sources())
        self._architectures: list[str] = []
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._settings: list[dict[str, str]] = []
        self._quantized_moments = 0.0
        self._perturbed: dict[str, Any] = {"perturbed_score": "unknown"}
        self._attempts = self._updates = self._count_began = 0
        self._count: Count | None = None
        self._attempts_to_count, self._recounts = 1, 0
        self._counts: dict[int, Flops] = {}  # keyed by the number of updates before the count
        self._due = chain([1], (7 * 10**power for power in count()))
        self._next_count = next(self._due)
        self._passes_seen = False
        self._passes_expected: bool | None = None
        self._named: set[str] = set()

    def note_model(self, model: nn.Module) -> None:
        printed = re.sub(r"0x[0-9a-fA-F]+", "", repr(model))
        shapes = [(name, tuple(p.shape)) for name, p in model.named_parameters() if not nn.parameter.is_lazy(p)]
        self._architectures.append(fingerprint([printed, str(shapes)]))

    def note_optimizer(self, optimizer: Optimizer, **settings: float) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._weights.add(optimizer)
            if len(self._settings) < _MOST_OPTIMIZERS:
                self._settings.append(_settings_of(optimizer) | {key: str(value) for key, value in settings.items()})

    def note_pass(self, inputs: Any) -> None:
        if is_transformed():  # as under vmap, where a tensor has no values to hash
            return
        remove_idle_modes()
        with without_function_modes():
            self._batches.note_pass(inputs)
        if torch.is_grad_enabled():
            self._passes_seen = True
            if self._count:
                self._count.counter.install()  # an optimizer may evaluate the model in the middle of its step
            elif not self._attempts and not in_compiled_function():  # it would be too late to make that run eagerly
                self._count = Count()

    def before_step(self) -> None:
        """Stop counting, since an optimizer's own matmuls, such as Muon's, are not part of the model's arithmetic."""
        if self._count:
            self._count.counter.remove()
        self._weights.before_step(self._updates)

    def after_step(self, optimizer: Optimizer, update: int) -> None:
        self._weights.after_step(optimizer, update)
        if self._count:
            self._count.counter.install()

    @contextmanager
    def pause(self) -> Iterator[None]:
        if self._count:
            self._count.counter.remove()
        try:
            yield
        finally:
            if self._count:
                self._count.counter.install()

    def after_attempt(self, applied: bool, models: int, update: int) -> None:
        """Finish or start a FLOP count. ``update`` is the highest number of updates that any model has made."""
        if not self._attempts:
            self._training_began = time.time()
            self._files.collect(before_training=True)
        seen, self._passes_seen = self._passes_seen, False
        recount = False
        if self._count:
            self._attempts_to_count -= 1
            if not self._attempts_to_count:
                self._finish_count()
        else:  # count again if we stop or start seeing forward passes, as after unwrap()
            recount = self._passes_expected not in (None, seen) and self._recounts < _MOST_RECOUNTS
            self._passes_expected, self._recounts = seen, self._recounts + recount
        self._attempts, self._updates = self._attempts + 1, self._updates + applied
        self._batches.after_attempt(self._attempts, models)
        due = self._updates >= self._next_count
        switching = self._plan.switch is not None and self._count_began < self._plan.switch.at <= update
        if not self._count and (recount or due or switching):
            self._quantized_moments = quantized_share(self._optimizers)
            self._next_count = next(self._due) if due else self._next_count
            self._count, self._attempts_to_count, self._count_began = Count(), models, update

    def _finish_count(self) -> None:
        count, self._count = self._count, None
        if not (count and (flops := count.finish(self._plan, self.wrappers, self._count_began))):
            return
        self._counts[self._updates] = flops
        # The wrapper has already warned about the layers that fall back from a quantized format to BF16.
        explained = formats_of(self._plan) | {mode.compute.name for mode in self._plan.modes if mode.operands}
        missed = {each.weight: each.format for each in flops if each.weight and each.format not in explained}
        if names := [name for name in missed if name not in self._named]:
            self._named.update(names)
            warn(
                f"The matmuls with {abridge(names)} run in {missed[names[0]]}, against the run's plan. Code outside "
                "the forward pass of a wrapped model needs `with wrapper.compute():`. An autocast block or a cast of "
                "the script's own overrides the plan."
            )

    def note_validation(self, validated: Validated) -> None:
        self._files.collect(before_training=not self._attempts)
        self._weights.note_scored(validated.parameters, self._updates)

    def perturb(self, validated: Validated) -> None:
        """Score the last validation's batches with noisy weights, to check that the score is a loss."""
        if not self._updates:
            return
        try:
            # After an adapter is merged, the model has none of the trained tensors, so we perturb all of its weights.
            used = validated.parameters_now()
            weights = self._weights.trained_among(used) or used
            batches = math.ceil(_PERTURBED_EXAMPLES / max(1, len(validated.score_again(1)[0])))
            reaction = perturbed_score(lambda: sum(validated.score_again(batches)[0]), weights)
            self._perturbed = {"perturbed_score": reaction}
        except Exception as error:  # an error in the script's loss function must not fail a finished run
            message = masked(f"{type(error).__name__}: {error}", sys.argv)
            self._perturbed = {"perturbed_score": "unknown", "perturbation_error": message}

    def close(self) -> None:
        if self._count:
            self._count.finish(self._plan, (), 0)
            self._count = None
        remove_idle_modes()

    def _weighted_counts(self) -> Iterable[tuple[Flops, int]]:
        """Yield each count with the number of updates until the next one.

        The first count misses the start of its update, so it is used only if there is no other.
        """
        starts = [start for start in self._counts if start] or list(self._counts)
        spans = pairwise([0, *starts[1:], self._updates])
        return ((self._counts[start], max(1, end - begin)) for start, (begin, end) in zip(starts, spans, strict=False))

    def evidence(self) -> Evidence:
        script = ScriptEvidence(
            began=self._began,
            training_began=self._training_began,
            ended=time.time(),
            architecture=fingerprint(self._architectures),
            optimizers=self._settings,
            arguments=self._arguments,
            environment=self._environment,
            batches=self._batches.batches,
            weights=self._weights.described(),
            **self._perturbed,
        )
        return Evidence(
            coverage=coverage_of(self._plan, self._weighted_counts()),
            quantized_moments=max(self._quantized_moments, quantized_share(self._optimizers)),
            files=self._files.described(),
            script=script,
        )
