"""The expected FLOPs come from the shapes: two for each multiply-add, and the same again for each gradient."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fpharness
from fpharness.kernels.counting.counter import FlopCounter

ROWS, WIDTH, STEPS = 32, 32, 4
MATMUL = 2 * STEPS * ROWS * WIDTH * WIDTH
FORMATS = {"fp32": "float32", "fp16": "float16", "amp": "float16", "bf16": "bfloat16", "mxfp8": "mxfp8"}


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def counted(model, mode):
    """Return the FLOPs of one update, by format and by whether they multiply a weight."""
    wrapper, counter, found = fpharness.wrap(model, mode), FlopCounter(), Counter()
    with counter.installed():
        wrapper.scale(model(torch.randn(STEPS, ROWS, WIDTH, requires_grad=True)).mean()).backward()
    for (format, site), flops in counter.flops.items():
        found[format, site.weight is not None] += flops
    return found


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("mode", FORMATS)
@pytest.mark.parametrize(
    ("make", "call", "matmuls"),
    [
        (lambda: nn.Linear(WIDTH, WIDTH), lambda layer, x: layer(x), 3),
        (lambda: nn.Linear(WIDTH, WIDTH), lambda layer, x: x @ (layer.weight * 2).T, 3),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)), lambda layer, x: layer(x), 3),
        (lambda: nn.Linear(WIDTH, WIDTH), lambda layer, x: checkpoint(layer, x, use_reentrant=True), 4),
        (lambda: nn.LSTM(WIDTH, WIDTH), lambda layer, x: layer(x)[0], 3 * 8),
    ],
)
def test_each_matmul_with_a_weight_counts_once_in_its_format(request, make, call, matmuls, mode, kernels):
    if not kernels:
        request.getfixturevalue("without_kernels")
    found = counted(Calling(make(), call), mode)
    assert found.keys() == {(FORMATS[mode], True)}
    assert found.total() == pytest.approx(matmuls * MATMUL, rel=0.05)  # torch's LSTM skips one gradient of its state


@pytest.mark.parametrize("mode", FORMATS)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_and_convolutions_are_never_quantized(mode, dropout):
    def call(layer, x):
        heads = layer(x)[None]
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout)

    format = "bfloat16" if mode == "mxfp8" else FORMATS[mode]
    assert counted(Calling(nn.Conv1d(ROWS, ROWS, 1), call), mode) == {
        (format, True): 3 * MATMUL,
        (format, False): 6 * MATMUL,
    }


def test_a_models_own_autocast_and_its_own_casts_count_as_they_ran():
    def call(layer, x):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = layer(x)
        return hidden.float() @ layer.weight.float()

    assert counted(Calling(nn.Linear(WIDTH, WIDTH), call), "fp16") == {
        ("bfloat16", True): 3 * MATMUL,
        ("float32", True): 3 * MATMUL,
    }


def test_the_counter_may_overlap_another_dispatch_mode_without_nesting():
    model, x, ours = nn.Linear(4, 4), torch.ones(1, 4), FlopCounter()
    installed = ours.installed()
    with FlopCounterMode(display=False) as first:
        installed.__enter__()
        model(x)
    with FlopCounterMode(display=False) as second:
        model(x)
        installed.__exit__(None, None, None)
        model(x)
    assert (first.get_total_flops(), second.get_total_flops(), ours.flops.total()) == (32, 64, 64)


@pytest.mark.parametrize(("layer", "weights"), [(nn.Linear, WIDTH * 5), (nn.LSTM, 4 * (WIDTH + 5) * 5)])
def test_the_zeros_that_pad_a_rotation_are_no_flops(layer, weights):
    model = Calling(layer(WIDTH, 5), lambda layer, x: layer(x[:, :3])[0])
    assert counted(model, "nvfp4-quartet2") == {("nvfp4-quartet2", True): 6 * STEPS * 3 * weights}
