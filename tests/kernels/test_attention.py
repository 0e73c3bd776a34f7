import pytest
import torch

from fpharness import wrap
from fpharness.kernels.ops import gnmt_attention
from fpharness.numerics.modes import FP64
from fpharness.translation.models.gnmt import Attention


@pytest.mark.parametrize("mode", ["fp32", "fp16", "amp"])
@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_row_stays_finite(mode, additive):
    wrap(layer := Attention(8, additive), mode)
    values = torch.randn(2, 3, 8)
    context, weights = layer(values, values, values, torch.tensor([[False, True, True], [True] * 3]))
    assert context.isfinite().all()
    assert weights[0].tolist() == [[1, 0, 0]] * 3


def test_chunked_attention_has_the_right_gradients(monkeypatch):
    monkeypatch.setitem(gnmt_attention.CHUNK_VALUES, "cpu", 50)
    inputs = [torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 2, 4), (5, 3, 4), (4,))]
    assert torch.autograd.gradcheck(gnmt_attention._AdditiveScores.apply, [*inputs, FP64])
