import copy
import inspect
import io
import pickle
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from toys import CPU_MODES, Dot, batch, flat, mlp, mse, sgd

from fpharness import SAM, Adam, FP16Optimizer, wrap


def test_the_models_parameters_are_the_masters_and_a_pass_uses_their_roundings():
    model = Dot(1.0001, 1e-9)
    optimizer, wrapper = sgd(model), FP16Optimizer(model)
    assert [model(1, 0), model(0, 1)] == [1, 0]
    assert wrapper.fp32_params[0] is model.w and torch.equal(model.state_dict()["w"], torch.tensor([1.0001, 1e-9]))
    wrapper.step(model(1, 0), optimizer)
    assert model.w[0].item() == pytest.approx(1e-4, rel=1e-3)


def test_torchs_moving_average_takes_steps_that_bf16_could_not():
    wrap(model := Dot(1.0), "bf16")
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    for value in (1.0, *[2.0] * 100):
        model.w.data.fill_(value)
        average.update_parameters(model)
    assert average.module.w.item() == pytest.approx(2 - 0.999**100, rel=1e-5)


WRITES = {
    "in place": lambda layer: layer.weight.mul_(1 - 1e-4),
    "data": lambda layer: layer.weight.data.mul_(1 - 1e-4),
    "detach": lambda layer: layer.weight.detach().mul_(1 - 1e-4),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data * 0.5),
    "listed": lambda layer: [param.data.mul_(0.5) for param in layer.parameters()],
    "item": lambda layer: layer.weight.__setitem__(0, 3.0001),
    "from itself": lambda layer: layer.weight.copy_(layer.weight.clamp(-2, 2)),
    "data from itself": lambda layer: layer.weight.data.copy_(layer.weight.clamp(-2, 2)),
    "new data from itself": lambda layer: setattr(layer.weight, "data", layer.weight.clamp(-2, 2)),
    "view": lambda layer: layer.weight[0].zero_(),
    "init": lambda layer: nn.init.constant_(layer.bias, 2),
    "tied again": lambda layer: setattr(layer, "weight", layer.weight),
    "attribute": lambda layer: layer.weight.data.add_(
        vars(layer.weight).setdefault("calls", []).append(0) or len(layer.weight.calls)
    ),
}


@pytest.mark.parametrize("write", WRITES)
def test_what_a_forward_pass_writes_to_a_weight_reaches_the_master_and_the_next_matmul(write):
    class Writing(nn.Linear):
        def forward(self, inputs):
            weight = self.weight
            with torch.no_grad():
                WRITES[write](self)
            return nn.functional.linear(inputs, weight, self.bias)

    model, inputs = Writing(4, 2), batch()[0]
    plain, params = copy.deepcopy(model), list(model.parameters())
    wrap(model, "bf16")
    for _ in range(3):
        torch.testing.assert_close(model(inputs), plain(inputs), rtol=0.02, atol=0.1)
    assert torch.equal(flat(params), flat(plain.parameters())) and model.weight is params[0]


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_inside_compute_is_seen_by_the_next_pass(fused):
    wrapper = wrap(model := Dot(), "bf16")
    optimizer = torch.optim.SGD(model.parameters(), 1, fused=fused)
    with wrapper.compute():
        assert [wrapper.step(model(1, 0), optimizer).loss for _ in range(3)] == [1, 0, -1]


def test_a_checkpoint_with_rounded_weights_beside_the_masters_resumes_exactly():
    wrapper, masters = FP16Optimizer(model := mlp(1)), mlp().state_dict()
    model.load_state_dict(mlp().half().state_dict())
    wrapper.load_state_dict(wrapper.state_dict() | {"masters": masters})
    torch.testing.assert_close(model.state_dict(), masters, rtol=0, atol=0)


def test_updates_too_small_for_half_add_up_in_the_masters():
    wrapper = FP16Optimizer(Dot())
    for _ in range(100):
        wrapper.step(wrapper.model(1, 0), sgd(wrapper, 1e-4))
    assert wrapper.model.w[0].item() == pytest.approx(0.99, abs=3e-4)


@pytest.mark.parametrize("mode", ["fp16", "bf16", "fp16-pure"])
def test_batch_norm_keeps_fp32_statistics(mode):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    wrapper = wrap(model, mode, loss_scale=64)
    assert wrapper.step(mse(model), Adam(wrapper.parameters())).applied
    with wrapper.compute():
        assert [t.element_size() for t in (model[1].running_var, model[1].weight, model[0].weight)] == [4, 4, 2]
    assert model[1].running_mean.abs().min() > 0


@pytest.mark.parametrize("sam", [False, True])
@pytest.mark.parametrize("mode", CPU_MODES)
def test_state_dicts_give_an_exact_resume(mode, sam):
    def build(seed):
        wrapper = wrap(mlp(seed), mode, loss_scale=2**17, dls_upscale_interval=3)
        optimizer = Adam(wrapper.parameters(), lr=0.01)
        return wrapper.model, wrapper, SAM(optimizer, interval=3) if sam else optimizer

    def train(model, wrapper, optimizer, seeds):
        return [wrapper.step(lambda seed=seed: mse(model, seed), optimizer).new_scale for seed in seeds]

    first, second, file = build(0), build(1), io.BytesIO()
    train(*first, range(8))
    torch.save([part.state_dict() for part in first], file)
    for part, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    assert train(*first, range(8, 16)) == train(*second, range(8, 16))
    assert torch.equal(flat(first[1].parameters()), flat(second[1].parameters()))


@pytest.mark.parametrize("how", ["full", "initialize"])
def test_the_optimizer_keeps_working_after_weights_are_loaded(how):
    wrapper = FP16Optimizer(Dot())
    optimizer, state = sgd(wrapper), {"w": torch.tensor([5.0, 6.0])}
    if how == "full":
        wrapper.load_full_state_dict(state)
    else:
        wrapper.model.load_state_dict(state)
        wrapper.initialize_model(wrapper.model)
    wrapper.step(wrapper.model(1, 2), optimizer)
    assert wrapper.model.w.tolist() == [4, 4]


def test_weights_that_do_not_fit_are_refused_whole():
    wrapper = FP16Optimizer(mlp())
    with pytest.raises(ValueError, match=r"2\.bias has another shape"):
        wrapper.load_full_state_dict(mlp(1).state_dict() | {"2.bias": torch.zeros(2)})
    assert torch.equal(flat(wrapper.parameters()), flat(mlp().parameters()))


@pytest.mark.parametrize("mode", ["fp16", "amp", "bf16"])
def test_unwrap_gives_a_plain_fp32_model_that_the_optimizer_still_trains(mode):
    model = mlp()
    model.register_buffer("table", torch.tensor([1.0001]))
    original = copy.deepcopy(model)
    wrapper = wrap(model, mode)
    optimizer = sgd(wrapper, 0.1)
    assert wrapper.unwrap() is model
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert torch.equal(mse(model), mse(original))
    mse(model).backward()
    optimizer.step()
    assert mse(model) < mse(original)


@pytest.mark.parametrize("mode", ["fp16", "amp"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_is_independent(mode, duplicate):
    wrapper = wrap(model := mlp(), mode, loss_scale=64)
    twin, before = duplicate(model), mse(model)
    wrapper.step(mse(model), sgd(wrapper, 0.1))
    assert mse(twin) == before != mse(model)


def test_inputs_are_not_rounded_and_outputs_come_back_in_fp32():
    @dataclass(frozen=True)
    class Output:
        values: list
        ids: torch.Tensor

    class Model(nn.Linear):
        def forward(self, inputs, *, ids):
            assert inputs["x"].dtype == torch.float64
            return Output([super().forward(inputs["x"])], ids)

    FP16Optimizer(model := Model(4, 1))
    output = model.forward({"x": batch()[0].double()}, ids=torch.arange(2))
    assert (output.values[0].dtype, output.ids.dtype) == (torch.float32, torch.int64)
    assert list(inspect.signature(model.forward).parameters) == ["inputs", "ids"]


@pytest.mark.parametrize(("mode", "dtype"), [("fp32", torch.float32), ("amp", torch.float16), ("bf16", torch.bfloat16)])
def test_compute_serves_other_methods_and_ends_with_its_block(mode, dtype):
    wrapper = wrap(model := mlp(), mode)
    with wrapper.compute():
        assert model[0](batch()[0]).dtype == dtype
    with pytest.raises(RuntimeError):
        model(torch.ones(3))
    assert (torch.ones(2) @ torch.ones(2, 2)).dtype == torch.float32


def test_an_overflowed_batch_does_not_ruin_running_statistics():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    wrapper = FP16Optimizer(model, loss_scale=64)
    wrapper.step(mse(model), sgd(wrapper, 0))
    before = model[1].running_var.clone()
    assert wrapper.step(model(batch()[0] * 1e6).mean(), sgd(wrapper)).skipped
    assert torch.equal(model[1].running_var, before)


def test_replaced_parameters_are_an_error_and_unfrozen_ones_are_seen():
    wrapper = FP16Optimizer(model := mlp().requires_grad_(False))
    model[2].requires_grad_(True)
    assert [name for name, param in wrapper.named_parameters() if param.requires_grad] == ["2.weight", "2.bias"]
    model[2] = nn.Linear(16, 1)
    with pytest.raises(ValueError, match="replaced"):
        wrapper.step(mse(model), sgd(wrapper))


def test_a_copy_keeps_the_mode_until_it_is_unwrapped():
    FP16Optimizer(model := Dot(1.0001))
    twin = copy.deepcopy(model)
    assert twin(1) == 1 != wrap(twin, "fp32").unwrap()(1)
    assert model(1) == 1
