"""fp8-delayed, against a float64 reference that is written from its definition."""

import copy
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import batch, flat, mlp, mse, sgd

from fpharness import SAM, wrap
from fpharness.numerics.delayed_scaling import AmaxHistory

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def rounded(values, element, earlier):
    values, largest = values.detach().double().numpy(), float(ml_dtypes.finfo(element).max)
    scale = max(earlier[-1024:], default=np.abs(values).max()) / largest
    earlier.append(np.abs(values).max())
    return torch.from_numpy((values / scale).clip(-largest, largest).astype(element).astype(float) * scale)


def history(wrapper):
    return wrapper.state_dict()["amax_history"]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("plain_loop", [True, False])
def test_each_update_is_scaled_by_the_earlier_ones_and_saturates_beyond_them(request, fused, plain_loop):
    if not fused:
        request.getfixturevalue("without_kernels")
    wrapper = wrap(layer := nn.Linear(24, 20, bias=False), "fp8-delayed")
    optimizer, earlier = sgd(wrapper, lr=1e-3), ([], [], [])
    for size in (1, 5, 1e-4, 0.3, 9):
        x, dy = (size * torch.randn(30, 24)).requires_grad_(), (torch.randn(30, 20) / size).bfloat16().float()
        x8, w8, dy8 = map(rounded, (x, layer.weight, dy), (E4M3, E4M3, E5M2), earlier)
        loss = ((y := layer(x)) * dy).sum()
        (loss if plain_loop else wrapper.scale(loss)).backward()
        for ours, theirs in zip((y, x.grad, layer.weight.grad), (x8 @ w8.T, dy8 @ w8, dy8.T @ x8), strict=True):
            assert (ours - theirs).norm() <= 4e-3 * theirs.norm()
        optimizer.step() if plain_loop else wrapper.update(optimizer)
        optimizer.zero_grad()


def test_the_history_is_the_last_1024_updates_and_ignores_zero_and_infinity():
    kept, seen = AmaxHistory(), (torch.rand(3000) * torch.arange(3000, 0, -1)).tolist()
    for update, amax in enumerate(seen, 1):
        kept.note("a", torch.tensor(amax))
        kept.note("b", torch.tensor(7.0 if update == 1 else (0.0, math.inf, math.nan)[update % 3]))
        kept.end_update(lambda own: [own])
        assert (kept.amax("a"), kept.amax("b")) == (max(seen[:update][-1024:]), 7)


def test_validation_a_diagnosis_and_a_skip_leave_the_history_alone():
    def trained(between):
        wrapper = wrap(model := mlp(), "fp8-delayed")
        for step in range(3):
            wrapper.step(mse(model, step), sgd(wrapper, 0.1), update=False)
            between(wrapper)
            wrapper.update(sgd(wrapper, 0.1))
        return wrapper

    def look(wrapper):
        large = 100 * batch()[0]
        wrapper.model(large)
        with torch.no_grad():
            wrapper.model.eval()(large)
        wrapper.model.train()
        wrapper.diagnose(lambda: wrapper.model(large).sum())

    plain, watched = trained(lambda _: None), trained(look)
    assert history(plain)["updates"] == 3 and history(watched) == history(plain)
    assert watched.step(watched.model(100 * batch()[0]).sum() * math.inf, sgd(watched)).skipped
    for wrapper in (plain, watched):
        wrapper.step(mse(wrapper.model), sgd(wrapper, 0.1))
    assert history(watched) == history(plain)


@pytest.mark.parametrize("way", ["reentrant", "recomputed", "compiled", "copied"])
def test_every_way_to_run_the_model_follows_the_same_history(way):
    found = []
    for own_way in (None, way):
        wrapper = wrap(mlp(), "fp8-delayed")
        for step in range(3):
            wrapper = copy.deepcopy(wrapper) if own_way == "copied" else wrapper
            inputs, model = ((1 + step) * batch(step)[0]).requires_grad_(), wrapper.model
            if own_way in ("reentrant", "recomputed"):
                outputs = checkpoint(model, inputs, use_reentrant=own_way == "reentrant")
            else:
                outputs = (torch.compile(model, backend="aot_eager") if own_way == "compiled" else model)(inputs)
            wrapper.step(outputs.square().mean(), sgd(wrapper, 0.1))
        found.append((history(wrapper), flat(wrapper.parameters()).tolist()))
    assert found[0] == found[1]


def test_an_input_that_is_not_finite_is_skipped_and_does_not_saturate():
    wrapper = wrap(model := nn.Linear(4, 4), "fp8-delayed")
    assert wrapper.step(model(torch.ones(2, 4)).sum(), sgd(wrapper)).applied
    assert wrapper.step(model(torch.full((2, 4), math.inf)).sum(), sgd(wrapper)).skipped


@pytest.mark.parametrize("make", [lambda params: SAM(torch.optim.SGD(params, 0.1), 0.05), torch.optim.LBFGS])
def test_an_optimizer_that_evaluates_again_moves_the_history_once(make):
    wrapper = wrap(model := mlp(), "fp8-delayed")
    wrapper.step(lambda: mse(model), make(list(model.parameters())))
    assert history(wrapper)["updates"] == 1 and "0/inputs" in history(wrapper)["peaks"]


def test_a_batch_that_is_discarded_leaves_no_trace():
    wrapper = wrap(model := nn.Linear(4, 4), "fp8-delayed")
    wrapper.scale(model(torch.full((2, 4), 1e4)).sum()).backward()
    (optimizer := sgd(wrapper)).zero_grad()
    for size, last in ((2.0, False), (1.0, True)):
        wrapper.step(model(torch.full((2, 4), size)).sum(), optimizer, update=last)
    assert history(wrapper)["peaks"]["/inputs"] == [(1, 2.0)]
