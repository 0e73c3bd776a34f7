"""Rounding and scaling, against ml_dtypes and torchao."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

from fpharness.numerics.formats import E2M1, E4M3, E5M2, INT8, find_format
from fpharness.numerics.modes import MODES
from fpharness.numerics.rounding import RoundingGenerator, round_in_place, round_to, uniform_noise
from fpharness.numerics.scaling import Quantizer, rotate, scaled

ELEMENTS = {
    E4M3: ml_dtypes.float8_e4m3fn,
    E5M2: ml_dtypes.float8_e5m2,
    find_format("e3m2"): ml_dtypes.float6_e3m2fn,
    find_format("e2m3"): ml_dtypes.float6_e2m3fn,
    E2M1: ml_dtypes.float4_e2m1fn,
}
QUANTIZED = {name: mode.operands for name, mode in MODES.items() if mode.operands}
every_mode = pytest.mark.parametrize("roles", QUANTIZED.values(), ids=QUANTIZED)


def fake_quantize(values, element, scaling, axis):
    return scaled(values, Quantizer(element, scaling, axis=axis)).values()


def spread(*shape):
    return torch.randn(shape) * 2.0 ** torch.randint(-6, 6, shape)


@pytest.mark.parametrize("element", [*ELEMENTS, INT8], ids=lambda element: element.name)
def test_rounding_of_every_value_tie_and_overflow(element):
    if element is INT8:
        exact, oracle = np.arange(128, dtype=np.float32), np.rint
    else:
        codes = np.arange(2 ** (ml_dtypes.finfo(ELEMENTS[element]).bits - 1), dtype=np.uint8)
        exact = codes.view(ELEMENTS[element]).astype(np.float32)
        exact, oracle = exact[np.isfinite(exact)], lambda values: values.astype(ELEMENTS[element]).astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e-30]], dtype=np.float32)
    values = np.concatenate([values, -values])
    assert round_to(torch.from_numpy(values), element).float().tolist() == oracle(values).tolist()
    beyond = torch.tensor([exact.max() * 1.01, -3e38, torch.inf])
    assert round_to(beyond, element).tolist() == [exact.max(), -exact.max(), torch.inf]


@pytest.mark.parametrize(
    ("name", "dtype"), [("mxfp8", torch.float8_e4m3fn), ("mxfp6", "fp6_e3m2"), ("mxfp4", torch.float4_e2m1fn_x2)]
)
@pytest.mark.parametrize(("suffix", "rule"), [("", ScaleCalculationMode.RCEIL), ("-ocp", ScaleCalculationMode.FLOOR)])
def test_microscaling_matches_torchao_exactly(name, dtype, suffix, rule):
    values, roles = spread(24, 96), QUANTIZED[name + suffix]
    expected = MXTensor.to_mx(values, dtype, 32, rule).dequantize(torch.float32)
    assert torch.equal(fake_quantize(values, roles.inputs, roles.scaling, 1), expected)
    assert torch.equal(fake_quantize(values.T, roles.inputs, roles.scaling, 0), expected.T)


def test_nvfp4_matches_torchao():
    values = spread(24, 96)
    theirs = NVFP4Tensor.to_nvfp4(values, per_tensor_scale=per_tensor_amax_to_scale(values.abs().max()))
    torch.testing.assert_close(
        fake_quantize(values, E2M1, QUANTIZED["nvfp4"].scaling, 1), theirs.dequantize(torch.float32)
    )


@every_mode
@pytest.mark.parametrize("fault", [torch.inf, -torch.inf, torch.nan])
def test_saturation_hides_no_overflow(roles, fault):
    values = spread(5, 40)
    values[2, 35] = fault
    assert not fake_quantize(values, roles.gradients, roles.scaling, 1)[2, 35].isfinite()


@every_mode
@pytest.mark.parametrize("size", [0, 1e-44])
def test_a_group_of_zeros_stays_zero(roles, size):
    values = torch.full((3, 40), float(size))
    assert fake_quantize(values, roles.inputs, roles.scaling, 1).abs().max() <= size
    values[0] = 1
    assert fake_quantize(values, roles.inputs, roles.scaling, 1)[1:].abs().max() <= size


@pytest.mark.parametrize("value", [0.1, -0.7, 2.2, 5.9])
def test_stochastic_rounding_is_unbiased_and_picks_a_neighbour(value):
    rounded = round_in_place(torch.full((200_000,), value), E2M1, partial(uniform_noise, RoundingGenerator().key()))
    low, high = rounded.unique().tolist()
    assert low < value < high and high - low == (0.5 if abs(value) < 2 else 1 if value < 4 else 2)
    assert rounded.double().mean().item() == pytest.approx(value, abs=0.004 * (high - low))


def test_the_rotation_preserves_a_matmul_and_spreads_an_outlier():
    left, right, signs = torch.randn(21, 3), torch.randn(21, 4), torch.randn(16).sign()
    torch.testing.assert_close(rotate(left, signs).T @ rotate(right, signs), left.T @ right)
    assert rotate(torch.eye(16), signs).abs().unique().tolist() == [0.25]
