"""Adam's moments in 8 and 4 bits, and BF16 weights without masters."""

import io

import pytest
import torch
from torch import nn

from fpharness import Adam, wrap
from fpharness.kernels.cpu import availability
from fpharness.numerics.moments import MOMENT_FORMATS, Stored, decode, encode
from fpharness.numerics.rounding import RoundingGenerator
from fpharness.optim import adam_step
from fpharness.optim.adam_state import full_moments

small = pytest.mark.parametrize("moments", ["int8", "int4"])


@pytest.fixture(params=["kernel", "reference"])
def path(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(availability, "available", lambda: False)


def stepped(gradient, steps, shape=(64, 128), dtype=torch.float32, start=0.0, **options):
    torch.manual_seed(0)
    param = nn.Parameter(torch.full(shape, start, dtype=dtype))
    optimizer = Adam([param], **options)
    for step in range(steps):
        param.grad = gradient(step).expand(shape).to(dtype)
        optimizer.step()
    return param.detach(), optimizer.state[param]


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))


@small
def test_quantizing_the_moments_is_unbiased(moments):
    v = torch.logspace(-2.9, 0, 64).repeat(20_000)
    m, row, generator = (
        v.sqrt() * torch.linspace(-1, 1, 64).repeat(20_000),
        MOMENT_FORMATS[moments],
        RoundingGenerator(),
    )
    found = decode(Stored(row, *encode(m, v, row, 1.0, [generator.key(), generator.key()])))
    mean_m, mean_v = (moment.view(-1, 64).mean(0) for moment in found)
    torch.testing.assert_close(mean_v, v[:64], rtol=0.015, atol=0)
    torch.testing.assert_close(mean_m / v[:64].sqrt(), m[:64] / v[:64].sqrt(), rtol=0, atol=0.003)


@small
def test_v_does_not_stall_beside_a_large_value_in_its_block(path, moments):
    def gradient(step):
        return torch.tensor([1.0] + [0.5 if step < 100 else 0.0] * 63).repeat(2)

    found, exact = (full_moments(stepped(gradient, 400, moments=name)[1])[1] for name in (moments, "fp32"))
    assert found[:, 1:64].mean().item() == pytest.approx(exact[0, 1].item(), rel=0.02)


@small
@pytest.mark.parametrize("rare", [1e-2, 1e-4, 1e-12, 0.0])
def test_a_rare_value_beside_common_ones_takes_no_larger_step(path, moments, rare):
    sizes = torch.tensor([1.0, rare]).repeat(64)
    weight, _ = stepped(lambda step: torch.randn(64, 128) * sizes, 30, moments=moments, lr=1.0, eps=1e-20)
    assert weight[:, 1::2].abs().max() < 1.3 * weight[:, ::2].abs().max()
    assert rare or not weight[:, 1::2].any()


@small
@pytest.mark.parametrize("size", [1e-10, 1.0, 1e10])
def test_the_steps_follow_fp32s_at_any_size_of_gradient(path, moments, size):
    ours, exact = (
        stepped(lambda step: (torch.randn(67, 67) + 0.3) * size, 50, (67, 67), moments=name, eps=1e-20)[0]
        for name in (moments, "fp32")
    )
    assert 0 < (ours - exact).norm() / exact.norm() < {"int8": 0.03, "int4": 0.3}[moments]


def test_bf16_weights_lose_neither_small_steps_nor_their_decay(path):
    options = {"dtype": torch.bfloat16, "start": 0.75, "lr": 2e-5, "moments": "int8"}
    weight, _ = stepped(lambda step: torch.ones(()), 300, **options)
    assert 0.75 - weight.double().mean().item() == pytest.approx(300 * 2e-5, rel=0.03)
    weight, _ = stepped(lambda step: torch.zeros(()), 300, weight_decay=1.0, decoupled_weight_decay=True, **options)
    assert 0.75 - weight.double().mean().item() == pytest.approx(0.75 * 300 * 2e-5, rel=0.03)


@pytest.mark.parametrize(("moments", "most"), [("int8", 6.2), ("int4", 5.2)])
def test_bytes_per_parameter(moments, most):
    model = nn.Sequential(nn.Linear(500, 500), nn.Linear(500, 500))
    wrapper = wrap(model, "bf16-lean")
    optimizer = Adam(model.parameters(), moments=moments)
    wrapper.scale(model(torch.randn(4, 500)).square().mean()).backward()
    held = size_of(tensor for param in model.parameters() for tensor in (param, param.grad))
    assert wrapper.update(optimizer).applied and wrapper.loss_scale == 1
    held += size_of(tensor for state in optimizer.state.values() for tensor in state.values())
    assert most - 0.2 < held / sum(param.numel() for param in model.parameters()) < most


def trained(moments, steps, saved=None, mode="bf16-lean"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(70, 70), nn.Linear(70, 3))
    wrapper, optimizer = wrap(model, mode, loss_scale=8), Adam(model.parameters(), moments=moments)
    if saved is not None:
        weights, state = torch.load(io.BytesIO(saved))
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step in steps:
        wrapper.step(
            model(torch.randn(8, 70, generator=torch.Generator().manual_seed(step))).square().mean(), optimizer
        )
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    return model[0].weight, optimizer.state[model[0].weight], file.getvalue()


@small
@pytest.mark.parametrize("mode", ["bf16-lean", "fp32", "fp16-pure", "fp8"])
def test_a_resume_is_exact(path, moments, mode):
    resumed = trained(moments, range(3, 6), trained(moments, range(3), mode=mode)[2], mode)
    assert f"{moments}_codes" in resumed[1]
    torch.testing.assert_close(resumed[:2], trained(moments, range(6), mode=mode)[:2], rtol=0, atol=0)


@pytest.mark.parametrize(("first", "second"), [("fp32", "int8"), ("int8", "int4"), ("int8", "fp32")])
@pytest.mark.parametrize("mode", ["fp32", "fp16-pure"])
def test_a_loaded_state_takes_the_new_optimizers_format(path, first, second, mode):
    state = trained(second, [5], trained(first, range(5), mode=mode)[2], mode)[1]
    assert state.keys() == trained(second, [0], mode=mode)[1].keys() and state["step"] == 6
    found, exact = (full_moments(own)[1] for own in (state, trained("fp32", range(6), mode="fp32")[1]))
    assert (found - exact).norm() < 0.2 * exact.norm()


@small
def test_tensors_of_any_layout_step_alike_together_and_in_parts(monkeypatch, moments):
    def first_step():
        torch.manual_seed(0)
        params = [torch.randn(shape) for shape in ((65, 65), (3,), (128, 64), (9, 8, 8, 9))]
        params += [params[0].T, params[3].to(memory_format=torch.channels_last)]
        params = [nn.Parameter(param.clone()) for param in params]
        for param in params:
            param.grad = torch.randn_like(param)
        (optimizer := Adam(params, moments=moments)).step()
        for param in params:
            found = full_moments(optimizer.state[param])[1]
            assert (found - 0.001 * param.grad.square()).norm() < 0.2 * found.norm()
        return params

    fused = first_step()
    monkeypatch.setattr(availability, "available", lambda: False)
    for size in (2**20, 1024):
        monkeypatch.setattr(adam_step, "CPU_BUCKET", size)
        torch.testing.assert_close(first_step(), fused, rtol=0, atol=1e-6)


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="fp32, int8, int4, not 'int2'"):
        Adam([{"params": [nn.Parameter(torch.ones(1))], "moments": "int2"}])


@pytest.mark.parametrize("plain", [False, True])
def test_bf16_lean_adds_up_micro_batches_in_fp32(plain):
    wrapper = wrap(model := nn.Linear(1, 1, bias=False), "bf16-lean")
    for _ in range(2):
        model.zero_grad()
        for size in (256.0, *[0.5] * 8):
            loss = model(torch.tensor([size])).sum()
            (loss if plain else wrapper.scale(loss)).backward()
        assert model.weight.grad.item() == 260


def test_bf16_lean_refuses_an_optimizer_that_rounds_to_the_nearest():
    wrapper = wrap(model := nn.Linear(1, 1), "bf16-lean")
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(ValueError, match=r"Use fpharness\.Adam, or the mode bf16\."):
        wrapper.step(model(torch.ones(1)).sum(), optimizer)
    model(torch.ones(1)).sum().backward()
    with pytest.raises(ValueError, match=r"Use fpharness\.Adam"):
        optimizer.step()
    before = model.weight.clone()
    Adam(model.parameters(), lr=0.5).step()
    assert model.weight < before


def test_half_moments_from_torchs_adam_are_upcast_and_do_not_stall(path):
    param = nn.Parameter(torch.ones(8, dtype=torch.bfloat16))
    param.grad, theirs, ours = torch.ones_like(param), torch.optim.Adam([param]), Adam([param])
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    for _ in range(599):
        ours.step()
    assert ours.state[param]["exp_avg_sq"].tolist() == pytest.approx([1 - 0.999**600] * 8, rel=1e-3)


@small
def test_a_square_that_overflows_spoils_no_weight(path, moments):
    weight, _ = stepped(lambda step: torch.tensor([1e30 if step == 0 else 1.0] + [1.0] * 127), 3, moments=moments)
    assert weight.isfinite().all()


@pytest.mark.parametrize("mode", ["bf16-lean", "fp16-lean"])
def test_an_unwrapped_models_gradients_follow_its_type(mode):
    wrapper = wrap(model := nn.Linear(1, 1), mode, loss_scale=8)
    wrapper.step(model(torch.ones(1)).sum(), Adam(model.parameters()))
    wrapper.unwrap().double()(torch.ones(1).double()).sum().backward()
    assert model.weight.grad.dtype == torch.float64
