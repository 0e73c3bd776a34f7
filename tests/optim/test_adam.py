import copy

import numpy as np
import pytest
import torch
from torch import nn
from toys import Dot

from fpharness import Adam, DivergenceError, wrap
from fpharness.numerics.rounding import RoundingGenerator, round_stochastically
from fpharness.optim import half_moments
from fpharness.optim.adam_state import full_moments

GRADIENTS = np.random.default_rng(0).normal(size=(25, 6))


def run(kind, gradients=GRADIENTS, dtype=torch.float32, **options):
    param = nn.Parameter(torch.ones(len(gradients[0]), dtype=dtype))
    optimizer = kind([param], **options)
    for gradient in gradients:
        param.grad = torch.tensor(gradient, dtype=dtype)
        optimizer.step()
    return param, optimizer


@pytest.mark.parametrize(("kind", "decoupled"), [(torch.optim.Adam, False), (torch.optim.AdamW, True)])
def test_equals_torch(kind, decoupled):
    ours, _ = run(Adam, lr=0.01, weight_decay=0.1, decoupled_weight_decay=decoupled)
    torch.testing.assert_close(ours, run(kind, lr=0.01, weight_decay=0.1)[0], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_matches_float64(corrected, inside):
    p, m, v = np.ones(6), 0, 0
    for t, g in enumerate(GRADIENTS, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        m_hat, v_hat = (m / (1 - 0.9**t), v / (1 - 0.999**t)) if corrected else (m, v)
        p = p - 0.01 * m_hat / (np.sqrt(v_hat + 0.01) if inside else np.sqrt(v_hat) + 0.01)
    ours, _ = run(Adam, lr=0.01, eps=0.01, bias_correction=corrected, eps_inside_sqrt=inside)
    assert ours.tolist() == pytest.approx(p, rel=1e-5)


@pytest.mark.parametrize("value", [1.0001, -0.3, 3e-8, 2e-6, 60001.0])
def test_stochastic_rounding_is_right_on_average_and_picks_a_neighbour(value):
    rounded = round_stochastically(torch.full((100_000,), value), torch.float16, RoundingGenerator().key())
    low, high = rounded.unique()
    assert torch.nextafter(low, high) == high
    assert rounded.double().mean().item() == pytest.approx(value, abs=0.01 * float(high - low))


@pytest.mark.parametrize("half", [False, True])
def test_updates_of_2e_5_are_not_lost_in_half_weights(half):
    param, _ = run(Adam, np.ones((300, 2000)), torch.float16, lr=2e-5, half_moments=half)
    assert 1 - param.double().mean().item() == pytest.approx(300 * 2e-5, rel=0.03)


def test_the_root_of_v_does_not_stall():
    param, optimizer = run(Adam, np.ones((1, 2000)), half_moments=True)
    optimizer.state[param].update(exp_avg_rms=torch.full((2000,), 0.75 * 2**15).half(), moment_scale=2.0**15)
    for _ in range(300):  # each step moves the root by less than half of FP16's spacing
        param.grad = torch.full((2000,), 0.6)
        optimizer.step()
    expected = 0.36 + (0.75**2 - 0.36) * 0.999**300
    assert full_moments(optimizer.state[param])[1].mean().item() == pytest.approx(expected, rel=2e-3)


def test_tiny_gradients_keep_their_v():
    ours, _ = run(Adam, GRADIENTS * 1e-7, eps=1e-12, lr=0.01, half_moments=True)
    torch.testing.assert_close(ours, run(Adam, GRADIENTS * 1e-7, eps=1e-12, lr=0.01)[0], rtol=0, atol=1e-3)


def test_moments_are_encoded_anew_when_their_scale_halves_and_doubles(monkeypatch):
    monkeypatch.setattr(half_moments, "GROWTH_INTERVAL", 10)
    gradients = np.concatenate([GRADIENTS * 0.01] * 3)
    gradients[5, 0] = 100
    scales = []
    for steps in (5, 6, 75):
        (ours, half), (theirs, full) = (run(Adam, gradients[:steps], half_moments=h) for h in (True, False))
        scales.append(half.state[ours]["moment_scale"])
        for found, expected in zip(*map(full_moments, (half.state[ours], full.state[theirs])), strict=True):
            torch.testing.assert_close(found, expected, rtol=2e-2, atol=1e-3 * float(expected.abs().median()))
    assert scales == [2**16, 2**12, 2**14]


def test_moments_beyond_fp16_raise_before_anything_is_written():
    first, second = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    first.grad, second.grad = torch.ones(2), torch.full((2,), 1e7)
    with pytest.raises(DivergenceError, match="parameter 1"):
        Adam([first, second], half_moments=True).step()
    assert first.tolist() == second.tolist() == [1, 1]


def test_loading_keeps_fp32_moments_of_half_weights():
    param, optimizer = run(Adam, GRADIENTS * 1e-4, torch.float16)
    other = Adam([twin := nn.Parameter(param.detach().clone())])
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(other.state[twin], optimizer.state[param], rtol=0, atol=0)


def test_rounding_leaves_the_global_generator_alone_and_does_not_depend_on_it():
    before = torch.get_rng_state()
    first, _ = run(Adam, dtype=torch.float16, half_moments=True)
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(7)
    assert torch.equal(first, run(Adam, dtype=torch.float16, half_moments=True)[0])


@pytest.mark.parametrize(("mode", "moments"), [("fp16-lean", torch.float32), ("fp16-pure", torch.float16)])
def test_without_masters_a_small_gradient_survives_unscaling(mode, moments):
    wrapper = wrap(Dot(0.0, 0.0), mode, loss_scale=2**15)
    optimizer = Adam(wrapper.parameters(), lr=0.5, eps=1e-14)
    wrapper.step(wrapper.model(1, -1) * 1e-8, optimizer)
    assert wrapper.model.w.tolist() == pytest.approx([-0.5, 0.5], rel=1e-3)
    assert optimizer.state[wrapper.model.w]["exp_avg"].dtype == moments


@pytest.mark.parametrize("option", ["amsgrad", "maximize"])
def test_a_state_from_torch_with_an_option_that_we_lack_is_refused(option):
    params = [nn.Parameter(torch.ones(2))]
    with pytest.raises(ValueError, match=option):
        Adam(params).load_state_dict(torch.optim.AdamW(params, **{option: True}).state_dict())
