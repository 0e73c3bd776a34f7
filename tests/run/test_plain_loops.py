"""A script that keeps its own ``backward`` and ``step``, and opens its run without a ``with`` block."""

import signal
import subprocess
import sys

import pytest
import torch
from runs import events, summary
from torch import nn
from toys import Dot, flat, mlp, mse, sgd

from fpharness import Run, wrap
from fpharness.errors import InputError


@pytest.mark.parametrize("mode", ["fp32", "fp16", "amp", "fp8"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_plain_loop_trains_skips_and_is_logged_like_wrapper_step(mode, set_to_none):
    def optimizers(model):
        return [torch.optim.AdamW(model[0].parameters(), 0.01), torch.optim.SGD(model[2].parameters(), 0.1, 0.9)]

    with Run("run", precision=mode) as run:
        run.wrap(model := mlp(), loss_scale=2**19, grad_clip=0.5)
        ours = optimizers(model)
        for seed in range(10):
            (mse(model, 99) / 100).backward()  # zero_grad discards this gradient
            model.zero_grad(set_to_none)
            for part in (seed, seed + 10):
                (mse(model, part) / 2).backward()
            for optimizer in ours:
                optimizer.step()
    wrapper, results = wrap(own := mlp(), mode, loss_scale=2**19, grad_clip=0.5), []
    theirs = optimizers(own)
    for seed in range(10):
        wrapper.step(mse(own, seed) / 2, theirs, update=False)
        results.append(wrapper.step(mse(own, seed + 10) / 2, theirs))
    applied = [result for result in results if result.applied]
    assert len(events("run", "skip")) == 10 - len(applied) and (len(applied) < 10) == wrapper.plan.scaled
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in events("run", "step")] == pytest.approx([getattr(r, key) for r in applied], 1e-3)
    torch.testing.assert_close(flat(model.parameters()), flat(own.parameters()), rtol=0, atol=1e-4)


def test_a_gradient_that_would_underflow_is_scaled():
    with Run("run", precision="fp16") as run:
        run.wrap(model := Dot(0.0, 0.0))
        (model(1, 2) * 2**-30).backward()
        sgd(model, 2**30).step()
    assert model.w.tolist() == [-1, -2]


def test_the_scripts_own_scaler_is_taken_out_of_the_logged_loss():
    with Run("run", precision="bf16") as run:
        run.wrap(model := mlp())
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(loss := mse(model)).backward()
        scaler.step(sgd(model))
    assert events("run", "step")[0]["loss"] == loss.item()


def test_a_model_that_is_not_wrapped_trains_beside_one_that_is():
    with Run("run", precision="fp16") as run:
        run.wrap(mlp())
        (other := Dot(0.0, 0.0))(1, 2).backward()
        sgd(other).step()
    assert other.w.tolist() == [-1, -2] and not events("run", "step")


def through_another_model(run, model):
    run.wrap(first := nn.Linear(4, 4))
    model(first(torch.ones(4))).sum().backward()


def with_a_hook(run, model):
    (outputs := model(torch.ones(4))).register_hook(lambda gradient: gradient.clamp(-1, 1))
    outputs.sum().backward()


def by_assignment(run, model):
    model[0].weight.grad = torch.autograd.grad(mse(model), model[0].weight)[0]


@pytest.mark.parametrize(
    ("mode", "backward", "cause"),
    [
        ("fp16", through_another_model, "several wrapped models"),
        ("amp", with_a_hook, "a hook or retain_grad"),
        ("fp16", lambda run, model: (loss := mse(model), loss.retain_grad(), loss.backward()), "retain_grad"),
        ("fp16", by_assignment, "did not come from a call of backward"),
        ("fp16", lambda run, model: torch.amp.GradScaler("cpu").scale(mse(model)).backward(), "GradScaler"),
        ("fp16-lean", lambda run, model: mse(model).backward(), "no master weights"),
    ],
)
def test_a_loop_that_cannot_be_scaled_for_the_script_is_refused(mode, backward, cause):
    with Run("run", precision=mode) as run:
        run.wrap(model := mlp())
        backward(run, model)
        with pytest.raises(ValueError, match=cause):
            sgd(model).step()


def test_a_prompt_is_not_trained_through_a_frozen_model_without_the_scale():
    with Run("run", precision="fp16") as run:
        run.wrap(model := mlp().requires_grad_(False))
        model(prompt := nn.Parameter(torch.ones(4))).sum().backward()
        with pytest.raises(ValueError, match=r"wrapper\.step"):
            torch.optim.SGD([prompt]).step()


def test_a_loop_that_discards_what_overflowed_still_lowers_the_scale():
    with Run("run", precision="fp16") as run:
        run.wrap(model := Dot(0.0, 0.0), loss_scale=2**14)
        for _ in range(5):
            model.zero_grad()
            model(1, 8).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 100).isfinite():
                sgd(model).step()
    assert [skip["new_scale"] for skip in events("run", "skip")] == [2**13, 2**12] and model.w.tolist() == [-3, -24]


@pytest.mark.parametrize("mode", ["fp32", "fp16"])
def test_each_backward_pass_and_step_is_an_update_with_its_own_loss(mode):
    with Run("run", precision=mode) as run:
        run.wrap(model := Dot(1.0, 1.0))
        for weight in (1.0, -0.25, 0.5):
            model.zero_grad()
            model(1, 3).backward(torch.tensor(weight))
            sgd(model, 0).step()
    assert [step["loss"] for step in events("run", "step")] == [4, -1, 2]


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_step_skips_an_overflow(whole):
    torch.compiler.reset()
    with Run("run", precision="fp16") as run:
        run.wrap(model := mlp(), loss_scale=2**18)
        optimizer = torch.optim.Adam(model.parameters())
        step = optimizer.step if whole else torch.compile(lambda: optimizer.step(), backend="eager")

        def update(inputs):
            optimizer.zero_grad()
            (model(inputs) - 1).square().mean().backward()
            step()

        for inputs in torch.randn(12, 8, 4):
            (torch.compile(update, backend="eager") if whole else update)(inputs)
    assert 0 < summary("run")["skipped"] < 8 and flat(model.parameters()).isfinite().all()
    assert not torch._C._len_torch_dispatch_stack()


def test_a_new_run_finishes_one_that_was_left_open():
    model = Dot(0.0, 0.0)
    for name in ("first", "second"):
        (run := Run(name, precision="fp16").start()).wrap(model)
        model(1, 2).backward()
        sgd(model).step()
    run.finish()
    assert model.w.tolist() == [-2, -4] and summary("first")["updates"] == summary("second")["updates"] == 1


def test_a_step_inside_the_backward_pass_leaves_no_dispatch_mode_behind():
    with Run("run") as run:
        run.wrap(model := mlp())
        optimizers = {param: torch.optim.SGD([param]) for param in model.parameters()}
        for param in optimizers:
            param.register_post_accumulate_grad_hook(lambda param: optimizers[param].step())
        for _ in range(12):
            mse(model).backward()
    assert len(events("run", "step")) == 12 and not torch._C._len_torch_dispatch_stack()


def test_start_and_finish_leave_torch_as_it_was():
    before = torch.autograd._engine_run_backward, torch.amp.GradScaler.scale, sys.exit
    run = Run("run")
    with pytest.raises(InputError, match="never started"):
        run.finish()
    assert run.start() is run.start() is run
    run.wrap(model := mlp()).step(mse(model), sgd(model))
    run.finish()
    run.finish()
    assert summary("run")["status"] == "finished"
    assert before == (torch.autograd._engine_run_backward, torch.amp.GradScaler.scale, sys.exit)


LEFT_OPEN = """
import os, signal, sys, torch, fpharness
run = fpharness.Run("run").start()
run.wrap(model := torch.nn.Linear(2, 1))
model(torch.ones(2)).sum().backward()
torch.optim.SGD(model.parameters()).step()
run.validate(lambda batch: model(batch)[:, 0].square(), [torch.ones(4, 2)])
"""


@pytest.mark.parametrize(
    ("last_line", "status", "code"),
    [
        ("", "finished", 0),
        ("1 / 0", "failed", 1),
        ("sys.exit(3)", "failed", 3),
        ("signal.raise_signal(signal.SIGTERM)", "stopped", 128 + signal.SIGTERM),
    ],
)
def test_a_run_that_is_left_open_ends_as_its_process_does(last_line, status, code):
    done = subprocess.run([sys.executable, "-c", LEFT_OPEN + last_line], capture_output=True, text=True)
    assert (summary("run")["status"], done.returncode) == (status, code), done.stderr
