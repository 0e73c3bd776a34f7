"""The code paths that a GPU takes, as far as they can be run on a CPU."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from toys import flat, mlp, mse, sgd

from fpharness import Adam, wrap
from fpharness.kernels.backends import hardware
from fpharness.kernels.backends.cuda_switches import cuda_switches, switch_for_this_backward_pass
from fpharness.kernels.ops.dropout import dropout
from fpharness.kernels.ops.multi_head_attention import multi_head_attention
from fpharness.numerics.plans import Plan
from fpharness.precision.scaler import LossScaler
from fpharness.precision.skips import SkipRecord
from fpharness.precision.update import Wrapper
from fpharness.translation.training.feed import seed_generators

GPU = torch.device("cuda")


def on_both_branches(monkeypatch, work):
    found = []
    for cpu_types in ({"cpu"}, set()):
        monkeypatch.setattr(hardware, "CPU_TYPES", cpu_types)
        torch.manual_seed(0)
        found.append(work())
    return found


def switches():
    backends = torch.backends
    return backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.cudnn.rnn.fp32_precision == "tf32"


@pytest.mark.parametrize(
    ("mode", "layers", "expected"),
    [
        ("fp32", {}, (False, False, False)),
        ("tf32", {}, (True, True, True)),
        ("amp", {}, (False, False, False)),
        ("bf16", {}, (False, True, True)),
        ("bf16", {"0": "fp32"}, (False, False, False)),
    ],
)
def test_both_sets_of_tf32_switches_are_set_and_put_back(mode, layers, expected):
    before = switches()
    with cuda_switches(Plan.parse(mode, layers), GPU):
        assert switches() == expected
    assert switches() == before


@pytest.fixture
def matmuls():
    """torch's two back ends that have a matmul precision, which is reset afterwards."""
    yield (backends := (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul))
    torch.set_float32_matmul_precision("highest")
    for backend in backends:
        backend.fp32_precision = "none"


@pytest.mark.parametrize("chosen", ["highest", "high", "medium"])
@pytest.mark.parametrize(("mode", "inside"), [("bf16", "highest"), ("tf32", "high")])
def test_the_users_matmul_precision_stays_readable_and_is_put_back(matmuls, chosen, mode, inside):
    torch.set_float32_matmul_precision(chosen)
    before = [backend.fp32_precision for backend in matmuls]
    with cuda_switches(Plan.parse(mode), GPU):
        assert torch.get_float32_matmul_precision() == inside  # Inductor's autotuner reads it
    assert torch.get_float32_matmul_precision() == chosen
    assert [backend.fp32_precision for backend in matmuls] == before


def test_tf32_that_the_user_set_in_the_newer_way_is_turned_off_and_put_back(matmuls):
    (matmul := matmuls[0]).fp32_precision = "tf32"
    with cuda_switches(Plan.parse("fp32"), GPU):
        assert not matmul.allow_tf32
    assert matmul.fp32_precision == "tf32"


def test_cublas_sums_in_fp32_within_a_pass():
    def half_sums():
        matmul = torch.backends.cuda.matmul
        return matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction

    with cuda_switches(Plan.parse("amp"), GPU):
        assert half_sums() == (False, False)
    assert half_sums() == (True, True)


def test_a_callers_own_backward_pass_gets_the_switches_too():
    before, seen, leaf = switches(), [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(switches()))
    (loss := leaf * 2).register_hook(lambda _: switch_for_this_backward_pass(Plan.parse("tf32"), GPU))
    loss.backward()
    assert seen == [(True, True, True)] and switches() == before != seen[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_dropout_gives_the_same_values_and_gradients(monkeypatch, dtype):
    def work():
        values = torch.randn(30, 7).to(dtype).requires_grad_()
        return flat([outputs := dropout(values, 0.3, hashed=False), *torch.autograd.grad(outputs.sum(), values)])

    assert torch.equal(*on_both_branches(monkeypatch, work))


@pytest.mark.parametrize("mode", ["fp32", "fp16", "amp", "bf16"])
def test_the_update_is_the_same(monkeypatch, mode):
    def work():
        wrapper = wrap(model := mlp(), mode, grad_clip=0.1, loss_scale=64)
        assert wrapper.step(mse(model), sgd(wrapper)).applied
        return flat(wrapper.parameters())

    torch.testing.assert_close(*on_both_branches(monkeypatch, work), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("dtype", "half_moments"), [(torch.float32, False), (torch.float32, True), (torch.float16, True)]
)
def test_adam_gives_the_same_step_in_buckets_as_tensor_by_tensor(monkeypatch, dtype, half_moments):
    def work():
        params = [nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in ((3, 2), (5,), (2, 2))]
        optimizer = Adam(params, lr=0.05, weight_decay=0.01, half_moments=half_moments)
        for step in range(6):
            for param, size in zip(params, (0.01, 100, 1), strict=True):
                param.grad = (size * torch.randn(param.shape)).to(dtype) if step or size != 1 else None
            optimizer.step()
        return flat(params), torch.tensor([optimizer.state[param].get("moment_scale", 0) for param in params])

    torch.testing.assert_close(*on_both_branches(monkeypatch, work), rtol=0, atol=4e-3 if half_moments else 1e-6)


class Launches(TorchDispatchMode):
    """Counts the operations that do arithmetic or move data. Views launch nothing."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view and "shallow_copy" not in str(func) and "empty" not in str(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", ["fp32", "fp16", "amp", "bf16", "amp-bf16", "fp16-lean", "fp16-pure", "bf16-lean"])
def test_the_trainers_update_makes_as_many_launches_for_12_layers_as_for_2(monkeypatch, mode):
    monkeypatch.setattr(hardware, "CPU_TYPES", set())
    counts, plan = [], Plan.parse(mode)
    for layers in (2, 12):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 1030), nn.Linear(1030, 4)) for _ in range(layers)))
        wrapper = Wrapper(
            model,
            plan,
            1e-3,
            SkipRecord(LossScaler(init_scale=8) if plan.scaled else None),
            watched=False,
            exposed=False,
        )
        optimizer = (
            Adam(wrapper.parameters(), moments="int8" if mode == "bf16-lean" else "fp32")
            if plan.masterless
            else torch.optim.Adam(wrapper.parameters(), fused=True)
        )
        for _ in range(2):
            wrapper.step(mse(model), optimizer, update=False)
            with Launches() as launches:
                assert wrapper.update(optimizer).applied
        counts.append(launches.count)
    assert counts[0] == counts[1] > 0


def test_half_precision_copies_take_one_launch_and_give_the_same_update(monkeypatch):
    def work():
        (model := mlp()).unused = nn.Parameter(torch.ones(1))
        wrapper = Wrapper(model, Plan.parse("bf16"), None, SkipRecord(None), watched=False, exposed=False)
        with Launches() as launches, wrapper.compute():
            assert {tensor.dtype for layer in model[::2] for tensor in (layer.weight, layer.bias)} == {torch.bfloat16}
        assert wrapper.step(mse(model), sgd(wrapper)).applied
        return launches.count, flat(model.parameters()).tolist()

    singly, together = on_both_branches(monkeypatch, work)
    assert (singly[0], together[0]) == (4, 1) and singly[1] == pytest.approx(together[1], abs=2e-3)


def test_attention_on_a_gpu_avoids_cudnn(monkeypatch, without_kernels):
    seen, attention = [], F.scaled_dot_product_attention

    def watched(*args, **kwargs):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    on_both_branches(monkeypatch, lambda: multi_head_attention(*torch.randn(3, 1, 2, 4), 2))
    assert seen == [True, False]


def test_the_runs_own_gpu_is_seeded_and_not_the_current_one(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "device", lambda device: calls.append(device) or nullcontext())
    monkeypatch.setattr(torch.cuda, "manual_seed", calls.append)
    seed_generators(7, second := torch.device("cuda:1"))
    assert calls == [second, 7]
