import numpy as np
import pytest
import torch
from torch import nn
from toys import Dot

from fpharness import LAMB, FP16Optimizer


def reference(weights, steps, decay, adapt, outside=None):
    weights, m, v = list(weights), [0] * len(weights), [0] * len(weights)
    for t, gradients in enumerate(steps, 1):
        total = outside or np.linalg.norm(np.concatenate(gradients))
        for i, g in enumerate(gradients):
            g = g / max(1, total)
            m[i], v[i] = 0.9 * m[i] + 0.1 * g, 0.999 * v[i] + 0.001 * g * g
            u = m[i] / (1 - 0.9**t) / (np.sqrt(v[i] / (1 - 0.999**t)) + 0.01) + decay * weights[i]
            norms = np.linalg.norm(weights[i]), np.linalg.norm(u)
            weights[i] = weights[i] - 0.1 * (norms[0] / norms[1] if adapt and all(norms) else 1) * u
    return np.concatenate(weights)


@pytest.mark.parametrize(("decay", "always"), [(0.01, False), (0, False), (0, True)])
@pytest.mark.parametrize("outside", [None, 30.0])
def test_matches_float64(decay, always, outside):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=5), np.zeros(3)]
    steps = [[rng.normal(size=5) * size, rng.normal(size=3) * size] for size in (3, 0.1, 1, 0.01, 5)]
    params = [nn.Parameter(torch.tensor(w, dtype=torch.float32)) for w in weights]
    optimizer = LAMB(params, lr=0.1, eps=0.01, weight_decay=decay, always_adapt=always)
    for gradients in steps:
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = torch.tensor(gradient, dtype=torch.float32)
        optimizer.step(global_grad_norm=outside)
    assert torch.cat(params).tolist() == pytest.approx(
        reference(weights, steps, decay, decay or always, outside), rel=1e-4
    )


@pytest.mark.parametrize(("norm_type", "clipped"), [(2, [1.2, 1.6]), (1, [6 / 7, 8 / 7])])
def test_under_a_wrapper_it_gets_the_clipped_norm(norm_type, clipped):
    wrapper = FP16Optimizer(Dot(), grad_clip=2, norm_type=norm_type)
    wrapper.step(wrapper.model(3, 4), optimizer := LAMB(wrapper.parameters(), lr=0.1, eps=0.01))
    assert optimizer.state[wrapper.fp32_params[0]]["exp_avg"].tolist() == pytest.approx([0.06, 0.08], rel=1e-5)
    assert wrapper.fp32_params[0].tolist() == pytest.approx(reference([np.ones(2)], [[np.array(clipped)]], 0.01, True))
