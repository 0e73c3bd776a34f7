"""Modes that are written as definitions, against a float64 reference that reads the same definition."""

import numpy as np
import pytest
import torch
from scipy.linalg import hadamard
from torch import nn

from fpharness import wrap
from fpharness.kernels import matmul, quantization
from fpharness.numerics.scaling import ROTATION_SIGNS

NVFP4 = {"inputs": "e2m1", "block": 16, "scale": "e4m3"}
NVIDIA = NVFP4 | {"square_weights": True, "rounding": "stochastic", "rotation": True}
BUILT_IN = {
    "fp8": {"inputs": "e4m3", "gradients": "e5m2"},
    "int8": {"inputs": "int8", "block": "axis"},
    "mxfp4": {"inputs": "e2m1", "block": 32, "scale": "power of two"},
    "nvfp4": NVIDIA,
    "nvfp4-4over6": NVIDIA | {"four_over_six": True},
    "nvfp4-quartet2": NVFP4 | {"four_over_six": True, "rounding": "eden"},
}
OWN = [
    {"inputs": "e3m4", "weights": "int4", "gradients": "e5m2", "block": 64, "scale": "power of two"},
    {"inputs": "int8", "weights": "e1m2", "gradients": "int12", "block": "axis"},
    {"inputs": "int4", "block": 32, "square_weights": True},
    {"inputs": "e2m3", "gradients": "e3m0", "block": 5, "scale": "ocp"},
    {"inputs": "int6", "block": 16, "scale": "e4m3"},
    {"inputs": "e8m2", "weights": "e7m1", "gradients": "e2m2", "rotation": True},
]
SIGNS = torch.tensor(np.random.default_rng(0).choice([-1, 1], 128)).float()


def magnitudes(name):
    """Return the format's values from zero up, in the order of their codes."""
    if name.startswith("int"):
        return np.arange(2.0 ** (int(name[3:]) - 1))
    exponent_bits, mantissa_bits = map(int, name[1:].split("m"))
    exponents, fractions = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits)
    values = ((exponents > 0) + fractions / 2**mantissa_bits) * 2.0 ** np.maximum(exponents, 1)
    return values[: {"e4m3": -1, "e5m2": -4}.get(name)] / 2.0 ** (2 ** (exponent_bits - 1) - 1)


def nearest(values, name):
    grid = magnitudes(name)
    above = np.searchsorted(grid, np.abs(values)).clip(1, len(grid) - 1)
    past_middle = np.abs(values) - (grid[above - 1] + grid[above]) / 2
    tie_goes_up = (above % 2 == 0) | (name.endswith("m0") & (above > 1))  # to an even code, or to a power of two
    return np.sign(values) * grid[above - 1 + np.where(past_middle == 0, tie_goes_up, past_middle > 0)]


def in_24_bits(values):
    """Round to FP32's precision. A value of half the amax is an exact tie, which the FP32 scale and quotient decide."""
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.float64(np.float32(fractions)), exponents)


def quantize(matrix, definition, role, scheme=None):
    """Quantize and dequantize ``matrix``, with blocks along its last axis."""
    name, block, rule = definition.get(role, definition["inputs"]), definition.get("block"), definition.get("scale")
    largest, result = magnitudes(name)[-1], np.zeros_like(matrix)
    height = block if role == "weights" and definition.get("square_weights") else 1
    height, width = {None: matrix.shape, "axis": (1, matrix.shape[1])}.get(block, (height, block))
    outer = np.abs(matrix).max() / largest / (256 if scheme else 448)

    def in_e4m3(scale):
        return outer * nearest(max(scale / outer, 2**-6), "e4m3")

    for top, left in np.ndindex(-(-len(matrix) // height), -(-matrix.shape[1] // width)):
        part = matrix[place := np.s_[top * height : (top + 1) * height, left * width : (left + 1) * width]]
        if not (amax := np.abs(part).max()):
            continue
        scales = {
            None: [in_24_bits(amax / largest)],
            "power of two": [2 ** np.ceil(np.log2(amax / largest))],
            "ocp": [2 ** (np.floor(np.log2(amax)) - np.floor(np.log2(largest)))],
            "e4m3": [in_e4m3(amax / top) for top in ([6, 4] if scheme == "four over six" else [largest])],
        }[rule]
        scale = min(scales, key=lambda each, part=part: np.square(each * nearest(part / each, name) - part).sum())
        steps = nearest(in_24_bits(part / scale), name)
        if scheme == "eden" and steps.any():
            scale = in_e4m3((part * part).sum() / (part * steps).sum())
        result[place] = scale * steps
    return result


def rotated(matrix, signs):
    size = len(signs)
    groups = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % size))).reshape(len(matrix), -1, size)
    return (groups * np.array(signs) @ hadamard(size) / size**0.5).reshape(len(matrix), -1)


def reference(definition, x, w, dy):
    """Return y, dx and dW, with each stochastic rounding replaced by rounding to nearest."""
    forward = "four over six" if definition.get("four_over_six") else None
    used_x, used_w = quantize(x, definition, "inputs", forward), quantize(w, definition, "weights", forward)
    if definition.get("rounding") == "eden":
        operands = (dy, used_w.T, dy.T, used_x.T)
        a, b, c, d = (quantize(rotated(each, SIGNS.tolist()), definition, "inputs", "eden") for each in operands)
    else:
        a = quantize(dy, definition, "gradients")
        b = used_w.T if definition.get("square_weights") else quantize(w.T, definition, "weights")
        c, d = (rotated(each, ROTATION_SIGNS) if definition.get("rotation") else each for each in (dy.T, x.T))
        c, d = quantize(c, definition, "gradients"), quantize(d, definition, "inputs")
    return used_x @ used_w.T, a @ b.T, c @ d.T


def operands(power=3):
    torch.manual_seed(0)
    dy = (torch.randn(70, 37) ** power).bfloat16().float()
    dy[0, 0] = 251 * 2.0 ** (2 * power - 7)  # a prime amax avoids exact ties, which FP32 and float64 break differently
    return torch.randn(70, 45) ** power, torch.randn(37, 45), dy


def wrapped_layer(w, mode, definition=None):
    layer = nn.Linear(*w.T.shape, bias=False)
    layer.weight.data = w.clone()
    wrap(layer, mode, modes=definition and {mode: definition})
    return layer


def three_matmuls(layer, x, dy):
    y = layer(x := x.clone().requires_grad_())
    return [each.detach().double().numpy() for each in (y, *torch.autograd.grad(y, (x, layer.weight), dy))]


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("definition", [*OWN, *BUILT_IN.values()], ids=str)
def test_a_linear_layer_follows_its_definition(definition, monkeypatch, request):
    monkeypatch.setattr(quantization, "uniform_noise", lambda key, like: torch.full_like(like, 0.5))
    monkeypatch.setattr(matmul, "random_signs", lambda generator: SIGNS)
    if definition.get("rounding") == "stochastic":
        definition = definition | {"rounding": "nearest"}
    x, w, dy = operands()
    expected = reference(definition, *(each.double().numpy() for each in (x, w, dy)))
    for _ in ("with the kernels", "without them"):
        found = three_matmuls(wrapped_layer(w, "mine", definition), x, dy)
        assert max(map(error, found, expected)) < 2.5e-3  # rounding the results to BF16 accounts for 1.7e-3
        request.getfixturevalue("without_kernels")


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_mode_has_the_bits_of_its_definition(name):
    x, w, dy = operands()
    ours, theirs = (three_matmuls(wrapped_layer(w, *mode), x, dy) for mode in ([name], ["mine", BUILT_IN[name]]))
    assert all(map(np.array_equal, ours, theirs))


@pytest.mark.parametrize(
    "definition", [BUILT_IN["nvfp4-quartet2"], {"inputs": "int16", "gradients": "int4", "rounding": "stochastic"}]
)
def test_random_rounding_averages_to_the_gradient_of_the_quantized_model(definition):
    x, w, dy = operands(power=1)
    scheme = "four over six" if definition.get("four_over_six") else None
    used_x, used_w = (quantize(each.double().numpy(), definition, "inputs", scheme) for each in (x, w))
    layer = wrapped_layer(w, "mine", definition)
    _, d_x, d_w = map(np.stack, zip(*(three_matmuls(layer, x, dy) for _ in range(100)), strict=True))
    for draws, exact in ((d_x, dy.numpy() @ used_w), (d_w, dy.numpy().T @ used_x)):
        assert error(draws.mean(0), exact) < 0.13 * error(draws[0], exact)  # unbiased noise falls to a tenth


@pytest.mark.parametrize("definition", [*OWN[:4], BUILT_IN["nvfp4-quartet2"]], ids=str)
def test_an_lstm_is_the_same_with_and_without_the_kernels(definition, request):
    def results():
        torch.manual_seed(0)
        wrap(layer := nn.LSTM(20, 18), "mine", modes={"mine": definition})
        outputs = layer(torch.randn(3, 4, 20))[0]
        gradients = torch.autograd.grad(outputs, list(layer.parameters()), torch.randn(3, 4, 18))
        return [each.detach().double().numpy() for each in (outputs, *gradients)]

    fused = results()
    request.getfixturevalue("without_kernels")
    assert max(map(error, fused, results())) < 0.02
