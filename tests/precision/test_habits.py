"""A loop that is right in FP32 is right after wrapping, or stops with a message that names the cause."""

import copy
import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune
from toys import CPU_MODES, MAIN_MODES, Dot, batch, flat, mlp, mse, sgd

from fpharness import LAMB, SAM, Adam, FP16Optimizer, GradBalancer, wrap

main_modes = pytest.mark.parametrize("mode", MAIN_MODES)
every_mode = pytest.mark.parametrize("mode", CPU_MODES)


class Plain:
    """The habits in plain torch. ``masters`` are what the optimizer holds, which here are the model's own."""

    def __init__(self):
        self.model = mlp()
        self.masters = self.build()
        self.optimizer = torch.optim.SGD(self.masters, 0.05, momentum=0.5)

    def build(self):
        return list(self.model.parameters())

    def accumulate(self, n):
        mse(self.model, n).backward()

    by_hand = accumulate

    def step(self, n):
        self.accumulate(n)
        self.optimizer.step()
        self.model.zero_grad()

    def zero_optimizer(self, n):
        self.optimizer.zero_grad(set_to_none=n % 2 == 0)

    def zero_model(self, n):
        self.model.zero_grad(set_to_none=n % 2 == 0)

    def zero_layer(self, n):
        self.model[n % 2 * 2].zero_grad()

    def load(self, n):
        self.model.load_state_dict(mlp(n).state_dict())

    def clamp(self, n):
        list(self.model.parameters())[n % 4].data.clamp_(-0.25, 0.25)

    def prune(self, n):
        with torch.no_grad():
            self.model[0].weight[n % 16] = 0

    def replace_data(self, n):
        self.model[2].weight.data = torch.full((1, 16), n / 64).to(self.model[2].weight)

    def write_master(self, n):
        self.masters[n % 4].data.view(-1)[0] = n / 32

    def freeze(self, n):
        self.model.zero_grad()
        (self.masters if n % 2 else list(self.model.parameters()))[n % 3].requires_grad_(n > 4)

    def clip(self, n):
        nn.utils.clip_grad_norm_(self.model.parameters(), (n + 1) / 8)

    def decay(self, n):
        for param in self.model.parameters():
            param.data.mul_(1 - n * 1e-4)

    def wrap_again(self, n):
        self.model.zero_grad()

    def weights(self):
        return flat(self.model.state_dict().values())


class Wrapped(Plain):
    def __init__(self, mode):
        self.mode = mode
        super().__init__()

    def build(self):
        self.wrapper = wrap(self.model, self.mode, loss_scale=256)
        return self.wrapper.fp32_params

    def accumulate(self, n):
        self.wrapper.step(mse(self.model, n), self.optimizer, update=False)

    def by_hand(self, n):
        self.wrapper.scale(mse(self.model, n)).backward()

    def step(self, n):
        assert self.wrapper.step(mse(self.model, n), self.optimizer).applied

    def wrap_again(self, n):
        self.model.zero_grad()
        self.build()

    def weights(self):
        return flat(self.wrapper.full_state_dict().values())


HABITS = """accumulate by_hand step step zero_optimizer zero_model zero_layer load clamp prune replace_data
write_master freeze clip decay wrap_again"""


@pytest.mark.parametrize(("mode", "tolerance"), [("fp32", 1e-6), ("fp16", 2e-3), ("amp", 2e-3), ("bf16", 2e-2)])
@given(habits=st.lists(st.tuples(st.sampled_from(HABITS.split()), st.integers(0, 9)), min_size=8, max_size=20))
def test_a_wrapped_model_follows_its_plain_twin_through_any_habits(mode, tolerance, habits):
    twins = Plain(), Wrapped(mode)
    for name, n in (*habits, ("step", 0)):
        for twin in twins:
            getattr(twin, name)(n)
    torch.testing.assert_close(twins[1].weights(), twins[0].weights(), rtol=0, atol=tolerance)


def test_the_model_is_saved_and_traced_with_what_was_written_to_the_masters():
    wrapper = FP16Optimizer(model := nn.Linear(1, 1, bias=False))
    wrapper.fp32_params[0].data.fill_(3)
    assert model.state_dict()["weight"] == 3 == torch.jit.trace(model, torch.ones(1))(torch.ones(1))


@main_modes
def test_a_hook_on_the_wrappers_parameters_is_called(mode):
    wrapper = wrap(model := Dot(), mode)
    wrapper.fp32_params[0].register_hook(lambda gradient: gradient * torch.tensor([1, 0]))
    assert wrapper.step(model(3, 4), sgd(wrapper)).grad_norm == 3


def test_weights_swapped_out_for_an_evaluation_come_back_exact():
    wrapper = FP16Optimizer(model := Dot(1.0001, 2.0001))
    kept = model.w.data.clone()
    model.w.data.zero_()
    assert model(1, 1) == 0
    model.w.data.copy_(kept)
    assert wrapper.fp32_params[0].tolist() == pytest.approx([1.0001, 2.0001], rel=1e-7)


@main_modes
@pytest.mark.parametrize(
    "habit",
    [
        lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
        lambda model: nn.utils.vector_to_parameters(torch.linspace(-1, 1, 97), model.parameters()),
        lambda model: model.apply(lambda layer: isinstance(layer, nn.Linear) and nn.init.constant_(layer.bias, 0.5)),
    ],
)
def test_torchs_own_tools_work_after_wrapping(mode, habit):
    wrapper, plain = wrap(model := mlp(), mode, loss_scale=64), mlp()
    optimizers = sgd(wrapper, 0.02), torch.optim.SGD(plain.parameters(), 0.02)
    habit(model), habit(plain)
    for seed in range(3):
        wrapper.step(mse(model, seed), optimizers[0])
        optimizers[1].zero_grad()
        mse(plain, seed).backward()
        optimizers[1].step()
    wrapper.load_state_dict(wrapper.state_dict())
    wrapper.load_full_state_dict(wrapper.full_state_dict())
    torch.testing.assert_close(wrapper.full_state_dict(), dict(plain.state_dict()), rtol=0, atol=2e-3)


def test_an_embedding_that_renormalizes_itself_stays_renormalized():
    wrapper = FP16Optimizer(model := nn.Embedding(2, 64, max_norm=1))
    wrapper.step(model(torch.tensor([0])).sum(), sgd(wrapper, 0))
    assert wrapper.fp32_params[0].norm(dim=1).tolist() == [pytest.approx(1, abs=1e-2), pytest.approx(8, abs=2)]


@every_mode
@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("to_none", [False, True])
@pytest.mark.parametrize("side", ["optimizer", "model"])
def test_zero_grad_drops_the_gradients_and_the_loss(mode, balanced, to_none, side):
    wrapper = wrap(model := Dot(), mode, loss_scale=64, balancer=GradBalancer() if balanced else None)
    optimizer = SAM(Adam(wrapper.parameters()), rho=0)
    for values in ((0, math.inf), (0, 8)):
        wrapper.step(lambda values=values: {"a": model(*values)}, optimizer, update=False)
    (optimizer if side == "optimizer" else model).zero_grad(to_none)
    result = wrapper.step(lambda: {"a": model(1, 0)}, optimizer)
    assert (result.loss, result.grad_norm) == pytest.approx((1, 1), rel=1e-3)


@main_modes
def test_zero_grad_between_the_loss_and_its_backward_pass_keeps_that_loss(mode):
    wrapper = wrap(model := Dot(), mode)
    wrapper.step(model(0, 5), optimizer := sgd(wrapper), update=False)
    scaled = wrapper.scale(model(2, 0))
    optimizer.zero_grad()
    scaled.backward()
    result = wrapper.update(optimizer)
    assert (result.loss, result.grad_norm) == (2, 2)


@pytest.mark.parametrize("modes", [("fp16", "fp16"), ("amp", "fp32"), ("bf16", "fp16")])
@pytest.mark.parametrize("together", [False, True])
def test_one_loss_trains_two_wrapped_models_whose_scales_differ(modes, together):
    first, second = wrap(Dot(0.0), modes[0], loss_scale=4), wrap(Dot(0.0), modes[1], loss_scale=512)
    loss, optimizers = first.model(2) + second.model(3), [sgd(first), sgd(second)]
    first.step(loss, optimizers if together else optimizers[0])
    if not together:
        second.update(optimizers[1])
    assert [first.model(1), second.model(1)] == [-2, -3]


def test_two_models_that_share_a_layer_share_its_master():
    shared = nn.Linear(4, 4)
    wrappers = [FP16Optimizer(nn.Sequential(shared, nn.Linear(4, 1)), loss_scale=s) for s in (8, 64)]
    assert wrappers[0].fp32_params[0] is wrappers[1].fp32_params[0]
    for wrapper in wrappers:
        plain = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        plain.load_state_dict(wrapper.full_state_dict())
        expected = flat(torch.autograd.grad(mse(plain), list(plain.parameters()))).norm().item()
        assert wrapper.step(mse(wrapper.model), sgd(wrapper, 0.1)).grad_norm == pytest.approx(expected, rel=5e-3)


def test_a_graph_through_layers_that_were_not_stepped_stays_usable():
    wrapper = FP16Optimizer(model := mlp(), loss_scale=64)
    front, back = (torch.optim.SGD(wrapper.fp32_params[i : i + 2], 0.1) for i in (0, 2))
    with wrapper.compute():
        hidden = model[:2](batch()[0].requires_grad_())
        wrapper.step(model[2](hidden.detach()).mean(), back)
        assert wrapper.step(model[2](hidden).mean(), front).applied


@pytest.mark.parametrize("second", ["fp16", "bf16", "amp", "fp32"])
def test_wrapping_again_keeps_the_masters_and_the_optimizer(second):
    old = FP16Optimizer(model := Dot(1.0001, 1.0001))
    optimizer, new = sgd(old), wrap(model, second)
    new.step(model(1, 0), optimizer)
    assert new.full_state_dict()["w"].tolist() == pytest.approx([0.0001, 1.0001], abs=1e-6)
    if second != "fp16":
        with pytest.raises(ValueError, match="newer wrapper"):
            old.step(model(1, 0), optimizer)


@pytest.mark.parametrize("mode", ["fp16", "amp", "bf16", "amp-bf16"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("side", ["model", "wrapper"])
def test_a_frozen_half_base_is_left_as_it_is_until_it_is_unfrozen(mode, dtype, side):
    model = mlp()
    base = model[0].to(dtype).requires_grad_(False).weight
    plain, address = copy.deepcopy(model).float(), base.data_ptr()
    wrapper = wrap(model, mode, loss_scale=64)
    optimizers = torch.optim.Adam(wrapper.parameters(), 1e-5), torch.optim.Adam(plain.parameters(), 1e-5)
    assert wrapper.step(mse(model), sgd(wrapper, 0)).applied
    assert (
        wrapper.fp32_params[0] is base
        and base.data_ptr() == address
        and "0.weight" not in wrapper.state_dict()["masters"]
    )

    for param in (*plain.parameters(), *(model if side == "model" else wrapper).parameters()):
        param.requires_grad_(True)
    start = plain[0].weight.detach().clone()
    for _ in range(5):
        wrapper.step(mse(model), optimizers[0])
        optimizers[1].zero_grad()
        mse(plain).backward()
        optimizers[1].step()
    torch.testing.assert_close(wrapper.fp32_params[0] - start, plain[0].weight - start, rtol=0.1, atol=0)


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
def test_buffers_keep_their_meaning(mode):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(8, 8)
            self.register_buffer("frequencies", 1e4 ** -(torch.arange(8) / 8 + 0.01))
            self.register_buffer("seen", torch.tensor(4096.0))

        def forward(self, inputs):
            self.seen += 1
            return self.lstm(inputs + (3001 * self.frequencies).sin())[0]

    model, inputs = Rotary(), torch.randn(3, 8)
    expected = model(inputs)
    wrap(model, mode)
    torch.testing.assert_close(model(inputs), expected, rtol=0, atol=0.01)
    assert model.seen == 4098


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_works_in_a_half_model(norm):
    wrapper = FP16Optimizer(model := norm(nn.Linear(4, 1)), loss_scale=64)
    assert wrapper.step(mse(model), sgd(wrapper, 0.1)).applied
    assert model.weight.float().norm().item() == pytest.approx(1, abs=0.01)


@main_modes
@pytest.mark.parametrize("kind", [torch.optim.Muon, LAMB, lambda params: SAM(torch.optim.SGD(params, 0.1), rho=0)])
def test_a_list_of_optimizers_steps_whole_or_not_at_all(mode, kind):
    def optimizers(params):
        return [torch.optim.AdamW([p for p in params if p.ndim == 1]), kind([p for p in params if p.ndim == 2])]

    wrapper, plain = wrap(model := mlp(), mode, loss_scale=64, norm_type=1), wrap(mlp(), "fp32")
    ours = optimizers(wrapper.fp32_params)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 1) for optimizer in ours]
    assert wrapper.step(lambda: mse(model) * math.inf, ours, schedulers).skipped
    assert torch.equal(flat(wrapper.parameters()), flat(plain.parameters()))
    assert wrapper.step(lambda: mse(model), ours, schedulers).applied
    plain.step(lambda: mse(plain.model), optimizers(plain.fp32_params))
    assert [scheduler.last_epoch for scheduler in schedulers] == [1, 1]
    assert (flat(wrapper.parameters()) != flat(mlp().parameters())).all()
    torch.testing.assert_close(flat(wrapper.parameters()), flat(plain.parameters()), rtol=0, atol=2e-4)


@pytest.mark.parametrize("mode", ["fp16", "fp16-pure", "amp"])
def test_nothing_of_the_mode_stays_after_unwrap(mode):
    wrapper = wrap(model := mlp(), mode, loss_scale=64)
    wrapper.step(mse(model), optimizer := Adam(wrapper.parameters()))
    wrapper.unwrap()
    assert {value.dtype for state in optimizer.state.values() for value in state.values()} == {torch.float32}
    assert not any(param._backward_hooks or param._post_accumulate_grad_hooks for param in model.parameters())
    before = flat(model.parameters())
    mse(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    assert (flat(model.parameters()) != before).all()


def test_a_copy_of_the_whole_wrapper_trains_on_its_own():
    original = FP16Optimizer(Dot(1.0001, 0.0))
    wrapper, optimizer = copy.deepcopy((original, sgd(original)))
    wrapper.step(wrapper.model(1, 0), optimizer)
    assert [each.fp32_params[0][0].item() for each in (original, wrapper)] == pytest.approx([1.0001, 1e-4], abs=1e-6)


@pytest.mark.parametrize("mode", ["fp16", "amp"])
def test_a_model_that_is_dropped_is_freed(mode):
    wrapper = wrap(mlp(), mode, loss_scale=64)
    wrapper.step(mse(wrapper.model), sgd(wrapper), update=False)
    alive = [weakref.ref(param) for param in (*wrapper.parameters(), *wrapper.model.parameters())]
    del wrapper
    gc.collect()
    assert not any(reference() is not None for reference in alive)


MISUSES = {
    r"wrapper.scale\(loss\).backward\(\)": lambda w, o: (w.model(1, 1).backward(), w.update(o)),
    "without the loss scale": lambda w, o: (w.model(1, 1).backward(), w.step(w.model(1, 1), o)),
    r"wrapper.update\(optimizer\)": lambda w, o: (w.scale(w.model(1, 1)).backward(), o.step()),
    "bypasses the loss scale": lambda w, o: (w.model(1, 1).backward(), o.step()),
    "or drop it": lambda w, o: (w.scale(w.model(1, 1)).backward(), w.model(1, 1).backward(), w.update(o)),
    r"\[first, second\]": lambda w, o: (w.step(w.model(1, 1), sgd(nn.Linear(1, 1))), w.update(o)),
    "twice": lambda w, o: w.step(w.model(1, 1), [o, o]),
    "no optimizer": lambda w, o: w.step(w.model(1, 1), []),
    "layout is replicas, shards or stages": lambda w, o: wrap(w.model, "fp16", layout="ddp"),
    "pass process_group": lambda w, o: wrap(w.model, "fp16", layout="replicas"),
}


@pytest.mark.parametrize("mode", ["fp16", "amp"])
@pytest.mark.parametrize("message", MISUSES)
def test_what_would_be_wrong_stops_and_says_why(mode, message):
    wrapper = wrap(Dot(), mode)
    with pytest.raises(ValueError, match=message):
        MISUSES[message](wrapper, sgd(wrapper))
    assert wrapper.fp32_params[0].tolist() == [1, 1]


@pytest.mark.parametrize("mode", ["fp16", "amp"])
def test_a_plain_optimizer_may_not_use_a_scaled_gradient_but_may_use_its_own(mode):
    wrapper, optimizer = wrap(Dot(), mode), sgd(unwrapped := Dot(0.0))
    wrapper.step(wrapper.model(1, 1) + unwrapped(1), sgd(wrapper))
    with pytest.raises(ValueError, match="take a list"):
        optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    unwrapped(2).backward()
    optimizer.step()
    assert unwrapped.w == -2


def test_a_model_that_is_cast_after_wrapping_is_refused():
    wrapper = wrap(model := mlp(), "amp")
    with pytest.raises(ValueError, match="cast to half"):
        wrapper.step(mse(model.half()), sgd(wrapper))


def test_a_table_that_is_resized_in_place_trains_on():
    wrapper = FP16Optimizer(model := nn.Embedding(2, 2))
    optimizer, model.weight.data = sgd(wrapper), torch.zeros(3, 2)
    wrapper.step(model(torch.tensor(2)).sum(), optimizer)
    assert model.weight.tolist() == [[0, 0], [0, 0], [-1, -1]]


@pytest.mark.parametrize("mode", ["fp16", "amp"])
def test_a_backward_pass_in_stages_may_be_cut_in_two_and_its_gradient_masked(mode):
    wrapper = wrap(model := Dot(0.0, 0.0), mode, loss_scale=64, layout="stages")
    first = model(3, 4)
    wrapper.scale(F.relu((cut := first.detach().requires_grad_()) + 1)).backward()
    first.backward(cut.grad)
    assert model.w.grad.tolist() == [3, 4]
    model.w.grad.mul_(torch.tensor([1, 0]))
    assert wrapper.update(sgd(wrapper)).grad_norm == 3
