import pytest
import torch
import torch.nn.functional as F
from golden_model import error

from fpharness import wrap
from fpharness.kernels.ops import cross_entropy
from fpharness.translation.models.layers import Classifier


def test_the_fused_loss_equals_cross_entropy_across_chunks(monkeypatch):
    monkeypatch.setitem(cross_entropy.CHUNK_VALUES, "cpu", 1)
    layer, labels = Classifier(8, 40), torch.randint(40, (600,))
    inputs = [torch.randn(600, 8, requires_grad=True), *layer.parameters()]
    likelihood, smoothing = layer(inputs[0], labels)
    losses = (
        0.9 * likelihood + 0.1 * smoothing,
        F.cross_entropy(layer(inputs[0]), labels, label_smoothing=0.1, reduction="sum"),
    )
    ours, theirs = ((loss, *torch.autograd.grad(loss, inputs)) for loss in losses)
    assert max(error(a, b.detach()) for a, b in zip(ours, theirs, strict=True)) < 1e-5


@pytest.mark.parametrize("mode", ["fp16", "amp"])
def test_the_fused_loss_rounds_the_logit_gradient_after_scaling(mode):
    wrap(layer := Classifier(1, 8), mode)
    torch.nn.init.constant_(layer.weight, 1e-5)
    found = {}
    for scale in (1, 8192):
        # The weight gradient, 1e-8 * 1e4, fits in FP16. It is zero only if the logit gradient underflows first.
        likelihood, _ = layer(torch.full((1, 1), 1e4), torch.tensor([0]))
        found[scale] = torch.autograd.grad(likelihood * 1e-8 * scale, layer.weight)[0].abs().max().item() / scale
    assert found[1] == 0
    assert 5e-5 < found[8192] < 1e-4


@pytest.mark.parametrize("mode", ["fp16", "amp"])
def test_a_summed_loss_may_exceed_the_fp16_range(mode):
    wrap(layer := Classifier(1, 16), mode)
    assert 65504 < layer(torch.zeros(50_000, 1), torch.arange(50_000) % 16)[0] < 1e6
