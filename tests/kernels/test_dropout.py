import pytest
import torch

from fpharness.kernels.ops.dropout import dropout
from fpharness.translation.models.layers import Dropout


def test_dropout_keeps_the_mean_and_its_mask_ignores_type_and_layout():
    masks = []
    for values in (torch.ones(300, 333), torch.ones(333, 300).half().T):
        torch.manual_seed(1)
        masks.append(Dropout(0.2)(values).float())
    assert torch.equal(*masks)
    assert masks[0].unique().tolist() == [0, 1.25]
    assert masks[0].mean().item() == pytest.approx(1, abs=0.005)


def test_hashed_masks_are_independent_of_their_neighbours_and_of_one_another():
    masks = torch.stack([Dropout(0.5)(torch.ones(2**15)) - 1 for _ in range(8)])
    assert (masks @ masks.T / 2**15 - torch.eye(8)).abs().max() < 0.025
    assert max((masks * masks.roll(shift, 1)).mean().abs() for shift in (1, 2, 3, 16, 128, 192, 1024)) < 0.008


def test_unhashed_masks_match_the_first_release():
    torch.manual_seed(1)
    kept = dropout(torch.ones(40), 0.5, hashed=False) > 0
    assert "".join(str(int(bit)) for bit in kept) == "0001101001111001110111011101100110010000"
