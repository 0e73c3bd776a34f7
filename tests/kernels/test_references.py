"""Each fused kernel agrees with its reference, on shapes that end partway through a vector, a tile and a block."""

import logging
import os
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
from guard_pages import guarded
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from fpharness import Adam, wrap
from fpharness.kernels.context import Context, context_with
from fpharness.kernels.cpu import availability, gemm
from fpharness.kernels.cpu.jit.target import CPU_FEATURES, LANES
from fpharness.kernels.dispatch.computing import computing_in
from fpharness.kernels.ops.cross_entropy import loss_terms
from fpharness.kernels.ops.dropout import _draws_as_torch_does, dropout
from fpharness.kernels.ops.kv_cache import KVCache
from fpharness.kernels.ops.lstm import lstm_stack
from fpharness.kernels.ops.multi_head_attention import multi_head_attention
from fpharness.kernels.ops.norm import layer_norm
from fpharness.kernels.ops.r_drop import r_drop_terms
from fpharness.kernels.ops.top_k import top_k_tokens
from fpharness.kernels.quantization import quantized, rotated
from fpharness.numerics.modes import MODES
from fpharness.optim.adam_state import full_moments
from fpharness.precision.diagnostics.probe import Probe
from fpharness.translation.models.layers import Linear

pytestmark = pytest.mark.skipif(not availability.available(), reason="the fused kernels are off on this machine")
TOLERANCES = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
in_each_type = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture
def both(monkeypatch):
    """Run ``work`` with the kernels and without them, and return both results. The named kernels must run."""

    def run(work, *kernels):
        torch.manual_seed(0)
        with guarded() as ran:
            fused = work()
        assert kernels and ran >= set(kernels)
        with monkeypatch.context() as patch, guarded() as ran:
            patch.setattr(availability, "available", lambda: False)
            torch.manual_seed(0)
            plain = work()
        assert not ran
        return fused, plain

    return run


def with_gradients(function, *shapes, dtype):
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    outputs = function(*inputs)
    return outputs, *torch.autograd.grad(outputs, inputs, torch.randn(outputs.shape).to(outputs.dtype))


def assert_near(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape and ours.dtype == theirs.dtype
        assert (ours.double() - theirs.double()).norm() <= tolerance * theirs.double().norm() + 1e-6


def instruction_types():
    names = {torch.bfloat16: "avx512_bf16", torch.int8: "avx512_vnni"}
    return [torch.float32, *(dtype for dtype, name in names.items() if CPU_FEATURES.get(name))]


@pytest.mark.parametrize("dtype", instruction_types(), ids=str)
def test_matmul_of_small_integers_is_exact_in_every_layout(dtype):
    for height, width, depth in [(1, 1, 1), (7, 65, 33), (50, 300, 2100), (5, 3, 4099)]:
        left, right = torch.randint(-9, 10, (height, depth)), torch.randint(-9, 10, (depth, width))
        expected = (left.double() @ right.double()).float()
        for first, second in product(*((x.to(dtype), x.to(dtype).T.contiguous().T) for x in (left, right))):
            assert torch.equal(gemm.matmul(first, second, dtype, torch.float32), expected)
        assert torch.equal(gemm.matmul(left.to(dtype), gemm.pack(second, dtype), dtype, torch.float32), expected)


def test_matmul_applies_scales_and_bias_and_rounds_once():
    left, right = torch.randint(-9, 10, (9, 1100)).half(), torch.randint(-9, 10, (1100, 70)).half()
    rows, columns, bias = 2.0 ** torch.arange(9)[:, None], 0.5 ** (torch.arange(70) % 4), torch.arange(70.0)
    exact = left.float() @ right.float()
    found = gemm.matmul(left, right, torch.float32, torch.float16, bias, rows, columns)
    assert found.isinf().any() and torch.equal(found, (exact * rows * columns + bias).half())
    assert torch.equal(gemm.matmul(left, right, torch.float32, torch.ones(9, 70)), exact + 1)


def test_no_result_depends_on_the_number_of_threads():
    wrap(layer := nn.LSTM(40, 96), "bf16")
    inputs, found = torch.randn(9, 90, 40), []
    try:
        for threads in (3, 1):
            torch.set_num_threads(threads)
            found.append([outputs := layer(inputs)[0], *torch.autograd.grad(outputs.sum(), [*layer.parameters()])])
    finally:
        torch.set_num_threads(1)
    assert all(map(torch.equal, *found))


@in_each_type
def test_dropout_draws_the_same_mask(both, dtype):
    found, expected = both(lambda: with_gradients(partial(dropout, p=0.3), (37, 59), dtype=dtype), "dropout._drop")
    assert all(torch.equal(ours == 0, theirs == 0) for ours, theirs in zip(found, expected, strict=True))
    assert_near(found, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
def test_clipping_a_large_embedding_gradient(both, mode):
    def work():
        wrapper = wrap(table := nn.Embedding(300, 59), mode, grad_clip=0.5, loss_scale=8)
        loss = (table(torch.randint(40, (7, 90))) * torch.randn(7, 90, 59)).sum()
        result = wrapper.step(loss, torch.optim.SGD(wrapper.parameters(), 100))
        return torch.tensor(result.grad_norm), *wrapper.parameters()

    assert_near(*both(work, "gradient_norm._squares"), 2e-6)


@in_each_type
def test_cross_entropy(both, dtype):
    def loss(*operands):
        return torch.stack(loss_terms(*operands, torch.arange(13) * 2))

    work = partial(with_gradients, loss, (13, 7), (37, 7), (37,), dtype=dtype)
    assert_near(*both(work, "softmax._statistics", "softmax._gradient"), TOLERANCES[dtype])


@in_each_type
def test_r_drop_loss(both, dtype):
    def loss(logits):
        return torch.stack(r_drop_terms(logits * 3, torch.tensor([0, 36, 17]).repeat(2)))

    work = partial(with_gradients, loss, (6, 37), dtype=dtype)
    assert_near(*both(work, "r_drop._divergences", "r_drop._gradient"), TOLERANCES[dtype])


@in_each_type
def test_layer_norm(both, dtype):
    def work():
        mode = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}[dtype]
        with computing_in(MODES[mode], torch.device("cpu")):
            return with_gradients(partial(layer_norm, eps=1e-5), (3, 70, 21), (21,), (21,), dtype=dtype)

    assert_near(*both(work, "norm._forward", "norm._backward"), 3 * TOLERANCES[dtype])


@in_each_type
@pytest.mark.parametrize(
    ("length", "span", "causal"), [(1, 1, False), (19, 19, True), (9, 35, False), (128, 128, True)]
)
def test_attention(both, dtype, length, span, causal):
    padding = None if causal else torch.arange(span) > torch.tensor([[span], [span // 2]])
    attend = partial(multi_head_attention, heads=3, padding=padding, causal=causal)
    shapes = [(2, count, 3 * 17) for count in (length, span, span)]
    assert_near(*both(lambda: with_gradients(attend, *shapes, dtype=dtype), "attention._attend"), 2 * TOLERANCES[dtype])


@torch.no_grad()
def test_attention_over_the_kv_cache(both):
    def work():
        cache, cache_indices, outputs = KVCache(), torch.empty(2, 3, 0, dtype=torch.long), []
        for _ in range(20):
            rows = cache.count + torch.arange(6).view(2, 3, 1)
            cache_indices = torch.cat([cache_indices[:, torch.randint(3, (3,))], rows], 2)
            outputs.append(cache.attend(*torch.randn(3, 2, 3, 34), 2, cache_indices))
        return outputs

    assert_near(*both(work, "search._attend"), 2e-6)


@pytest.mark.parametrize("mode", ["fp32", "fp16", "amp-bf16", "fp8", "mxfp4", "nvfp4", "int8"])
@torch.no_grad()
def test_a_prepacked_layer_gives_the_same_bits(monkeypatch, mode):
    monkeypatch.setattr("fpharness.kernels.backends.hardware.CPU_IS_AMD", True)  # on Intel, torch takes some matmuls
    wrapper, prepacked = wrap(model := nn.Sequential(Linear(2100, 70), Linear(70, 2300, bias=False)).eval(), mode), {}
    with wrapper.compute():
        for inputs in (torch.randn(2, 5, 2100), torch.randn(2100, 9).T):
            expected = model[1](model[0](inputs))
            with context_with(prepacked_layers=prepacked):
                assert torch.equal(model[1](model[0](inputs)), expected)
    assert len(prepacked) == 2 and all(layer for layer, _ in prepacked.values())


def test_top_k_tokens(both):
    banned = torch.arange(333) % 3 == 0
    (found, ids), (expected, expected_ids) = both(lambda: top_k_tokens(torch.randn(9, 337), banned, 5), "search._top_k")
    assert torch.equal(ids, expected_ids) and torch.allclose(found, expected)


@pytest.mark.parametrize("mode", ["fp32", "fp16", "bf16", "fp8", "mxfp4", "nvfp4", "int8"])
def test_an_lstm_of_uneven_sentences_in_both_directions(both, monkeypatch, mode):
    if mode == "fp32":  # fp32 intercepts nothing, so send torch's LSTM to ours by hand
        monkeypatch.setattr(torch._VF, "lstm", lambda *args: lstm_stack(args, MODES[mode]))

    def work():
        wrap(layer := nn.LSTM(5, 19, bidirectional=True), mode)
        inputs = torch.randn(6, 3, 5, requires_grad=True)
        outputs, state = layer(pack_padded_sequence(inputs, [6, 4, 1]), tuple(torch.randn(2, 2, 3, 19)))
        total = sum((part * torch.randn(part.shape)).sum() for part in (outputs.data, *state))
        return outputs.data, *state, *torch.autograd.grad(total, [inputs, *layer.parameters()])

    assert_near(
        *both(work, "recurrence._forward", "recurrence._backward"), {"fp32": 2e-6, "fp16": 1e-3}.get(mode, 1e-2)
    )


@pytest.mark.parametrize("name", [name for name, mode in MODES.items() if mode.operands and name != "nvfp4-quartet2"])
def test_quantization_gives_the_same_bits(both, name):
    values = torch.randn(37, 70) ** 5
    values[3], values[:, 40] = 0, 1e-40
    for role, axis in product(("weights", "gradients"), (0, 1)):
        work = partial(quantized, values, MODES[name], role, axis)
        by_columns = MODES[name].roles.scaling.group == "axis" and not axis
        kernel = "quantization._quantize_columns" if by_columns else "quantization._quantize"
        assert torch.equal(*both(lambda work=work: work(Context()).values(), kernel))


def test_an_lstms_quantization_statistics_cover_every_step(both):
    def work():
        wrap(model := nn.Sequential(nn.LSTM(5, 19, bidirectional=True)), "mxfp4")
        with (probe := Probe()).watching(model):
            model(pack_padded_sequence(torch.randn(6, 3, 5), [6, 4, 1]))[0].data.square().sum().backward()
        return torch.tensor([[role.flushed, role.error] for role in probe.layers()["0"].rounding.values()])

    torch.testing.assert_close(*both(work, "recurrence._forward", "recurrence._backward"), rtol=1e-3, atol=0)


def test_hadamard_rotation(both):
    assert torch.equal(*both(lambda: rotated(torch.randn(37, 21)), "quantization._rotate"))


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_no_kernel_hides_a_value_that_is_not_finite(bad):
    values, ones = torch.randn(2, 3, 20), torch.ones(20)
    values[1, 2, 19], rows = bad, values.view(6, 20)
    results = [
        layer_norm(values, ones, ones, 1e-5),
        multi_head_attention(values, values, values, 2),
        top_k_tokens(rows, ones == 0, 2)[0],
        *r_drop_terms(rows, torch.zeros(6, dtype=torch.long)),
        *loss_terms(rows, torch.ones(3, 20), None, torch.zeros(6, dtype=torch.long)),
        *(quantized(rows, MODES[name], "inputs", 1, Context()).values() for name in ("int8", "mxfp4", "nvfp4")),
    ]
    assert not any(result.isfinite().all() for result in results)


def test_falling_back_to_torch_warns_once_unless_it_was_requested(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    try:
        with caplog.at_level(logging.WARNING):
            for switch in ("torch", ""):
                monkeypatch.setenv(availability.SWITCH, switch)
                availability.available.cache_clear()
                assert not any(availability.fusable(torch.ones(1)) for _ in range(2))
    finally:
        availability.available.cache_clear()
    assert len(caplog.messages) == 1 and "pip install llvmlite" in caplog.text


@pytest.mark.skipif(LANES == 8, reason="this CPU has run them with AVX2 already")
def test_all_of_these_and_the_properties_hold_with_avx2():
    files = __file__, Path(__file__).with_name("test_properties.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    done = subprocess.run(command, env=os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}, capture_output=True, text=True)
    assert done.returncode == 0 and "with AVX2 already" in done.stdout, done.stdout[-3000:]


@pytest.mark.parametrize(
    ("dtype", "size", "options"),
    [
        (torch.float32, 1, {"weight_decay": 0.1, "eps_inside_sqrt": True}),
        (torch.float16, 131, {"half_moments": True}),
        (torch.bfloat16, 4097, {"moments": "int8", "weight_decay": 0.1, "decoupled_weight_decay": True}),
        (torch.float32, 8255, {"moments": "int4", "bias_correction": False}),
    ],
)
def test_adam(both, dtype, size, options):
    def work():
        optimizer = Adam([param := nn.Parameter(torch.randn(size).to(dtype))], lr=0.01, **options)
        for _ in range(3):
            param.grad = (torch.randn(size) * torch.logspace(-4, 0, size)[torch.randperm(size)]).to(dtype)
            optimizer.step()
        return param.detach().float(), *full_moments(optimizer.state[param])

    for fused, plain in zip(*both(work, "adam._adam"), strict=True):  # the last bit can flip a rounding
        assert torch.isclose(fused, plain, rtol=1e-4, atol=0).float().mean() > 0.98
        assert (fused - plain).norm() <= 1e-3 * plain.norm()


@in_each_type
@pytest.mark.parametrize("before", [0, 1, 623, 624])
@pytest.mark.parametrize("size", [8192, 8193, 312 * 30, 312 * 30 + 1])
def test_torchs_own_dropout_keeps_its_masks_and_its_generator(both, dtype, before, size):
    if not _draws_as_torch_does():
        pytest.skip("this build of torch draws its masks differently, so our kernel is not used")

    def work():
        torch.rand(before)  # each value uses up one word of the generator
        values = torch.linspace(-1, 1, size).to(dtype).requires_grad_()
        with computing_in(MODES["bf16"], values.device):
            dropped = nn.Dropout(0.1)(nn.functional.dropout(values, 0.55))
        return dropped, *torch.autograd.grad(dropped.sum(), values), torch.get_rng_state()

    torch.testing.assert_close(*both(work, "twister._draw"), rtol=0, atol=0)
