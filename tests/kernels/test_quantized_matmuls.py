"""The three matmuls of each quantizing mode, checked against torchao and against a float64 reference in plain loops."""

import copy
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.linalg import hadamard
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from toys import flat, mlp, mse, sgd

from fpharness import wrap
from fpharness.kernels.backends import hardware
from fpharness.numerics import tensors
from fpharness.numerics.modes import MODES
from fpharness.numerics.scaling import ROTATION_SIGNS
from fpharness.precision.diagnostics.probe import Probe
from fpharness.translation.models.layers import LSTM

E4M3, E5M2, E3M2, E2M1 = (
    getattr(ml_dtypes, name) for name in ("float8_e4m3fn", "float8_e5m2", "float6_e3m2fn", "float4_e2m1fn")
)
SPECIFIED = {  # the format of x and W, the format of dy, the scaling group, and whether scales are powers of two
    "fp8": (E4M3, E5M2, "tensor", False),
    "fp8-rowwise": (E4M3, E4M3, "axis", True),
    "fp8-blockwise": (E4M3, E4M3, 128, True),
    "mxfp8": (E4M3, E4M3, 32, True),
    "mxfp6": (E3M2, E3M2, 32, True),
    "mxfp4": (E2M1, E2M1, 32, True),
    "int8": (None, None, "axis", False),
}
ALL = [*SPECIFIED, "nvfp4"]


def rounded(matrix, element, group, power, rows=1):
    """Quantize and dequantize ``matrix``, with scaling groups along the last axis."""
    matrix = matrix.detach().double().numpy()
    largest, result = 127 if element is None else float(ml_dtypes.finfo(element).max), np.zeros_like(matrix)
    size = matrix.shape[1] if isinstance(group, str) else group
    for row in (np.s_[top : top + rows] for top in range(0, len(matrix), rows)):
        for start in range(0, matrix.shape[1], size):
            part = matrix[row, start : start + size]
            if scale := np.abs(matrix if group == "tensor" else part).max() / largest:
                scale = 2 ** np.ceil(np.log2(scale)) if power else scale
                steps = np.rint(part / scale) if element is None else (part / scale).astype(element).astype(float)
                result[row, start : start + size] = scale * steps
    return torch.from_numpy(result)


def rounded_to_nvfp4(matrix, rows=1):
    """Quantize with FP32 scales and quotients, as specified. In float64, some ties would round the other way."""
    matrix = matrix.detach().float().numpy()
    outer, result = np.abs(matrix).max() / 6 / 448 or np.float32(1), np.zeros(matrix.shape)
    for top in range(0, len(matrix), rows):
        for start in range(0, matrix.shape[1], 16):
            part = matrix[place := np.s_[top : top + rows, start : start + 16]]
            scale = outer * np.float32(E4M3(np.clip(np.abs(part).max() / 6 / outer, 2**-6, 448)))
            result[place] = scale * (part / scale).clip(-6, 6).astype(E2M1).astype(float)
    return torch.from_numpy(result)


def hadamard_rotated(matrix):
    """Apply the Hadamard transform along the last axis."""
    rotation = torch.from_numpy(hadamard(16) * ROTATION_SIGNS / 4)
    groups = F.pad(matrix.detach().double(), (0, -matrix.shape[1] % 16)).unflatten(1, (-1, 16))
    return (groups @ rotation.T).flatten(1)


@pytest.fixture
def _to_nearest(monkeypatch):
    """Turn off nvfp4's stochastic rounding, which the reference cannot reproduce and which has its own tests."""
    mode = MODES["nvfp4"]
    monkeypatch.setitem(MODES, "nvfp4", replace(mode, operands=replace(mode.roles, rounding="nearest")))


def reference_matmul(mode, left, right, gradient=False, bias=0, of_weight=False):
    """Return ``left @ right.T`` rounded to BF16. ``right`` is the weight, unless ``of_weight`` says this is dW."""
    mode = mode.split("+")[-1 if gradient else 0]
    if mode in ("amp-bf16", "fp32"):
        dtype = torch.float32 if mode == "fp32" else torch.bfloat16
        return (left.detach().to(dtype).double() @ right.detach().to(dtype).double().T + bias).to(dtype).double()
    if mode == "nvfp4" and of_weight:
        sums = rounded_to_nvfp4(hadamard_rotated(left)) @ rounded_to_nvfp4(hadamard_rotated(right)).T
    elif mode == "nvfp4":
        sums = rounded_to_nvfp4(left) @ rounded_to_nvfp4(right, 16).T
    else:
        forward, backward, *scaling = SPECIFIED[mode]
        rows = 128 if mode == "fp8-blockwise" and not of_weight else 1
        sums = rounded(left, backward if gradient else forward, *scaling) @ rounded(right, forward, *scaling, rows).T
    return (sums + bias).bfloat16().double()


def error(ours, theirs):
    return float((ours.detach().double() - theirs.detach()).norm() / theirs.detach().norm())


def three_matmuls(layer, x, dy):
    y = layer(x.requires_grad_())
    return y, *torch.autograd.grad(y, (x, layer.weight), dy.to(y.dtype))


@pytest.mark.usefixtures("_to_nearest")
@pytest.mark.parametrize("mode", ALL)
@pytest.mark.parametrize("bf16_instructions", [False, True])
def test_a_linear_layer_whose_shapes_are_no_multiple_of_the_group(mode, bf16_instructions, monkeypatch):
    monkeypatch.setitem(hardware.CPU_HALF_INSTRUCTIONS, torch.bfloat16, bf16_instructions)
    layer, x, dy = nn.Linear(45, 37), torch.randn(70, 45) ** 3, (torch.randn(70, 37) ** 3).bfloat16().float()
    w, bias = layer.weight.detach().clone(), layer.bias.detach().bfloat16().double()
    wrap(layer, mode)
    expected = (
        reference_matmul(mode, x, w, bias=bias),
        reference_matmul(mode, dy, w.T, True),
        reference_matmul(mode, dy.T, x.T, True, of_weight=True),
    )
    assert max(map(error, three_matmuls(layer, x, dy), expected)) < 2e-3


@pytest.mark.parametrize("fused", [True, False])
def test_blockwise_fp8_over_several_blocks_of_very_different_sizes(request, fused):
    """The scales are powers of two, so the block boundaries show only if the values span more than E4M3's range."""
    if not fused:
        request.getfixturevalue("without_kernels")

    def uneven(*shape):
        return (
            torch.randn(shape) * 2.0 ** -torch.randint(12, shape) * 64.0 ** -(torch.arange(shape[1]) // 100)
        ).bfloat16()

    layer, x, dy = nn.Linear(300, 140, bias=False), uneven(270, 300).flip(1).float(), uneven(270, 140).float()
    layer.weight.data = w = uneven(140, 300).float() * 2.0 ** -(torch.arange(140)[:, None] // 8)
    wrap(layer, mode := "fp8-blockwise")
    expected = (
        reference_matmul(mode, x, w),
        reference_matmul(mode, dy, w.T, True),
        reference_matmul(mode, dy.T, x.T, True, of_weight=True),
    )
    for ours, theirs in zip(three_matmuls(layer, x, dy), expected, strict=True):
        assert (ours.double() == theirs).float().mean() > 0.99


@pytest.mark.parametrize(("mode", "recipe"), [("fp8", "tensorwise"), ("fp8-rowwise", "rowwise")])
def test_fp8_agrees_with_torchao(mode, recipe):
    ours, x, dy = nn.Linear(48, 32, bias=False), torch.randn(64, 48), torch.randn(64, 32).bfloat16().float()
    config = Float8LinearConfig.from_recipe_name(recipe)
    object.__setattr__(config, "emulate", True)
    theirs = convert_to_float8_training(copy.deepcopy(ours), config=config)
    wrap(ours, mode)
    assert max(map(error, three_matmuls(ours, x, dy), three_matmuls(theirs, x, dy))) < 3e-3


def test_nvfp4_uses_one_rounded_weight_in_both_passes_and_has_unbiased_gradients():
    layer, x, dy = nn.Linear(40, 24, bias=False), torch.randn(50, 40), torch.randn(50, 24)
    exact = three_matmuls(layer, x, dy)
    wrap(layer, "nvfp4")
    seen = layer(torch.eye(40)).detach().T
    draws = [three_matmuls(layer, x, dy) for _ in range(150)]
    d_x, d_w = (torch.stack(part).mean(0) for part in list(zip(*draws, strict=True))[1:])
    assert error(draws[0][1], dy @ seen) > 0.1 and error(d_x, dy @ seen) < 0.03
    assert error(draws[0][2], exact[2]) > 0.15 and error(d_w, exact[2]) < 0.11  # x's rounding does not average out


def reference_lstm(mode, layer, x, d_outputs):
    """Run one layer over x [T, B, I], with the backward pass written out."""
    w_input, w_hidden, *biases = (param.detach() for param in layer.parameters())
    steps, batch, width = len(x), x.shape[1], layer.hidden_size
    from_input = reference_matmul(mode, x.flatten(0, 1), w_input, bias=sum(biases).bfloat16()).view(steps, batch, -1)
    hidden, cells, tape = [torch.zeros(batch, width).double()], [torch.zeros(batch, width).double()], []
    for t in range(steps):
        gates, before = (
            (from_input[t] + reference_matmul(mode, hidden[-1], w_hidden)).requires_grad_(),
            cells[-1].requires_grad_(),
        )
        i, f, g, o = gates.chunk(4, 1)
        cell = f.sigmoid() * before + i.sigmoid() * g.tanh()
        tape.append(((o.sigmoid() * cell.tanh(), cell), (gates, before)))
        hidden.append(tape[-1][0][0].detach().bfloat16().double())
        cells.append(cell.detach())
    d_gates, d_hidden, d_cell = [], 0, torch.zeros_like(cells[0])
    for t in reversed(range(steps)):
        d_step, d_cell = torch.autograd.grad(*tape[t], ((d_outputs[t] + d_hidden).bfloat16().double(), d_cell))
        d_gates.insert(0, d_step.bfloat16())
        d_hidden = reference_matmul(mode, d_gates[0], w_hidden.T, True)
    dy = torch.cat(d_gates)
    d_x = reference_matmul(mode, dy, w_input.T, True).view(x.shape)
    d_weights = (
        reference_matmul(mode, dy.T, rows.T, True, of_weight=True) for rows in (x.flatten(0, 1), torch.cat(hidden[:-1]))
    )
    return torch.stack(hidden[1:]), d_x, *d_weights


@pytest.mark.usefixtures("_to_nearest")
@pytest.mark.parametrize("mode", [*ALL, "amp-bf16+mxfp8", "mxfp8+amp-bf16", "fp8+int8", "int8+fp32"])
@pytest.mark.parametrize("kind", ["torch's", "ours"])
def test_an_lstm_agrees_with_a_plain_loop(mode, kind):
    layer = nn.LSTM(35, 10) if kind == "torch's" else LSTM(35, 10)
    x, d_outputs = torch.randn(5, 9, 35, requires_grad=True), torch.randn(5, 9, 10).bfloat16().float()
    expected = reference_lstm(mode, layer, x, d_outputs)
    wrap(layer, mode)
    outputs = layer(x)[0] if kind == "torch's" else layer(x.transpose(0, 1)).transpose(0, 1)
    found = outputs, *torch.autograd.grad(outputs, (x, layer.weight_ih_l0, layer.weight_hh_l0), d_outputs)
    assert max(map(error, found, expected)) < 5e-3


@pytest.mark.parametrize("packed", [False, True])
def test_stacked_and_bidirectional_lstms_match_torch(packed):
    layer, x = nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True), torch.randn(3, 5, 6)
    state = torch.randn(4, 3, 8), torch.randn(4, 3, 8)

    def results():
        outputs, finals = layer(pack_padded_sequence(x, [2, 5, 3], True, False) if packed else x, state)
        parts = (pad_packed_sequence(outputs)[0] if packed else outputs, *finals)
        return *parts, flat(torch.autograd.grad(sum(part.sum() for part in parts), list(layer.parameters())))

    expected = results()
    wrap(layer, "int8")
    assert max(map(error, results(), expected)) < 0.03


@pytest.mark.parametrize("mode", ["fp8", "mxfp4"])
def test_values_in_the_padding_change_no_scale(mode):
    wrap(layer := LSTM(4, 4), mode)
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False] * 3, [False, True, True]])
    found = []
    for junk in (0, 1000):
        outputs = layer(x.masked_fill(padding[:, :, None], junk), padding)[~padding]
        found.append(flat([outputs, *torch.autograd.grad(outputs.sum(), list(layer.parameters()))]))
    assert torch.equal(*found)


@pytest.mark.parametrize("mode", ALL)
def test_in_inference_no_row_depends_on_its_batch(mode):
    wrap(model := mlp().eval(), mode)
    x = torch.randn(3, 4) * torch.tensor([[1], [1e3], [1e-3]])
    with torch.no_grad():
        assert torch.equal(model(x), torch.cat([model(row[None]) for row in x]))


@pytest.mark.parametrize("mode", ALL)
def test_an_infinite_gradient_is_skipped_and_no_loss_is_scaled(mode):
    wrapper = wrap(model := mlp(), mode)
    (loss := mse(model)).register_hook(lambda gradient: gradient * torch.inf)
    result = wrapper.step(loss, sgd(wrapper))
    assert (result.reason, result.loss_scale) == ("gradient", 1) and "0.weight" in result.parameters


def test_stochastic_rounding_resumes_exactly_and_leaves_torchs_generator_alone():
    first, second = wrap(mlp(), "nvfp4"), wrap(mlp(1), "nvfp4")
    before = torch.get_rng_state()
    first.step(mse(first.model), sgd(first, 0.1))
    second.model.load_state_dict(first.model.state_dict())
    second.load_state_dict(first.state_dict())
    norms = [[each.step(mse(each.model), sgd(each, 0)).grad_norm for _ in range(2)] for each in (first, second)]
    assert norms[0] == norms[1] and norms[0][0] != norms[0][1] and torch.equal(before, torch.get_rng_state())


class WrittenOut(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.weight, self.call = nn.Parameter(torch.randn(4, 4)), call

    def forward(self, x):
        return self.call(x, self.weight)


def test_every_matmul_is_quantized_or_gets_a_warning(caplog):
    model = nn.Sequential(
        WrittenOut(lambda x, w: x @ w.T),
        WrittenOut(lambda x, w: torch.addmm(torch.ones(4), x, w)),
        WrittenOut(lambda x, w: torch.einsum("bi,io,bo->bo", x, w, x)),
        nn.GRUCell(4, 4),
        nn.TransformerEncoderLayer(4, 1, 4),
        nn.LSTMCell(4, 4),
    )
    wrap(model, "mxfp8")
    with (probe := Probe()).watching(model):
        model(torch.randn(3, 4))
        model(torch.randn(3, 4))
    types = {name: layer.dtype for name, layer in probe.layers().items()}
    assert [types[name] for name in ("0", "1", "2", "3", "4.self_attn", "5")] == [
        *("mxfp8", "mxfp8", "bfloat16", "bfloat16", "mxfp8", "mxfp8")
    ]
    assert [message.split(" run in BF16")[0] for message in caplog.messages] == [f"The matmuls of {n}" for n in "32"]


def test_the_probe_counts_what_saturates_and_what_is_flushed():
    model = nn.Sequential(nn.Linear(4, 1, bias=False))
    wrap(model, "mxfp4-ocp")
    with (probe := Probe()).watching(model), torch.no_grad():
        model(torch.tensor([[7, 2, 0.1, 0]]))  # the scale is 1, so these become 6, 2, 0 and 0
    found = probe.layers()["0"].rounding["inputs"]
    assert (found.saturated, found.flushed, found.error) == pytest.approx((0.25, 0.25, (1.01 / 53.01) ** 0.5))


@pytest.mark.parametrize("mode", ["fp8", "mxfp4", "amp-bf16+fp8"])
def test_a_quantized_model_compiles_to_one_graph(mode):
    torch.compiler.reset()
    wrap(model := mlp(), mode)
    x, found = torch.randn(5, 4), []
    for call in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        found.append(flat([outputs := call(x), *torch.autograd.grad(outputs.sum(), list(model.parameters()))]))
    assert torch.equal(*found)


@pytest.mark.parametrize("size", [1e-22, 1.0, 1e17])
def test_fp8_on_torchs_bf16_matmul_is_rounded_once_at_any_magnitude(without_kernels, monkeypatch, size):
    monkeypatch.setitem(hardware.CPU_HALF_INSTRUCTIONS, torch.bfloat16, True)
    layer, x, dy = nn.Linear(45, 37), torch.randn(70, 45) * size, torch.randn(70, 37).bfloat16().float()
    layer.weight.data = w = torch.randn(37, 45) * size**0.7
    layer.bias.data = bias = (torch.randn(37) * size**1.7).bfloat16().float()
    wrap(layer, "fp8")
    expected = (
        reference_matmul("fp8", x, w, bias=bias),
        reference_matmul("fp8", dy, w.T, True),
        reference_matmul("fp8", dy.T, x.T, True),
    )
    for ours, theirs in zip(three_matmuls(layer, x, dy), expected, strict=True):
        assert (ours.double() == theirs).float().mean() > 0.99


@pytest.mark.parametrize("mode", ALL)
def test_rounding_a_few_rows_at_a_time_changes_nothing(without_kernels, monkeypatch, mode):
    def work():
        torch.manual_seed(0)
        wrap(model := nn.Sequential(nn.Linear(45, 37)), mode)
        with (probe := Probe()).watching(model):
            (y := model(x := torch.randn(300, 45, requires_grad=True))).backward(torch.randn(300, 37))
        return flat([y, x.grad, model[0].weight.grad]).tolist(), probe.layers()["0"].rounding

    whole = work()
    monkeypatch.setattr(tensors, "_CACHED_VALUES", 100)
    assert work() == whole
