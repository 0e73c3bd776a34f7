"""``grad`` is the true gradient wherever the user's code can see it."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import Dot, flat, mlp, mse, sgd

from fpharness import Adam, GradBalancer, wrap

scaled_modes = pytest.mark.parametrize("mode", ["fp16", "amp", "fp16-lean"])
TINY = 2.0**-30  # a gradient that FP16 holds only with the scale


@scaled_modes
@pytest.mark.parametrize("before_wrapping", [False, True])
def test_hooks_see_unscaled_gradients(mode, before_wrapping):
    model, seen = Dot(), []
    wrapper = None if before_wrapping else wrap(model, mode)
    model.w.register_hook(lambda gradient: seen.append(gradient.tolist()))
    model.w.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.tolist()))
    wrapper = wrapper or wrap(model, mode)
    for update in (False, True):
        result = wrapper.step(model(3, 4) * TINY, Adam(model.parameters(), 0), update=update)
    assert seen == [[3 * TINY, 4 * TINY]] * 3 + [[6 * TINY, 8 * TINY]]
    assert result.grad_norm == 10 * TINY


@scaled_modes
def test_grad_is_unscaled_between_passes_even_outside_the_model(mode):
    wrapper, outside, other = wrap(model := Dot(), mode), nn.Parameter(torch.ones(())), wrap(Dot(), "bf16")
    for count in (1, 2):
        penalty = model.w.float().sum()
        wrapper.scale((model(3, 4) + penalty + 5 * outside + other.model(6, 7)) * TINY).backward()
        found = flat([model.w.grad, outside.grad, other.model.w.grad]) / TINY / count
        assert found.tolist() == [4, 5, 5, 6, 7]


def test_a_parameter_that_a_reentrant_checkpoint_hides_is_unscaled_too():
    wrapper, critic, bare = wrap(model := Dot(), "fp16"), wrap(nn.Linear(1, 1), "bf16"), nn.Parameter(torch.zeros(()))
    loss = checkpoint(lambda value: critic.model(value[None])[0] + 2 * bare, model(1, 0), use_reentrant=True)
    wrapper.scale(loss).backward()
    assert critic.model.bias.grad == 1
    wrapper.update(torch.optim.SGD([model.w, bare], 1))
    assert bare == -2


def test_a_plain_tensor_in_the_optimizer_is_unscaled():
    wrapper, temperature = wrap(model := Dot(), "fp16"), torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([model.w, temperature], 1)
    for _ in range(2):
        wrapper.scale(model(1, 0) + 3 * temperature).backward()
        assert temperature.grad == 3
        wrapper.update(optimizer)
    assert temperature == -6


def test_autograd_grad_gives_the_derivative_of_what_it_is_given():
    wrapper = wrap(model := Dot(), "fp16", loss_scale=64)
    model.w.register_hook(lambda gradient: None)
    assert torch.autograd.grad(wrapper.scale(model(1, 2)), model.w)[0].tolist() == [64, 128]
    assert torch.autograd.grad(model(1, 2), model.w)[0].tolist() == [1, 2]
    assert wrapper.step(model(3, 4), sgd(wrapper)).grad_norm == 5


CLIPS = {
    "norm": lambda param: nn.utils.clip_grad_norm_(param, 1),
    "value": lambda param: nn.utils.clip_grad_value_(param, 0.5),
    "data": lambda param: param.grad.data.nan_to_num_(0, 0, 0).clamp_(-0.5, 0.5),
    "assigned": lambda param: setattr(param, "grad", param.grad.nan_to_num(0, 0, 0).clamp(-0.5, 0.5)),
    "hook": lambda param: None,
}


@scaled_modes
@pytest.mark.parametrize("clip", CLIPS)
def test_clipping_by_hand_works_and_cannot_hide_an_overflow(mode, clip, caplog):
    wrapper = wrap(model := Dot(0.0, 0.0), mode)
    assert wrapper.loss_scale == 8192  # reading the scale, as for a log, must change nothing
    if clip == "hook":
        model.w.register_hook(lambda gradient: gradient.nan_to_num().clamp(-0.5, 0.5))

    def attempt(*micro_batches):
        for values in micro_batches:
            wrapper.scale(model(*values)).backward()
            CLIPS[clip](model.w)
        return wrapper.update(Adam(model.parameters(), 0))

    assert attempt((3, 4)).grad_norm == pytest.approx(1 if clip == "norm" else math.sqrt(0.5))
    assert not caplog.messages
    assert attempt((100, 100)).parameters == attempt((100, 1), (1, 1)).parameters == ["w"]
    assert attempt((1, 1)).applied


def test_under_a_balancer_there_is_nothing_to_clip_by_hand():
    wrapper = wrap(model := Dot(), "fp16", balancer=GradBalancer())
    wrapper.step({"a": model(3, 4)}, optimizer := sgd(wrapper), update=False)
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(ValueError, match="grad_clip="):
        wrapper.update(optimizer)


@pytest.mark.parametrize("mode", ["fp32", "bf16", "amp-bf16", "mxfp8"])
def test_without_loss_scaling_a_plain_loop_equals_wrapper_step(mode):
    wrapper, model = wrap(mlp(), mode, grad_clip=0.5), mlp()
    ours, theirs = sgd(wrapper, 0.1), sgd(model, 0.1)
    wrap(model, mode)
    for seed in range(5):
        wrapper.step(mse(wrapper.model, seed), ours)
        theirs.zero_grad()
        mse(model, seed).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        theirs.step()
    torch.testing.assert_close(flat(model.parameters()), flat(wrapper.parameters()), rtol=0, atol=1e-6)


def test_a_plain_loop_is_refused_even_if_the_wrapper_was_not_kept():
    wrap(model := Dot(), "fp16")
    model(1, 1).backward()
    with pytest.raises(ValueError, match="bypasses the loss scale"):
        sgd(model).step()


def test_an_input_that_needs_a_gradient_does_not_excuse_a_plain_backward_pass():
    wrapper, inputs = wrap(model := mlp(), "fp16", loss_scale=64), torch.ones(4, requires_grad=True)
    wrapper.scale(model[0](inputs).sum()).backward()
    torch.testing.assert_close(inputs.grad, model[0].weight.sum(0), rtol=0, atol=5e-3)
    model[2](torch.ones(16)).backward()
    with pytest.raises(ValueError, match="without the loss scale"):
        wrapper.update(sgd(wrapper))
    assert not inputs._backward_hooks


def test_gradients_that_were_only_assigned_are_refused_under_loss_scaling():
    wrapper = wrap(model := Dot(), "fp16")
    (model.w.grad,) = torch.autograd.grad(wrapper.scale(model(1, 2)), model.w)
    with pytest.raises(ValueError, match="were assigned"):
        wrapper.update(sgd(wrapper))


def test_a_pass_that_fails_leaves_no_scale_behind():
    wrapper, plain = wrap(model := Dot(), "fp16"), wrap(Dot(), "bf16").model
    (failing := model(1, 1)).register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        wrapper.scale(failing + plain(1, 1)).backward()
    plain.zero_grad()
    plain(3, 4).backward()
    assert plain.w.grad.tolist() == [3, 4]
