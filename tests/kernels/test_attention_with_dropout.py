"""A user's ``scaled_dot_product_attention`` with dropout runs in our kernel, which must behave like torch's."""

import pytest
import torch
import torch.nn.functional as F

from fpharness import wrap

VISIBLE = torch.ones(4, 4, dtype=torch.bool).tril()


class Tagged(torch.Tensor):
    pass


def operands():
    torch.manual_seed(0)
    return [torch.randn(2, 4, 3, 8).bfloat16().transpose(1, 2).requires_grad_() for _ in range(3)]


def gradients(given, mask, between=lambda: None, create_graph=False, **options):
    with wrap(torch.nn.Linear(1, 1), "bf16").compute():
        total = F.scaled_dot_product_attention(*given, mask, **{"dropout_p": 0.1} | options).sum()
    between()
    return torch.stack(torch.autograd.grad(total, given, create_graph=create_graph))


def bias():
    return torch.zeros(4, 4).masked_fill(~VISIBLE, -torch.inf)


def test_the_caller_may_change_its_tensors_before_the_backward_pass():
    expected, given, mask = gradients(operands(), bias()), operands(), bias()
    assert torch.equal(gradients(given, mask, lambda: [each.detach().zero_() for each in (*given, mask)]), expected)


@pytest.mark.parametrize("mask", [torch.inference_mode()(bias)(), VISIBLE, VISIBLE.as_subclass(Tagged)])
def test_boolean_subclassed_and_inference_masks_give_the_same_gradients(mask):
    expected = gradients(operands(), bias())
    torch.testing.assert_close(gradients(operands(), mask), expected, rtol=0.02, atol=0.02, allow_subclasses=True)


def test_a_mask_of_integers_is_refused():
    with pytest.raises(RuntimeError, match="attn_mask"):
        gradients(operands(), VISIBLE.to(torch.int8))


@pytest.mark.parametrize("padding", [torch.finfo(torch.float32).min, -torch.inf])
def test_a_row_of_padding_has_the_same_gradients_under_create_graph(padding):
    mask = bias().index_fill(1, torch.tensor([0, 1]), padding).masked_fill(~VISIBLE, -torch.inf)
    found = [gradients(operands(), mask, create_graph=wanted) for wanted in (False, True)]
    torch.testing.assert_close(*found, rtol=0.02, atol=0.02)


def test_a_scale_that_fp32_cannot_hold_gives_no_nan():
    assert gradients(operands(), None, scale=1e-46).isfinite().all()
