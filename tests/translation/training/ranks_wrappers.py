"""One of two ranks that use the wrappers in loops of their own, and compare them with a single process."""

import math
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

sys.path.append(str(Path(__file__).parents[2]))
from toys import Dot, batch, flat, mlp, mse, sgd

from fpharness import LAMB, Adam, wrap
from fpharness.numerics.tensors import whole

RANK = int(os.environ["RANK"])
OPTIONS = {"grad_clip": 0.5, "loss_scale": 256}
PLANTED = 2


def own_loss(model, step):
    loss = mse(model, 2 * step + RANK)
    if step == PLANTED and RANK == 1:
        loss.register_hook(lambda gradient: gradient * math.inf)
    return loss


def replicas(mode):
    wrapper = wrap(model := mlp(), mode, process_group=dist.group.WORLD, **OPTIONS)
    return wrapper, lambda step, optimizer: wrapper.step(own_loss(model, step), optimizer)


def ddp(mode):
    wrapper = wrap(model := DistributedDataParallel(mlp(RANK)), mode, **OPTIONS)
    return wrapper, lambda step, optimizer: wrapper.step(own_loss(model, step), optimizer)


def sharded(mode, gathered_in_half=True):
    half = mode == "fp16" and gathered_in_half
    policy = MixedPrecisionPolicy(torch.float16 if half else None, reduce_dtype=torch.float32)
    wrapper = wrap(model := fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,)), mp_policy=policy), mode, **OPTIONS)
    return wrapper, lambda step, optimizer: wrapper.step(own_loss(model, step), optimizer)


def stages(mode):
    wrapper = wrap(stage := mlp()[2:] if RANK else mlp()[:2], mode, layout="stages", **OPTIONS)

    def attempt(step, optimizer):
        for inputs, targets in (batch(2 * step), batch(2 * step + 1)):
            between = torch.empty(16, 16)
            if RANK == 0:
                dist.send((hidden := stage(inputs)).detach(), 1)
                dist.recv(between, 1)
                hidden.backward(between * (math.inf if step == PLANTED else 1))
            else:
                dist.recv(between, 0)
                wrapper.scale((stage(between.requires_grad_()) - targets).square().mean() / 2).backward()
                dist.send(between.grad, 0)
        return wrapper.update(optimizer)

    return wrapper, attempt


def follows_one_process(layout, mode):
    (wrapper, attempt), alone = layout(mode), wrap(mlp(), mode, **OPTIONS)
    ours, theirs = (LAMB(each.parameters(), lr=0.02, max_grad_norm=0.3) for each in (wrapper, alone))
    tolerance = 1e-5 if mode == "fp32" else 5e-3
    for step in range(5):
        loss = (mse(alone.model, 2 * step) + mse(alone.model, 2 * step + 1)) / 2
        expected, result = alone.step(loss * (math.inf if step == PLANTED else 1), theirs), attempt(step, ours)
        assert (result.skipped, result.new_scale) == (step == PLANTED, expected.new_scale)
        if result.applied:
            assert (result.loss, result.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=tolerance)
        else:
            assert "0.weight" in result.parameters
    weights = wrapper.full_state_dict()
    torch.testing.assert_close(
        weights, {name: alone.full_state_dict()[name] for name in weights}, rtol=0, atol=tolerance
    )
    if layout is not stages:
        dist.all_gather(both := [flat(weights.values()) for _ in range(2)], flat(weights.values()))
        assert torch.equal(*both)


def a_sum_that_would_overflow_in_half_does_not():
    wrapper = wrap(Dot(0.0, 0.0), "fp16", loss_scale=1, process_group=dist.group.WORLD)
    assert wrapper.step(wrapper.model(60000, RANK), sgd(wrapper, 0.5)).applied
    assert wrapper.fp32_params[0].tolist() == [-30000, -0.25]


def a_rank_without_a_batch_takes_part():
    wrapper = wrap(Dot(0.0, 0.0), "fp16", process_group=dist.group.WORLD)
    result = wrapper.update(sgd(wrapper)) if RANK else wrapper.step(wrapper.model(2, 4), sgd(wrapper))
    assert result.applied and wrapper.fp32_params[0].tolist() == [-1, -2]


def a_tied_weight_gets_both_gradients_and_counts_once():
    wrapper = wrap(Dot(0.0, 0.0), "fp16", process_group=dist.group.WORLD, tied=["w"])
    assert wrapper.step(wrapper.model(3, 0) if RANK else wrapper.model(0, 4), sgd(wrapper)).grad_norm == pytest.approx(
        5
    )
    assert wrapper.fp32_params[0].tolist() == [-3, -4]


def an_earlier_stage_adds_its_micro_batches_in_fp32():
    wrapper = wrap(Dot(0.0, 0.0), "fp16", loss_scale=1, layout="stages")
    for value in (2048, 1, 1):
        (wrapper.scale(wrapper.model(0, 1)) if RANK else wrapper.model(value, 0)).backward()
    wrapper.update(sgd(wrapper))
    assert wrapper.fp32_params[0].tolist() == ([0, -3] if RANK else [-2050, 0])


def stages_of_which_only_one_would_scale_are_refused():
    wrapper = wrap(model := mlp(), "fp32", layers={"0": "fp16"} if RANK else None, process_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="must all have the same"):
        wrapper.step(mse(model), sgd(wrapper))


def a_layout_that_is_named_is_not_guessed():
    """Alike stages that each have a loss would pass for replicas."""
    for layout, expected in (("stages", [-2 - RANK, 0]), ("replicas", [-2.5, 0])):
        wrapper = wrap(Dot(0.0, 0.0), "fp16", layout=layout)
        wrapper.step(wrapper.model(2 + RANK, 0), sgd(wrapper))
        assert wrapper.fp32_params[0].tolist() == expected
    for options in ({"layout": "replicas"}, {"process_group": dist.group.WORLD}):
        wrapper = wrap(Dot(*[0.0] * (2 + RANK)), "fp16", **options)
        with pytest.raises(ValueError, match=r'different parameters.*layout="stages"'):
            wrapper.update(sgd(wrapper))
    with pytest.raises(ValueError, match="not sharded"):
        wrap(Dot(), "fp16", layout="shards")


def shards_that_are_gathered_in_fp32_compute_in_the_mode():
    follows_one_process(lambda mode: sharded(mode, gathered_in_half=False), "fp16")
    wrap(model := fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,))), "fp16", fp32_outputs=False)
    assert model(batch()[0]).dtype == torch.float16


def grad_is_true_and_averaged_before_the_update(layout):
    model = DistributedDataParallel(mlp()) if layout is ddp else fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,)))
    wrapper, alone = wrap(model, "fp16", **OPTIONS), mlp()
    ((mse(alone, 0) + mse(alone, 1)) / 2).backward()
    for param in wrapper.parameters() if RANK == 0 and layout is ddp else ():  # as a logger on one rank does
        param.register_hook(lambda gradient: None)
    for _ in range(2):
        wrapper.scale(mse(model, RANK) / 2).backward()
    found = [whole(param.grad) for param in wrapper.parameters()]
    torch.testing.assert_close(found, [param.grad for param in alone.parameters()], rtol=0, atol=3e-3)
    wrapper.zero_grad()
    mse(model, RANK).backward()
    with pytest.raises(ValueError, match="without the loss scale"):
        wrapper.update(sgd(wrapper))


def what_ddp_has_not_averaged_the_wrapper_does():
    for mode, syncing in (("fp16", True), ("fp16", False), ("fp16-lean", True)):
        wrapper, outside = wrap(model := DistributedDataParallel(Dot(0.0, 0.0)), mode), Dot(0.0)
        with nullcontext() if syncing else model.no_sync():
            loss = model(6 * RANK, 0) + outside(8 * RANK)
        assert wrapper.step(loss, Adam([*model.parameters(), outside.w])).grad_norm == pytest.approx(5)


def ranks_stay_together_where_ddp_only_seems_to_average():
    wrapper = wrap(model := DistributedDataParallel(Dot(0.0, 0.0).bfloat16()), "bf16")
    wrapper.step(model(6 * RANK, 0), sgd(wrapper))
    assert model.module.w.tolist() == [-3, 0]
    wrapper = wrap(model := DistributedDataParallel(Dot(0.0, 0.0)), "bf16")
    (model.module.w.grad,) = torch.autograd.grad(wrapper.scale(model(6 * RANK, 0)), model.module.w)
    wrapper.update(sgd(wrapper))
    assert model.module.w.tolist() == [-3, 0]


def an_overflow_is_skipped_by_all_though_ddp_came_after_the_wrapper():
    wrapper = wrap(model := Dot(0.0, 0.0), "fp16")
    wrapper.scale((ddp := torch.nn.parallel.DistributedDataParallel(model))(1, 100 if RANK else 1)).backward()
    torch.nn.utils.clip_grad_value_(ddp.parameters(), 1)
    assert wrapper.update(sgd(wrapper)).skipped


def a_plain_loop_that_would_not_average_is_refused():
    wrap(model := Dot(), "bf16", layout="replicas")
    model(RANK, 1).backward()
    with pytest.raises(ValueError, match="between ranks"):
        sgd(model).step()


def a_sharded_lstm_never_moves_its_weights():
    """On a GPU, flattening would cut them off from the buffer that fully_shard gathers into."""
    wrap(model := fully_shard(torch.nn.LSTM(4, 4), mesh=init_device_mesh("cpu", (2,))), "fp32")
    with mock.patch.object(torch.nn.RNNBase, "flatten_parameters") as flatten:
        model(batch()[0])
    flatten.assert_not_called()


def ranks_agree_on_the_history_of_delayed_scales():
    wrapper = wrap(model := DistributedDataParallel(torch.nn.Linear(4, 4)), "fp8-delayed")
    wrapper.step(model(torch.full((2, 4), 3.0 + RANK)).sum(), sgd(wrapper))
    assert wrapper.state_dict()["amax_history"]["peaks"]["/inputs"] == [(1, 4.0)]


dist.init_process_group("gloo", Path("rendezvous").absolute().as_uri(), world_size=2, rank=RANK)
for each_layout in (replicas, ddp, sharded, stages):
    for each_mode in ("fp32", "fp16", "amp"):
        follows_one_process(each_layout, each_mode)
a_sum_that_would_overflow_in_half_does_not()
a_rank_without_a_batch_takes_part()
a_tied_weight_gets_both_gradients_and_counts_once()
an_earlier_stage_adds_its_micro_batches_in_fp32()
an_overflow_is_skipped_by_all_though_ddp_came_after_the_wrapper()
stages_of_which_only_one_would_scale_are_refused()
a_layout_that_is_named_is_not_guessed()
shards_that_are_gathered_in_fp32_compute_in_the_mode()
grad_is_true_and_averaged_before_the_update(ddp)
grad_is_true_and_averaged_before_the_update(sharded)
what_ddp_has_not_averaged_the_wrapper_does()
ranks_stay_together_where_ddp_only_seems_to_average()
a_plain_loop_that_would_not_average_is_refused()
a_sharded_lstm_never_moves_its_weights()
ranks_agree_on_the_history_of_delayed_scales()
dist.destroy_process_group()
