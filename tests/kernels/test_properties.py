"""Property tests of every kernel on empty, odd-sized and strided tensors, between guard pages that catch overruns.

Where torch has the same function, the outputs and derivatives are compared with torch's in FP64.
"""

import math
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from guard_pages import fenced, guarded, guarded_when_bound
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fpharness.kernels.backends import hardware
from fpharness.kernels.context import Context, context_with
from fpharness.kernels.cpu import availability, gemm, gradient_norm
from fpharness.kernels.dispatch.computing import computing_in
from fpharness.kernels.matmul import column_sums, linear
from fpharness.kernels.ops.cross_entropy import loss_terms
from fpharness.kernels.ops.dropout import dropout
from fpharness.kernels.ops.embedding import look_up
from fpharness.kernels.ops.gnmt_attention import attend
from fpharness.kernels.ops.kv_cache import KVCache
from fpharness.kernels.ops.linear import linear_layer
from fpharness.kernels.ops.lstm import lstm_step
from fpharness.kernels.ops.lstm_layer import lstm_layer
from fpharness.kernels.ops.multi_head_attention import multi_head_attention
from fpharness.kernels.ops.norm import layer_norm
from fpharness.kernels.ops.r_drop import r_drop_terms
from fpharness.kernels.ops.top_k import top_k_tokens
from fpharness.kernels.quantization import quantized, rotated
from fpharness.numerics.modes import MODES
from fpharness.numerics.rounding import RoundingGenerator

pytestmark = pytest.mark.skipif(not availability.available(), reason="the fused kernels are off on this machine")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
PLAIN_MODES = {torch.float32: MODES["fp32"], torch.float16: MODES["fp16"], torch.bfloat16: MODES["bf16"]}
QUANTIZED_MODES = [name for name, mode in MODES.items() if mode.operands and mode.roles.rounding != "eden"]  # no kernel
NO_KERNEL = set()


def _with_gaps(values, step):
    """Return a strided copy. Its gaps hold NaN or 99, so a kernel that reads them gives a wrong result."""
    room = values.new_full(
        (*values.shape[:-1], step * values.shape[-1] + 3), math.nan if values.is_floating_point() else 99
    )
    return room[..., 3::step].copy_(values)


LAYOUTS = {
    "contiguous": lambda values: values,
    "transposed": lambda values: values.transpose(0, -1).contiguous().transpose(0, -1),
    "rows apart": partial(_with_gaps, step=1),
    "values apart": partial(_with_gaps, step=2),
    "expanded": lambda values: values[:1].expand(values.shape),
    "negative view": lambda values: torch._neg_view(-values),
    "zero tensor": lambda values: torch._efficientzerotensor(values.shape, dtype=values.dtype),
}
layouts = st.sampled_from(list(LAYOUTS))
types = st.sampled_from(list(TOLERANCES))


def sizes(most, least=0):
    """Draw sizes that are mostly next to the edge of a vector, a tile or a block."""
    edges = [0, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 47, 49, 63, 65, 127, 128, 129, 257, 513, 1025, 2100, 4099]
    return st.sampled_from([size for size in edges if least <= size <= most])


def for_examples(count, /, **strategies):
    """Apply Hypothesis without shrinking, because each shrinking step could compile a kernel."""
    return lambda test: settings(max_examples=count, phases=[Phase.generate])(given(data=st.data(), **strategies)(test))


def laid_out(data, values):
    return LAYOUTS[data.draw(layouts)](values) if values.dim() and values.numel() else values


def tensors(data, dtype, *shapes):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    return [laid_out(data, torch.randn(shape).to(dtype)) for shape in shapes]


def leaf(values):
    """Return a leaf that requires grad. A zero tensor is copied, since torch accepts one only as a gradient."""
    return (values.clone() if values._is_zerotensor() else values).detach().requires_grad_()


def exact(values):
    return values.detach().clone().double()


def assert_near(found, expected, tolerance):
    """Allow an absolute error too, because sums of values near one can cancel to almost zero."""
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (exact(ours) - exact(theirs)).norm() <= tolerance * (exact(theirs).norm() + theirs.numel() ** 0.5)


@contextmanager
def running(kernels, *operands):
    """Run a block between guard pages, and check that these kernels ran, unless an operand is empty."""
    with guarded() as ran, patch.object(hardware, "CPU_IS_AMD", True):  # on Intel, torch takes some matmuls
        yield
    assert ran >= kernels or not all(operand.numel() for operand in operands)


def without_kernels():
    return patch.object(availability, "available", lambda: False)


def derivatives(outputs, inputs, grad_outputs, directions):
    """Return the plain, batched and differentiable gradients, and the second derivatives along ``directions``."""
    grad = partial(torch.autograd.grad, retain_graph=True, allow_unused=True)
    grad_outputs = [each.detach().requires_grad_() for each in grad_outputs]
    pairs = [torch.stack([each, each * -2]).detach() for each in grad_outputs]
    first = grad(outputs, inputs, grad_outputs, create_graph=True)
    second = grad(first, [*inputs, *grad_outputs], directions, materialize_grads=True)
    return *grad(outputs, inputs, grad_outputs), *grad(outputs, inputs, pairs, is_grads_batched=True), *first, *second


def assert_agree(data, function, reference, inputs, kernels, tolerance=None):
    """Compare the outputs, and the first and second derivatives, of two functions that return tuples."""
    dtype = inputs[0].dtype
    ours = [leaf(each) for each in inputs]
    theirs = [exact(each).requires_grad_() for each in inputs]
    directions = [torch.randn(each.shape).to(dtype) for each in inputs]
    with running(kernels, *inputs):
        with computing_in(PLAIN_MODES[dtype], torch.device("cpu")):
            outputs = function(*ours)
        grad_outputs = [tensors(data, each.dtype, each.shape)[0] for each in outputs]
        found = *outputs, *derivatives(outputs, ours, grad_outputs, directions)
    outputs = reference(*theirs)
    expected = *outputs, *derivatives(outputs, theirs, [*map(exact, grad_outputs)], [*map(exact, directions)])
    assert_near(found, expected, tolerance or TOLERANCES[dtype])


def in_a_tuple(function, **options):
    return lambda *arguments: (function(*arguments, **options),)


def instruction_types():
    names = {torch.bfloat16: "avx512_bf16", torch.int8: "avx512_vnni"}
    return [torch.float32, *(dtype for dtype, name in names.items() if hardware.CPU_FEATURES.get(name))]


def integers(data, dtype, *shapes):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    return [laid_out(data, torch.randint(-9, 10, shape).to(dtype)) for shape in shapes]


@pytest.mark.parametrize("dtype", instruction_types(), ids=str)
@for_examples(25, height=sizes(65, 1), width=sizes(257, 1), depth=sizes(2100, 1))
def test_matmul_of_small_integers_is_exact(data, dtype, height, width, depth):
    left, right = integers(data, dtype, (height, depth), (depth, width))
    bias, rows, columns = integers(data, torch.float32, (width,), (height, 1), (1, width))
    expected = exact(left) @ exact(right)
    with running({"gemm._pack", "gemm._multiply"}):
        plain = gemm.matmul(left, right, dtype, torch.float32)
        added = gemm.matmul(left, right, dtype, torch.ones(height, width))
        scaled = gemm.matmul(left, gemm.pack(right, dtype), dtype, torch.bfloat16, bias, rows, columns)
    assert torch.equal(plain.double(), expected) and torch.equal(added.double(), expected + 1)
    assert torch.equal(scaled, (expected * exact(rows) * exact(columns) + exact(bias)).float().bfloat16())


@for_examples(15, height=sizes(17, 2), width=sizes(17, 2), depth=sizes(2100, 257))
def test_split_k_matmul_is_exact(data, height, width, depth):
    left, right = (torch.randint(-9, 10, (depth, size)).half() for size in (height, width))
    left, right = (LAYOUTS[data.draw(st.sampled_from(["contiguous", "rows apart"]))](each) for each in (left, right))
    with running({"gemm._multiply_split_k"}):
        assert torch.equal(gemm.matmul(left.T, right, torch.float32, torch.float32), left.T.float() @ right.float())


@for_examples(20, dtype=types, height=sizes(257), width=sizes(129))
def test_the_sums_of_columns_are_exact(data, dtype, height, width):
    (values,) = integers(data, dtype, (height, width))
    with running({"sums._add_up"}, values):
        assert torch.equal(column_sums(values, torch.float32).double(), exact(values).sum(0))


@for_examples(20, dtype=types, size=sizes(4099, 1))
def test_the_norm_of_a_gradient(data, dtype, size):
    values = tensors(data, dtype, (size,))[0].contiguous()
    with running({"gradient_norm._squares"}):
        found = gradient_norm.euclidean_norm(values)
    assert_near([found], [exact(values).norm()], 1e-6)


@for_examples(25, dtype=types, batch=sizes(3), rows=sizes(9), depth=sizes(33), width=sizes(33))
def test_a_linear_layer(data, dtype, batch, rows, depth, width):
    inputs = tensors(data, dtype, (batch, rows, depth), (width, depth), (width,))
    assert_agree(data, in_a_tuple(linear, mode=PLAIN_MODES[dtype]), in_a_tuple(F.linear), inputs, {"sums._add_up"})


@for_examples(25, dtype=types, rows=sizes(129), width=sizes(65))
def test_layer_norm(data, dtype, rows, width):
    def reference(values, weight, bias):
        return (F.layer_norm(values, [width], eps=0.5) * weight + bias,)

    inputs = tensors(data, dtype, (rows, width), (width,), (width,))
    assert_agree(data, in_a_tuple(layer_norm, eps=0.5), reference, inputs, {"norm._forward", "norm._backward"})


@for_examples(30, dtype=types, batch=sizes(2), length=sizes(128), span=sizes(128), size=sizes(33, 1))
def test_attention(data, dtype, batch, length, span, size):
    heads, causal = data.draw(st.integers(1, 3)), data.draw(st.booleans())
    inputs = tensors(data, dtype, *((batch, count, heads * size) for count in (length, span, span)))
    padding = None if causal else data.draw(st.sampled_from([0.3, 1])) > torch.rand(span, batch).T

    def reference(*operands):
        operands = (operand.unflatten(2, (heads, size)).transpose(1, 2) for operand in operands)
        with sdpa_kernel(SDPBackend.MATH):
            mixed = F.scaled_dot_product_attention(*operands, None if causal else ~padding[:, None, None], 0, causal)
        return (mixed.transpose(1, 2).flatten(2),)

    function = in_a_tuple(multi_head_attention, heads=heads, padding=padding, causal=causal)
    assert_agree(data, function, reference, inputs, {"attention._attend"})


@for_examples(30, batch=sizes(3, 1), length=sizes(128, 1), span=sizes(128, 1), size=sizes(33, 1))
def test_torchs_attention_with_its_own_dropout_mask(data, batch, length, span, size):
    dtype = data.draw(st.sampled_from([torch.float16, torch.bfloat16]))  # FP32 is left to torch
    heads, masking = data.draw(st.integers(1, 3)), data.draw(st.sampled_from(["none", "causal", "bool", "bias"]))
    inputs = tensors(data, dtype, *((batch, heads, count, size) for count in (length, span, span)))
    hidden = data.draw(st.sampled_from([0.3, 1])) > torch.rand(batch, 1, 1, span)
    inputs += tensors(data, dtype, (heads, length, span)) if masking == "bias" else []
    options = {"dropout_p": 0.2, "is_causal": masking == "causal", "scale": data.draw(st.sampled_from([None, 0.3]))}

    def function(queries, keys, values, bias=None):
        torch.manual_seed(0)
        mask = ~hidden if masking == "bool" else bias if bias is None else bias.masked_fill(hidden, -math.inf)
        return (F.scaled_dot_product_attention(queries, keys, values, mask, **options),)

    assert_agree(data, function, function, inputs, {"attention._attend"})


@for_examples(20, batch=sizes(3), length=sizes(7), span=sizes(9), width=sizes(17, 1))
def test_additive_attention(data, batch, length, span, width):
    def function(queries, keys, values, *additive):
        return attend(queries, keys, values, torch.zeros(batch, span, dtype=torch.bool), additive)

    def reference(queries, keys, values, v, gain, bias):
        weights = (gain * (queries[:, :, None] + keys[:, None] + bias).tanh() @ (v / v.norm())).softmax(2)
        return weights @ values, weights

    sequences = tensors(data, torch.float32, *((batch, count, width) for count in (length, span, span)))
    assert_agree(
        data, function, reference, [*sequences, torch.rand(width) + 1, *map(torch.randn, [(), width])], NO_KERNEL
    )


def cross_entropies(logits, labels):
    return tuple(F.cross_entropy(logits, labels, reduction="sum", label_smoothing=share) for share in (0.0, 1.0))


@for_examples(25, dtype=types, rows=sizes(17), depth=sizes(7), vocabulary=sizes(65, 1))
def test_cross_entropy(data, dtype, rows, depth, vocabulary):
    inputs = tensors(data, dtype, (rows, depth), (vocabulary, depth), (vocabulary,))
    labels = laid_out(data, torch.randint(vocabulary, (rows,)))
    function = partial(loss_terms, labels=labels)
    kernels = {"softmax._statistics", "softmax._gradient"}
    assert_agree(
        data, function, lambda *operands: cross_entropies(F.linear(*operands), labels.clone()), inputs, kernels
    )


@pytest.mark.parametrize("fused", [True, False])
@for_examples(20, dtype=types, pairs=sizes(9), vocabulary=sizes(65, 1))
def test_r_drop_loss(data, fused, dtype, pairs, vocabulary):
    def reference(logits):
        p, q = logits.log_softmax(1).tensor_split(2)
        both_ways = sum(F.kl_div(a, b, reduction="sum", log_target=True) for a, b in ((p, q), (q, p)))
        return *cross_entropies(logits, labels.clone()), both_ways / 2

    inputs = tensors(data, dtype, (2 * pairs, vocabulary))
    labels = laid_out(data, torch.randint(vocabulary, (2 * pairs,)))
    kernels = {"r_drop._divergences", "r_drop._gradient"} if fused else NO_KERNEL
    with patch.object(availability, "available", lambda: fused):
        assert_agree(data, partial(r_drop_terms, labels=labels), reference, inputs, kernels)


@for_examples(20, dtype=types, rows=sizes(65), width=sizes(65))
def test_dropout(data, dtype, rows, width):
    def dropped(values):
        torch.manual_seed(rows)
        return (dropout(values, 0.5),)

    with without_kernels():
        (mask,) = dropped(torch.ones(rows, width))
    assert_agree(data, dropped, lambda values: (values * mask,), tensors(data, dtype, (rows, width)), {"dropout._drop"})


@for_examples(15, dtype=types, count=sizes(33, 1), rows=sizes(9, 1), width=sizes(17, 1))
def test_embedding_lookup(data, dtype, count, rows, width):
    inputs, ids = tensors(data, dtype, (rows, width)), torch.randint(rows, (2, count))
    assert_agree(data, in_a_tuple(partial(look_up, ids)), lambda table: (table[ids],), inputs, NO_KERNEL)


def lstm_operands(data, dtype, length, batch, depth, width):
    """Return the inputs, the state and the weights."""
    weights = [
        laid_out(data, torch.randn(4 * width, size).div(max(size, 1) ** 0.5).to(dtype)) for size in (depth, width)
    ]
    inputs, hidden, cell, *biases = tensors(
        data, dtype, (length, batch, depth), *[(batch, width)] * 2, *[(4 * width,)] * 2
    )
    return [inputs, hidden, cell, *weights, *biases]


@for_examples(25, dtype=types, length=sizes(3, 1), batch=sizes(7), depth=sizes(9, 1), width=sizes(33, 1))
def test_an_lstm_that_is_called_twice(data, dtype, length, batch, depth, width):
    """The second call's initial state depends on the weights, so their gradients have two paths."""
    operands, reverse = lstm_operands(data, dtype, length, batch, depth, width), data.draw(st.booleans())

    def function(inputs, hidden, cell, *weights):
        _, state = lstm_layer(inputs, (hidden, cell), weights, None, PLAIN_MODES[dtype], reverse)
        outputs, (_, cell) = lstm_layer(inputs, state, weights, None, PLAIN_MODES[dtype], reverse)
        return outputs, cell

    def reference(inputs, hidden, cell, *weights):
        twice = (inputs.flip(0) if reverse else inputs).repeat(2, 1, 1)
        outputs, _, cell = torch.lstm(twice, (hidden[None], cell[None]), weights, True, 1, 0.0, False, False, False)
        return outputs[length:].flip(0) if reverse else outputs[length:], cell[0]

    assert_agree(data, function, reference, operands, {"recurrence._forward", "recurrence._backward"})


@pytest.mark.parametrize("mode", ["fp8", "mxfp4", "nvfp4", "int8"])
@for_examples(8, length=sizes(3, 1), batch=sizes(17), depth=sizes(9, 1), width=sizes(33, 1))
def test_a_quantized_lstm_with_padding(data, mode, length, batch, depth, width):
    operands = [leaf(each) for each in lstm_operands(data, torch.float32, length, batch, depth, width)]
    padding = torch.rand(length, batch, 1) < 0.3
    grad_outputs = tensors(data, torch.bfloat16, (length, batch, width), (batch, width))

    def work():
        with context_with(generator=RoundingGenerator()):
            outputs, (_, cell) = lstm_layer(operands[0], tuple(operands[1:3]), operands[3:], padding, MODES[mode])
            return outputs, cell, *torch.autograd.grad((outputs, cell), operands, grad_outputs)

    with running({"recurrence._forward", "recurrence._backward"}, *operands):
        found = work()
    with without_kernels():
        assert_near(found, work(), 1e-2)


@for_examples(15, dtype=types, batch=sizes(9), depth=sizes(9, 1), width=sizes(33, 1))
def test_one_step_of_an_lstm(data, dtype, batch, depth, width):
    (inputs,), hidden, cell, *weights = lstm_operands(data, dtype, 1, batch, depth, width)
    with torch.no_grad(), running({"lstm_cell._step"}, inputs):
        found = lstm_step(inputs, (hidden, cell), weights)
    assert_near(
        found, torch.lstm_cell(exact(inputs), [exact(hidden), exact(cell)], *map(exact, weights)), TOLERANCES[dtype]
    )


@pytest.mark.parametrize("mode", QUANTIZED_MODES)
@for_examples(10, height=sizes(33), width=sizes(65), role=st.sampled_from(["inputs", "weights", "gradients"]))
def test_quantization_gives_the_same_bits(data, mode, height, width, role):
    (values,), axis = tensors(data, torch.float32, (height, width)), data.draw(st.integers(0, 1))
    by_columns = MODES[mode].roles.scaling.group == "axis" and not axis
    with running({"quantization._quantize_columns" if by_columns else "quantization._quantize"}, values):
        found = quantized(values, MODES[mode], role, axis, Context()).values()
    with without_kernels():
        assert torch.equal(found, quantized(values.clone(), MODES[mode], role, axis, Context()).values())
    assert found.shape == values.shape


@for_examples(15, dtype=types, height=sizes(33), width=sizes(33))
def test_hadamard_rotation_gives_the_same_bits(data, dtype, height, width):
    (values,) = tensors(data, dtype, (height, width))
    with running({"quantization._rotate"}, values):
        found = rotated(values)
    with without_kernels():
        assert torch.equal(found, rotated(values))
    assert_near([found.T @ found], [exact(values).T @ exact(values)], 1e-5)


@pytest.mark.parametrize("mode", ["fp16", "nvfp4", "int8"])
@for_examples(8, rows=sizes(9, 1), depth=sizes(2100, 1), width=sizes(65, 1), at_end=st.booleans())
def test_a_prepacked_layer_gives_the_same_bits(data, mode, rows, depth, width, at_end):
    mode, prepacked = MODES[mode].for_inference(), {}
    inputs, *weights = tensors(data, getattr(torch, mode.storage.dtype), (rows, depth), (width, depth), (width,))
    weights = [nn.Parameter(each.clone()) for each in weights]
    with torch.no_grad(), computing_in(mode, inputs.device):
        with running(NO_KERNEL):
            expected = linear_layer(inputs, *weights)
        with context_with(prepacked_layers=prepacked, rounded_weights={}), guarded_when_bound(at_end):
            assert torch.equal(linear_layer(inputs, *weights), expected)
            assert torch.equal(linear_layer(fenced(inputs.clone().contiguous(), at_end), *weights), expected)
    assert [layer is not None for layer, _ in prepacked.values()] == [True]


@for_examples(20, dtype=types, beam=sizes(3), steps=sizes(17, 1), size=sizes(33, 1), heads=st.integers(1, 3))
def test_attention_over_the_kv_cache(data, dtype, beam, steps, size, heads):
    queries, keys, values = tensors(data, dtype, *[(2, beam, heads * size)] * 3)
    cache_indices = laid_out(data, torch.randint(max(2 * beam, 1), (2, beam, steps)))
    with torch.no_grad(), running({"search._attend"}, queries):
        found = KVCache().attend(queries, keys, values, heads, cache_indices)
    seen = (
        exact(each).flatten(0, 1)[cache_indices.clone()].unflatten(3, (heads, size)).transpose(2, 3)
        for each in (keys, values)
    )
    expected = F.scaled_dot_product_attention(exact(queries).unflatten(2, (heads, 1, size)), *seen)
    assert_near([found], [expected.flatten(2)], TOLERANCES[dtype])


@for_examples(25, dtype=types, rows=sizes(3), width=sizes(257, 1), spare=sizes(3), k=sizes(17))
def test_top_k_tokens(data, dtype, rows, width, spare, k):
    (logits,), k = tensors(data, dtype, (rows, width + spare)), min(k, width)
    banned = torch.rand(2 * width)[::2] < 0.3
    with running({"search._top_k"} if k else NO_KERNEL, logits):
        found, ids = top_k_tokens(logits, banned, k)
    allowed = exact(logits).log_softmax(1)[:, :width].masked_fill(banned, -math.inf)
    torch.testing.assert_close(found, allowed.topk(k).values.float())
    torch.testing.assert_close(found, allowed.gather(1, ids).float().where(found.isfinite(), -math.inf))
