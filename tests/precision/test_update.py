import copy
import logging
import math

import pytest
import torch
from torch import nn
from toys import CPU_MODES, MAIN_MODES, Dot, flat, mlp, mse, sgd

from fpharness import (
    Adam,
    AMPOptimizer,
    DivergenceError,
    FP16Optimizer,
    FP32Optimizer,
    LossScaler,
    MinGradScaleError,
    NaNError,
    wrap,
)

main_modes = pytest.mark.parametrize("mode", MAIN_MODES)


@pytest.mark.parametrize("mode", CPU_MODES)
def test_every_mode_follows_plain_torch_in_float64(mode):
    model, reference = mlp(), mlp().double()
    wrapper = wrap(model, mode, grad_clip=0.5, loss_scale=256)
    ours, theirs = Adam(wrapper.parameters(), lr=0.02), torch.optim.Adam(reference.parameters(), lr=0.02)
    start = flat(reference.parameters())
    for seed in range(20):
        assert wrapper.step(mse(model, seed), ours).applied
        theirs.zero_grad()
        mse(reference, seed).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        theirs.step()
    end = flat(reference.parameters())
    tolerance = {"fp32": 1e-5, "bf16-lean": 3e-2}.get(mode, 2e-2)  # 20 roundings of BF16 weights add about 2e-2
    assert (flat(wrapper.parameters()) - end).norm() / (end - start).norm() < tolerance


def test_positional_arguments_are_those_of_nvidias_classes():
    fp16, amp = FP16Optimizer(Dot(), 5, 1024, 4, 8, 1), AMPOptimizer(Dot(), 5, 64, 1)
    assert (fp16.grad_clip, amp.grad_clip, FP32Optimizer(Dot(), 3).grad_clip) == (5, 5, 3)
    assert fp16.step(fp16.model(1e4, 0), sgd(fp16)).new_scale == 256
    assert fp16.step(fp16.model(1, 0), sgd(fp16)).new_scale == 2048
    assert amp.step(amp.model(1, 0), sgd(amp)).new_scale == 128


@main_modes
@pytest.mark.parametrize(("p", "norm"), [(1, 7.0), (2, 5.0), (3, 91 ** (1 / 3)), (math.inf, 4.0)])
def test_clips_the_unscaled_gradient_and_reports_the_norm_before(mode, p, norm):
    wrapper = wrap(Dot(0.0, 0.0), mode, grad_clip=1, norm_type=p)
    assert wrapper.step(wrapper.model(3, -4), sgd(wrapper)).grad_norm == pytest.approx(norm)
    assert wrapper.fp32_params[0].tolist() == pytest.approx([-3 / norm, 4 / norm], rel=1e-5)


@main_modes
@pytest.mark.parametrize("clip", [None, math.inf, 6])
def test_a_gradient_within_the_limit_is_not_clipped(mode, clip):
    wrapper = wrap(Dot(0.0, 0.0), mode, grad_clip=clip)
    wrapper.step(wrapper.model(3, -4), sgd(wrapper))
    assert wrapper.fp32_params[0].tolist() == [-3, 4]


def test_the_loss_is_scaled_in_fp32_and_not_in_place():
    wrapper = FP16Optimizer(Dot(100.0, 0.0), fp32_outputs=False)
    loss = wrapper.model(1, 0)
    assert loss.dtype == torch.float16
    assert wrapper.scale(loss).item() == 819200
    assert loss.item() == 100


@pytest.mark.parametrize("by_hand", [False, True])
def test_micro_batches_add_up_in_fp32(by_hand):
    wrapper = FP16Optimizer(Dot(0.0, 0.0), loss_scale=1)
    optimizer = sgd(wrapper)
    for values in [(2048, 60000), (1, 60000), (1, 0)]:  # in FP16, 2048 + 1 is 2048 and the other sum overflows
        if by_hand:
            wrapper.scale(wrapper.model(*values)).backward()
        else:
            result = wrapper.step(wrapper.model(*values), optimizer, update=False)
            assert not (result.applied or result.skipped)
    assert wrapper.update(optimizer).applied
    assert wrapper.fp32_params[0].tolist() == [-2050, -120000]


@main_modes
def test_a_new_scale_between_micro_batches_leaves_the_gradient_right(mode):
    wrapper = wrap(Dot(0.0, 0.0), mode)
    wrapper.step(wrapper.model(1, 0), optimizer := sgd(wrapper), update=False)
    wrapper.loss_scale = 16
    assert wrapper.step(wrapper.model(0, 2), optimizer).loss_scale == 16
    assert wrapper.fp32_params[0].tolist() == [-1, -2]


@pytest.mark.parametrize("mode", CPU_MODES)
def test_a_skip_changes_nothing_and_leaves_no_gradient_behind(mode):
    ends = []
    for with_skip in (False, True):
        model = mlp()
        wrapper = wrap(model, mode, scaler=LossScaler(init_scale=64, policy="static"))
        optimizer = Adam(wrapper.parameters(), weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        wrapper.step(mse(model), optimizer, scheduler)
        if with_skip:
            wrapper.step(mse(model, 1) * math.inf, optimizer, scheduler, update=False)
            result = wrapper.step(mse(model, 2), optimizer, scheduler)
            assert (result.applied, result.skipped, result.reason) == (False, True, "loss")
        wrapper.step(mse(model, 3), optimizer, scheduler)
        ends.append((flat(wrapper.parameters()).tolist(), scheduler.last_epoch))
    assert ends[0] == ends[1]


@main_modes
def test_a_skip_names_the_parameters_that_overflowed(mode, caplog):
    model = mlp()
    wrapper = wrap(model, mode, loss_scale=64)
    model[2].bias.register_hook(lambda gradient: gradient * math.nan)
    with caplog.at_level(logging.INFO, "fpharness"):
        result = wrapper.step(mse(model), sgd(wrapper))
    assert (result.reason, result.parameters) == ("gradient", ["2.bias"])
    assert (result.loss_scale, result.new_scale) == ((1, 1) if mode == "fp32" else (64, 32))
    assert "2.bias" in caplog.messages[0]
    assert caplog.messages[1:] == ([] if mode == "fp32" else ["Loss scale changed from 64 to 32"])


def test_a_huge_but_finite_gradient_is_clipped_not_skipped():
    wrapper = FP32Optimizer(Dot(0.0, 0.0), grad_clip=1)
    assert wrapper.step(wrapper.model(3e30, 4e30), sgd(wrapper)).grad_norm == pytest.approx(5e30)
    assert wrapper.fp32_params[0].tolist() == pytest.approx([-0.6, -0.8])


@main_modes
def test_frozen_and_unused_parameters_stay_as_they_are(mode):
    model = mlp()
    model[0].weight.requires_grad_(False)
    model.unused = nn.Parameter(torch.randn(3))
    before = copy.deepcopy(model.state_dict())
    wrapper = wrap(model, mode, loss_scale=64)
    assert wrapper.step(mse(model), torch.optim.AdamW(wrapper.parameters(), weight_decay=1)).applied
    after = wrapper.full_state_dict()
    assert {name for name in before if torch.equal(before[name], after[name])} == {"0.weight", "unused"}


@main_modes
def test_tied_weights_count_once(mode):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[1].weight = nn.init.ones_(model[0].weight)
    wrapper = wrap(model, mode)
    assert wrapper.step(model(torch.ones(1))[0], sgd(wrapper, 0.25)).grad_norm == 2
    assert (len(wrapper.fp32_params), model[1].weight.item()) == (1, 0.5)


def test_a_parameter_outside_the_model_is_unscaled_too():
    wrapper, outside = FP16Optimizer(Dot()), nn.Parameter(torch.tensor(0.0))
    wrapper.step(wrapper.model(1, 1) + 3 * outside, torch.optim.SGD([*wrapper.parameters(), outside], lr=1))
    assert (outside.item(), outside.grad) == (-3, None)


@main_modes
def test_closures_and_named_losses_give_the_plain_result(mode):
    wrapper = wrap(Dot(0.0, 0.0), mode)
    result = wrapper.step(lambda: {"a": wrapper.model(1, 0), "b": wrapper.model(0, 2)}, sgd(wrapper))
    assert (result.applied, result.loss, wrapper.fp32_params[0].tolist()) == (True, 0, [-1, -2])


def test_non_finite_weights_are_an_error():
    wrapper = FP16Optimizer(Dot())
    optimizer = sgd(wrapper, lr=1e6)  # the masters stay finite, and the half weights do not
    wrapper.step(wrapper.model(1, 1), optimizer)
    with pytest.raises(NaNError, match="infinite or NaN: w") as raised:
        wrapper.step(wrapper.model(1, 1), optimizer)
    assert raised.value.parameters == ["w"]


@pytest.mark.parametrize(("mode", "error", "skips"), [("fp16", MinGradScaleError, 27), ("fp32", DivergenceError, 50)])
def test_a_run_never_skips_forever(mode, error, skips):
    wrapper = wrap(Dot(), mode)
    for _ in range(skips - 1):
        assert wrapper.step(wrapper.model(math.inf, 0), sgd(wrapper)).skipped
    with pytest.raises(DivergenceError, match=r"\(w\)") as raised:
        wrapper.step(wrapper.model(math.inf, 0), sgd(wrapper))
    assert type(raised.value) is error


def test_lbfgs_follows_torch_without_loss_scaling():
    model, reference = mlp(), mlp()
    wrapper = FP32Optimizer(model)
    wrapper.step(lambda: mse(model), torch.optim.LBFGS(wrapper.parameters(), max_iter=4))

    def closure():
        reference.zero_grad()
        (loss := mse(reference)).backward()
        return loss

    torch.optim.LBFGS(reference.parameters(), max_iter=4).step(closure)
    torch.testing.assert_close(flat(model.parameters()), flat(reference.parameters()), rtol=1e-4, atol=1e-5)


def test_an_overflow_inside_lbfgs_undoes_its_search():
    model, factors = mlp(), iter([1, 1, math.inf])
    wrapper = FP32Optimizer(model)
    assert wrapper.step(lambda: mse(model) * next(factors), torch.optim.LBFGS(wrapper.parameters())).skipped
    assert torch.equal(flat(model.parameters()), flat(mlp().parameters()))


def test_what_cannot_work_gets_a_clear_error():
    wrapper = FP16Optimizer(model := mlp())
    with pytest.raises(ValueError, match="LBFGS"):
        wrapper.step(lambda: mse(model), torch.optim.LBFGS(wrapper.parameters()))
    with pytest.raises(ValueError, match="ReduceLROnPlateau"):
        wrapper.step(mse(model), optimizer := sgd(wrapper), torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer))
    lean = wrap(model := mlp(), "fp16-lean")
    with pytest.raises(ValueError, match=r"fpharness\.Adam"):
        lean.step(mse(model), torch.optim.Adam(lean.parameters()))
    with pytest.raises(ValueError, match="tf32 needs a CUDA GPU"):
        wrap(mlp(), "tf32")
    with pytest.raises(ValueError, match="Did you mean fp16"):
        wrap(mlp(), "FP16")


@main_modes
def test_zero_grad_and_a_failed_backward_pass_drop_the_update_in_progress(mode):
    wrapper = wrap(model := Dot(0.0, 0.0), mode)
    model(5, 5).backward()
    wrapper.zero_grad()
    wrapper.step(model(1, 0), sgd(wrapper))
    (failing := model(1, 1)).register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        wrapper.step(failing, sgd(wrapper))
    assert wrapper.step(model(0, 1), sgd(wrapper)).loss == 0
    assert model.w.tolist() == [-1, -1]


@main_modes
def test_a_penalty_on_the_wrappers_parameters_counts(mode):
    wrapper = wrap(model := Dot(0.0, 0.0), mode)
    wrapper.step(model(1, 0) + 2 * wrapper.fp32_params[0].sum(), sgd(wrapper))
    assert model.w.tolist() == [-3, -2]
