import pytest
import torch
from toys import MAIN_MODES, Dot, flat, mlp, mse, sgd

from fpharness import GradBalancer, wrap


@pytest.mark.parametrize("mode", MAIN_MODES)
@pytest.mark.parametrize("clip", [None, 3.0])
def test_matches_float64_whatever_the_scale(mode, clip):
    reference = mlp().double()
    gradients = [
        flat(torch.autograd.grad(mse(reference, seed) * k, reference.parameters())) for seed, k in ((0, 1), (1, 0.01))
    ]
    expected = sum((clip or 1) / 2 / (g.norm() + 1e-4) * g for g in gradients)

    wrapper = wrap(model := mlp(), mode, grad_clip=clip, balancer=GradBalancer())
    result = wrapper.step({"big": mse(model, 0), "small": mse(model, 1) * 0.01}, sgd(wrapper))
    tolerance = 1e-6 if mode == "fp32" else 3e-3
    torch.testing.assert_close(
        flat(reference.parameters()) - flat(wrapper.parameters()), expected, rtol=0, atol=tolerance
    )
    assert result.loss_norms == pytest.approx(
        {"big": gradients[0].norm().item(), "small": gradients[1].norm().item()}, rel=3e-3
    )


@pytest.mark.parametrize("mode", MAIN_MODES)
def test_measuring_keeps_what_was_accumulated(mode):
    wrapper = wrap(model := Dot(0.0, 0.0, 0.0, 0.0), mode, balancer=GradBalancer(), loss_scale=64)
    wrapper.step(model(0, 0, 0, 7), optimizer := sgd(wrapper), update=False)
    wrapper.step({"a": model(3, 0, 0, 0), "b": model(0, 0, 10, 0)}, optimizer, update=False)
    wrapper.step({"a": model(0, 4, 0, 0), "b": model(0, 0, 10, 0)}, optimizer)
    assert wrapper.fp32_params[0].tolist() == pytest.approx([-0.3, -0.4, -0.5, -7], rel=1e-4)


def test_an_overflow_in_one_norm_is_a_skip():
    wrapper = wrap(model := Dot(0.0, 0.0), "fp16", balancer=GradBalancer())
    result = wrapper.step({"a": model(1, 0), "b": model(0, 100)}, sgd(wrapper))
    assert (result.reason, result.parameters, result.new_scale, model.w.tolist()) == ("gradient", ["w"], 4096, [0, 0])
