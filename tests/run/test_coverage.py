"""The share of the FLOPs that ran in a run's format, however the script calls its model."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from runs import events
from torch import nn

from fpharness import Run

X = torch.randn(32, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)


def layers(count=2):
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(count)))


def coverage_of(loss_of, updates=3, model=None, between=lambda wrapper, update: None, **options):
    with Run("run", **{"precision": "mxfp8"} | options) as run:
        wrapper = run.wrap(model := layers() if model is None else model)
        optimizer = torch.optim.Muon(param for param in model.parameters() if param.dim() == 2)
        for update in range(updates):
            wrapper.step(loss_of(model).square().mean(), optimizer)
            between(wrapper, update)
    return json.loads(Path("run/evidence.json").read_text())["coverage"]


@pytest.mark.parametrize("updates", [1, 3])
def test_a_weights_matmul_outside_the_forward_pass_is_named_and_counted(updates):
    found = coverage_of(lambda model: F.linear(model(X), model[0].weight), updates)
    assert found["share"] == found["weight_share"] == pytest.approx(2 / 3)
    assert found["missed"] == {"0.weight": "float32"} and "0.weight" in events("run", "notice")[0]["message"]


def test_a_layer_that_the_plan_keeps_and_a_frozen_teacher_lower_only_the_share_of_all():
    teacher = layers(3)
    found = coverage_of(lambda model: model(X) - torch.no_grad()(teacher)(X), layers={"1": "fp32"})
    assert (found["share"], found["weight_share"]) == (pytest.approx(1 / 3), 1) and not events("run", "notice")


def test_a_trained_model_that_was_not_wrapped_counts_against_the_format():
    rest = layers(6)
    assert coverage_of(lambda model: model(rest(X)))["weight_share"] == pytest.approx(1 / 4)


def test_a_model_that_leaves_its_mode_is_counted_again():
    found = coverage_of(lambda model: model(X), 60, between=lambda wrapper, update: update == 13 and wrapper.unwrap())
    assert found["share"] == pytest.approx(1 / 4, abs=0.02)


@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model_is_counted_and_otherwise_stays_compiled(whole):
    calls = []

    def backend(graph, inputs):
        return lambda *args: calls.append(1) or graph(*args)

    torch.compiler.reset()
    model = nn.Sequential(layers(1), nn.Unflatten(1, (32, 1)), nn.Conv1d(32, 32, 1))
    (model if whole else model[0]).compile(backend=backend, fullgraph=True)
    assert coverage_of(lambda model: model(X), 10, model)["formats"] == {"bfloat16": 0.5, "mxfp8": 0.5}
    assert 7 <= len(calls) <= 8
