import pytest
import torch

from fpharness.models.layers import Dropout


def test_dropout_keeps_the_mean_and_its_mask_ignores_type_and_layout():
    masks = []
    for values in (torch.ones(300, 333), torch.ones(333, 300).half().T):
        torch.manual_seed(1)
        masks.append(Dropout(0.2)(values).float())
    assert torch.equal(*masks)
    assert masks[0].unique().tolist() == [0, 1.25]
    assert masks[0].mean().item() == pytest.approx(1, abs=0.005)
