"""Kernels stay within their memory: their arguments are checked, and their scratch memory is not on the stack."""

import faulthandler
import multiprocessing
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from guard_pages import guarded
from torch import nn

from fpharness.kernels.context import context_with
from fpharness.kernels.cpu import attention, availability, gemm, r_drop, search, softmax
from fpharness.kernels.cpu.jit.compiler import Kernel
from fpharness.kernels.matmul import linear
from fpharness.kernels.ops.cross_entropy import loss_terms
from fpharness.kernels.ops.linear import linear_layer
from fpharness.kernels.ops.lstm_layer import lstm_layer
from fpharness.kernels.ops.multi_head_attention import multi_head_attention
from fpharness.kernels.ops.norm import layer_norm
from fpharness.kernels.ops.r_drop import r_drop_terms
from fpharness.numerics.modes import MODES

pytestmark = pytest.mark.skipif(not availability.available(), reason="the fused kernels are off on this machine")


@Kernel
def _move(item, out, values, to, source):
    out[item + to] = values[item + source]


def copied(values, to=0, source=0):
    out = torch.ones(4)
    _move(4, 1, out, values, to, source)
    return out.tolist()


def with_storage_of(size, tensor):
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("to", "source"), [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])
def test_the_guard_catches_a_kernel_that_is_one_value_off(to, source):
    def child():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with guarded():
            copied(torch.zeros(4), to, source)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    assert process.exitcode == (-signal.SIGSEGV if to or source else 0)


def test_zero_tensors_and_negated_views_are_read_correctly():
    assert copied(torch._efficientzerotensor((4,))) == copied(torch._efficientzerotensor((6,))[2:]) == [0, 0, 0, 0]
    assert copied(torch._neg_view(torch.arange(4.0))) == [0, -1, -2, -3]


class Subclass(torch.Tensor):
    pass


REFUSED = {
    "freed": (lambda: with_storage_of(0, torch.ones(4)), "Was it freed"),
    "too small": (lambda: with_storage_of(20, torch.ones(6)[2:]), "storage is too small"),
    "strided": (lambda: torch.ones(8)[::2], "strides"),
    "expanded": (lambda: torch.ones(1).expand(4), "strides"),
    "float64": (lambda: torch.ones(4, dtype=torch.float64), "float64"),
    "meta": (lambda: torch.ones(4, device="meta"), "on meta"),
    "sparse": (lambda: torch.ones(4).to_sparse(), "dense"),
    "subclass": (lambda: torch.ones(4).as_subclass(Subclass), "Subclass"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_kernel_cannot_read_is_refused(name):
    make, message = REFUSED[name]
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        copied(make())


def test_the_checks_leave_autograd_free_to_add_to_a_result_in_place():
    inputs, ones, addresses = torch.randn(3, 4, requires_grad=True) * 1, torch.ones(4), []
    branches = [layer_norm(inputs, ones, ones, 1e-5) for _ in range(2)]
    for branch in branches:
        branch.grad_fn.register_hook(lambda gradients, _: addresses.append(gradients[0].data_ptr()))
    assert torch.autograd.grad(sum(branches).sum(), inputs)[0].data_ptr() in addresses


def test_one_of_vmaps_tensors_is_refused():
    with pytest.raises(TypeError, match="dense"):
        torch.vmap(copied)(torch.ones(2, 4))


@pytest.mark.parametrize("size", [0, 16])
def test_a_layer_refuses_a_weight_that_was_freed(size):
    with pytest.raises(RuntimeError, match="storage"):
        linear(torch.ones(2, 8).half(), with_storage_of(size, torch.ones(3, 8).half()), None, MODES["fp16"])


@torch.no_grad()
def test_a_prepacked_layer_checks_its_tensors_too():
    weight, bias = nn.Parameter(torch.ones(3, 8)), torch.ones(3)
    with context_with(prepacked_layers={}, rounded_weights={}):
        with pytest.raises(ValueError, match="shape"):
            linear_layer(torch.ones(2, 8), weight, bias[:2])
        assert linear_layer(torch._efficientzerotensor((2, 8)), weight, bias).tolist() == [[1, 1, 1]] * 2
        with pytest.raises(RuntimeError, match="freed"):
            linear_layer(with_storage_of(0, torch.ones(2, 8)), weight, bias)


@pytest.mark.parametrize("label", [-100, -1, 5, 2**40])
def test_an_index_out_of_range_is_refused(label):
    logits, labels, rows = torch.randn(2, 5), torch.tensor([0, label]), torch.ones(2)
    for call in (
        lambda: loss_terms(logits, torch.eye(5), None, labels),
        lambda: r_drop_terms(logits, labels),
        lambda: softmax.gradient(logits, softmax.statistics(logits), labels, torch.ones(2), None),
        lambda: r_drop.gradient(logits, rows, rows, labels, torch.ones(3)),
        lambda: search.attend(torch.ones(1, 4), torch.ones(2, 5, 4), 1, labels[None]),
    ):
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            call()


def test_shapes_that_do_not_fit_are_refused():
    labels, sentences, long = torch.zeros(3, dtype=torch.long), torch.ones(2, 3, 4), torch.ones(1, 129, 4)
    for call, message in [
        (lambda: r_drop_terms(torch.ones(4, 5), labels[:1]), "two passes"),
        (lambda: r_drop_terms(torch.ones(3, 5), labels), "two passes"),
        (lambda: multi_head_attention(sentences, sentences, sentences[:1], 2), "shape"),
        (lambda: multi_head_attention(sentences, sentences, sentences, 3), "3 heads"),
        (lambda: attention.attend((long, long, long, None, None, None), attention.Form(1, False, 1)), "at most 128"),
        (lambda: search.top_k_tokens(torch.ones(2, 5), torch.zeros(5, dtype=torch.bool), 0), "at least one"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_weight_that_has_shrunk_since_the_forward_pass_is_refused():
    inputs, state = torch.ones(3, 2, 4, requires_grad=True), torch.zeros(2, 4)
    gain, recurrent = torch.ones(4), torch.ones(16, 4)
    normalised = layer_norm(inputs, gain, torch.ones(4), 1e-5)
    outputs = lstm_layer(inputs, (state, state), (torch.ones(16, 4), recurrent), None, MODES["fp32"])[0]
    gain.data, recurrent.data = torch.ones(2), torch.ones(8, 2)
    for result in (normalised, outputs):
        with pytest.raises(ValueError, match="shape"):
            result.sum().backward()


def test_threads_that_run_kernels_at_once_do_not_share_their_scratch():
    pairs = [torch.randint(-9, 10, (2, 300, 300)).float() for _ in range(4)]

    def multiply_often(pair):
        return [gemm.matmul(*pair, torch.float32, torch.float32) for _ in range(20)]

    with ThreadPoolExecutor(len(pairs)) as pool:
        for (left, right), found in zip(pairs, pool.map(multiply_often, pairs), strict=True):
            assert torch.equal(torch.stack(found), (left @ right).expand(20, -1, -1))


def test_threads_with_small_stacks_can_compile_and_run_the_kernels():
    script = """
import os
os.environ["OMP_STACKSIZE"] = "128K"
import threading, torch
from concurrent.futures import ThreadPoolExecutor
from fpharness.kernels.ops.lstm_layer import lstm_layer
from fpharness.kernels.ops.multi_head_attention import multi_head_attention
from fpharness.numerics.modes import MODES

inputs, state, weights = torch.randn(9, 70, 64, requires_grad=True), torch.randn(2, 70, 64), torch.randn(2, 256, 64)

def work(threads):
    torch.set_num_threads(threads)
    outputs = lstm_layer(inputs, tuple(state), tuple(weights / 8), None, MODES["mxfp4"])[0]
    return torch.autograd.grad(multi_head_attention(outputs, outputs, outputs, 2).sum(), inputs)[0]

for kibibytes in (128, 512):
    threading.stack_size(kibibytes * 1024)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(work, (2, 2)))
    assert all(torch.equal(each, work(1)) for each in found)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
