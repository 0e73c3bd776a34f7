from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fpharness import wrap
from fpharness.kernels.backends import cpu_gemm, hardware, native, onednn
from fpharness.kernels.cpu import availability
from fpharness.kernels.dispatch.computing import computing_in
from fpharness.kernels.matmul import linear
from fpharness.kernels.ops.cross_entropy import loss_terms
from fpharness.numerics.formats import BFLOAT16, E4M3, E5M2, FLOAT32
from fpharness.numerics.modes import MODES, Mode
from fpharness.numerics.roles import Roles
from fpharness.numerics.rounding import round_to
from fpharness.translation.models.layers import Linear

UNSCALED_FP8 = Mode("unscaled", FLOAT32, BFLOAT16, Roles(E4M3, E4M3, E5M2))
TYPES = {  # of x and W, of dy, and of the results
    MODES["fp32"]: [torch.float32] * 3,
    MODES["amp"]: [torch.float16] * 3,
    MODES["amp-bf16"]: [torch.bfloat16] * 3,
    UNSCALED_FP8: [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16],
}


@pytest.fixture(params=["native", "onednn", "blocked"])
def backend(request, monkeypatch):
    """Send even the smallest matmuls to one back end, on any CPU, and return a mock that counts its calls."""
    if request.param != "blocked":
        request.getfixturevalue("without_kernels")
    elif not availability.available():
        pytest.skip("the fused kernels are off on this machine")
    if request.param == "onednn" and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(onednn, "IS_FASTER", request.param == "onednn")
    monkeypatch.setattr(onednn, "MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(cpu_gemm, "_FEWEST_IN_FP32", 1)
    monkeypatch.setattr(hardware, "CPU_IS_AMD", True)
    if request.param == "onednn":  # it declines half-precision matmuls if the CPU has instructions for them
        monkeypatch.setattr(hardware, "CPU_HALF_INSTRUCTIONS", dict.fromkeys(hardware.CPU_HALF_INSTRUCTIONS, False))
    module = {"native": native, "onednn": onednn, "blocked": cpu_gemm}[request.param]
    monkeypatch.setattr(module, "matmul", matmul := Mock(wraps=module.matmul))
    return matmul


@pytest.mark.parametrize(("element", "dtype"), [(E4M3, torch.float8_e4m3fn), (E5M2, torch.float8_e5m2)])
def test_rounding_to_fp8_matches_torchs_cast(element, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    inside = values[values.abs() <= element.largest]
    assert torch.equal(round_to(inside, element).float(), inside.to(dtype).float())
    assert round_to(torch.tensor([1e9, -torch.inf]), element).tolist() == [element.largest, -torch.inf]


@pytest.mark.parametrize("mode", TYPES, ids=lambda mode: mode.name)
@pytest.mark.parametrize("reach", ["called", "routed"])
def test_each_of_the_three_matmuls_rounds_its_operands_by_role(backend, mode, reach):
    forward_type, gradient_type, result_type = TYPES[mode]
    x, w, dy = (torch.randn(shape).to(result_type).float() for shape in ((6, 5), (7, 5), (6, 7)))
    if reach == "called":
        y = linear(x.requires_grad_(), w.requires_grad_(), None, mode)
    else:
        with computing_in(mode, x.device):
            y = F.linear(x.requires_grad_(), w.requires_grad_())
    found = (y, *torch.autograd.grad(y, (x, w), dy))
    x, w, dy = x.detach().to(forward_type).double(), w.detach().to(forward_type).double(), dy.to(gradient_type).double()
    for ours, exact in zip(found, (x @ w.T, dy @ w, dy.T @ x), strict=True):
        torch.testing.assert_close(ours.to(result_type), exact.to(result_type))
    assert backend.call_count == (0 if (mode.name, reach) == ("fp32", "routed") else 3)  # FP32 has no scope


def test_the_fused_loss_uses_the_formats_of_the_mode(backend):
    states, weight = (torch.randn(shape).bfloat16().requires_grad_() for shape in ((6, 5), (7, 5)))
    with computing_in(UNSCALED_FP8, states.device):
        fused = loss_terms(states, weight, None, torch.arange(6))[0]
        plain = F.cross_entropy(F.linear(states, weight), torch.arange(6), reduction="sum")
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, (states, weight))) for loss in (fused, plain)))
    assert backend.call_count == 6


@pytest.mark.parametrize("mode", ["fp32", "fp16", "amp"])
@pytest.mark.parametrize("kind", [Linear, nn.Linear])
@pytest.mark.parametrize("shape", [(5,), (2, 5), (2, 3, 5), (0, 5)], ids=str)
def test_inputs_of_any_rank(backend, kind, mode, shape):
    layer, inputs = kind(5, 7), torch.randn(shape, requires_grad=True)
    expected = F.linear(inputs, layer.weight, layer.bias)
    expected = (expected, *torch.autograd.grad(expected.sum(), inputs))
    wrap(layer, mode)
    outputs = layer(inputs)
    torch.testing.assert_close((outputs, *torch.autograd.grad(outputs.sum(), inputs)), expected, rtol=5e-3, atol=2e-3)


def gradient_penalty(model, inputs):
    (gradient,) = torch.autograd.grad(model(inputs.requires_grad_()).sum(), inputs, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), model[0].weight)[0].float()


TRANSFORMS = {
    "gradient penalty": gradient_penalty,
    "vmap": lambda model, inputs: torch.vmap(torch.func.jacrev(model))(inputs),
    "forward mode": lambda model, inputs: torch.func.jvp(model, (inputs,), (inputs,))[1],
}


@pytest.mark.parametrize("mode", ["fp16", "amp"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_higher_derivatives_and_transforms_match_fp32(backend, name, mode):
    model, inputs = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(3, 4)
    expected = TRANSFORMS[name](model, inputs)
    wrap(model, mode)
    torch.testing.assert_close(TRANSFORMS[name](model, inputs), expected, rtol=1e-2, atol=1e-3)
