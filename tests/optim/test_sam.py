import math

import pytest
import torch
from torch import nn
from toys import CPU_MODES, MAIN_MODES, Dot, flat, mlp, mse, sgd

from fpharness import SAM, Adam, FP16Optimizer, wrap


def reference(steps, interval):
    model = mlp().double()
    params = list(model.parameters())

    def gradient_at(w):
        nn.utils.vector_to_parameters(w.clone(), params)
        return flat(torch.autograd.grad(mse(model, 0) + mse(model, 1), params))

    w = flat(params)
    for step in range(1, steps + 1):
        g = gradient_at(w)
        w = w - 0.1 * (gradient_at(w + 0.5 * g / g.norm()) if step % interval == 0 else g)
    return w


@pytest.mark.parametrize("mode", MAIN_MODES)
@pytest.mark.parametrize("interval", [1, 2])
def test_matches_float64_with_accumulation(mode, interval):
    wrapper = wrap(model := mlp(), mode, loss_scale=256)
    optimizer = SAM(sgd(wrapper, 0.1), 0.5, interval=interval)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1)
    for _ in range(3):
        first_loss = (mse(model, 0) + mse(model, 1)).item()
        wrapper.step(lambda: mse(model, 0), optimizer, update=False)
        assert wrapper.step(lambda: mse(model, 1), optimizer, scheduler).loss == pytest.approx(first_loss)
    torch.testing.assert_close(
        flat(wrapper.parameters()), reference(3, interval), rtol=0, atol=1e-6 if mode == "fp32" else 2e-3
    )


def test_works_without_a_wrapper():
    model = mlp()

    def closure():
        (loss := mse(model, 0) + mse(model, 1)).backward()
        return loss

    SAM(torch.optim.SGD(model.parameters(), lr=0.1), 0.5).step(closure)
    torch.testing.assert_close(flat(model.parameters()), reference(1, 1), rtol=0, atol=1e-6)


def test_a_loss_of_exactly_zero_is_no_failure():
    wrapper = FP16Optimizer(Dot(0.0, 0.0))
    assert wrapper.step(lambda: wrapper.model(0, 0), SAM(sgd(wrapper), epsilon=0)).applied
    assert wrapper.model.w.tolist() == [0, 0]


@pytest.mark.parametrize("mode", CPU_MODES)
@pytest.mark.parametrize("factors", [[math.inf], [1, math.inf], [1]], ids=["first pass", "second pass", "exception"])
def test_a_failed_pass_is_one_skip_and_restores_the_weights_exactly(mode, factors):
    wrapper = wrap(model := mlp(), mode, loss_scale=64)
    before, remaining = flat([*model.parameters(), *wrapper.parameters()]), list(factors)
    optimizer = SAM(Adam(wrapper.parameters()), rho=100)
    if factors == [1]:
        with pytest.raises(IndexError):
            wrapper.step(lambda: mse(model) * remaining.pop(0), optimizer)
    else:
        result = wrapper.step(lambda: mse(model) * remaining.pop(0), optimizer)
        assert (result.skipped, result.new_scale) == (True, 32 if result.loss_scale == 64 else 1)
    assert torch.equal(flat([*model.parameters(), *wrapper.parameters()]), before)
    assert optimizer.state_dict()["sam"]["updates"] == 0


def test_the_scale_counts_one_update_and_statistics_one_batch():
    model = nn.Sequential(nn.Linear(4, 1), nn.BatchNorm1d(1))
    wrapper = FP16Optimizer(model, loss_scale=8, dls_upscale_interval=1)
    assert wrapper.step(lambda: mse(model), SAM(sgd(wrapper))).new_scale == 16
    assert model[1].num_batches_tracked == 1


def test_a_plain_loss_is_refused():
    wrapper = FP16Optimizer(Dot())
    with pytest.raises(TypeError, match="pass a function"):
        wrapper.step(wrapper.model(1, 1), SAM(sgd(wrapper)))
