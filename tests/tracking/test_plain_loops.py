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
def test_it_trains_skips_and_is_logged_as_the_wrappers_own_loop_is(mode, set_to_none):
    def optimizers(model):
        return [torch.optim.AdamW(model[0].parameters(), 0.01), torch.optim.SGD(model[2].parameters(), 0.1, 0.9)]

    with Run("run", precision=mode) as run:
        run.wrap(model := mlp(), loss_scale=2**19, grad_clip=0.5)
        ours = optimizers(model)
        for seed in range(10):
            mse(model, 99).backward()  # which is dropped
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


@pytest.mark.parametrize("mode", ["fp16", "fp16-lean"])
def test_a_loss_that_cannot_be_scaled_for_the_script_is_refused(mode):
    with Run("run", precision=mode) as run, pytest.raises(ValueError, match=r"wrapper\.step"):
        first, second = nn.Linear(4, 4), mlp()
        for model in (first, second) if mode == "fp16" else (second,):
            run.wrap(model)
        second(first(torch.ones(4))).sum().backward()
        sgd(second).step()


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
