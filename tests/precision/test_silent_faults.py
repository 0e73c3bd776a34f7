"""Code that is right in FP32, and that a wrapper could silently get wrong."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from toys import Dot, flat, mlp, mse, sgd
from transformers import LlamaConfig, LlamaForCausalLM

from fpharness import Adam, Run, wrap


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


class Calling(nn.Module):
    def __init__(self, call, width=32):
        super().__init__()
        torch.manual_seed(0)
        self.call, self.first, self.second = call, nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, inputs):
        return self.call(self, inputs)


def test_an_inputs_gradient_is_true_though_another_tensor_shares_its_storage():
    data, plain, wrapper = torch.randn(8, 4), mlp(), wrap(model := mlp(), "fp16", loss_scale=64)
    ours, theirs = data.detach().requires_grad_(), data.clone().requires_grad_()
    wrapper.scale(model(ours).mean()).backward()
    plain(theirs).mean().backward()
    assert error(ours.grad, theirs.grad) < 0.01


def test_a_backward_pass_that_is_cut_in_two_needs_the_stages_layout():
    wrapper = wrap(model := Dot(0.0, 0.0), "fp16", loss_scale=64)
    first = model(3, 4)
    wrapper.scale((cut := first.detach().requires_grad_()) + 1).backward()
    first.backward(cut.grad)
    with pytest.raises(ValueError, match='layout="stages"'):
        wrapper.update(sgd(wrapper))


def test_what_follows_a_sum_in_place_is_kept_under_a_plan_of_layers():
    def residual(model, inputs):
        hidden = model.first(inputs)
        hidden.add_(model.second(inputs))
        hidden.relu_()
        return hidden

    expected = (model := Calling(residual))(inputs := torch.randn(4, 32))
    wrap(model, "bf16", layers={"second": "fp32"})
    assert error(model(inputs), expected) < 0.01


def test_grad_is_true_inside_a_modules_backward_hook():
    def seen_in(mode):
        wrapper, seen = wrap(model := mlp(), mode, loss_scale=64), []
        model[1].register_full_backward_hook(lambda *_: seen.append(model[2].weight.grad.clone()))
        for _ in range(2):
            wrapper.step(mse(model), sgd(wrapper), update=False)
        return seen[1]

    assert error(seen_in("fp16"), seen_in("fp32")) < 0.01


def with_custom_function(in_backward):
    """A model with an identity function between its layers, whose backward method calls ``in_backward(model)``."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs):
            return inputs.clone()

        @staticmethod
        def backward(ctx, gradient):
            in_backward(model)
            return gradient

    return (model := Calling(lambda self, inputs: self.second(Custom.apply(self.first(inputs)))))


@pytest.mark.parametrize("mode", ["amp", "fp16", "fp16-lean"])
@pytest.mark.parametrize("own_backward", [False, True])
def test_grad_is_true_inside_a_custom_function_that_reads_it_only_sometimes(mode, own_backward):
    def seen_in(mode):
        seen = []
        model = with_custom_function(lambda model: reads and seen.append(model.second.bias.grad.clone()))
        wrapper, optimizer = wrap(model, mode, loss_scale=64), Adam(model.parameters())
        for reads in (False, True, False, True):  # noqa: B007 (the function above uses it)
            loss = model(torch.ones(4, 32)).square().mean()
            wrapper.scale(loss).backward() if own_backward else wrapper.step(loss, optimizer, update=False)
        return torch.stack([*seen, model.first.bias.grad])

    assert error(seen_in(mode), seen_in("fp32")) < 0.01


@pytest.mark.parametrize(
    "write", [lambda p: setattr(p, "grad", torch.ones(32)), lambda p: p.grad.add_(1), lambda p: p.grad.data.add_(1)]
)
def test_a_custom_function_that_writes_to_grad_is_refused_under_loss_scaling(write):
    model = with_custom_function(lambda model: write(model.second.bias))
    assert wrap(model, "bf16").step(model(torch.ones(4, 32)).mean(), sgd(model)).applied
    wrapper = wrap(model, "fp16", loss_scale=64)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"Custom\.backward changes a parameter's grad"):
            wrapper.step(model(torch.ones(4, 32)).mean(), sgd(model))


def test_a_custom_function_that_reads_an_overflowed_grad_gives_a_skip():
    wrapper = wrap(model := with_custom_function(lambda model: model.second.weight.grad), "fp16", loss_scale=2**40)
    assert wrapper.step(model(torch.randn(4, 32)).mean(), sgd(model)).skipped


def test_an_error_in_a_custom_function_leaves_no_function_mode_behind():
    wrapper = wrap(model := with_custom_function(lambda model: 1 / 0), "fp16")
    with pytest.raises(ZeroDivisionError):
        wrapper.scale(model(torch.ones(4, 32)).mean()).backward()
    assert not torch.overrides.has_torch_function([torch.ones(1)])


def test_a_custom_function_that_leaves_grad_alone_gives_the_same_updates():
    def trained(model):
        wrapper = wrap(model, "fp16", loss_scale=100, grad_clip=0.1)  # unscaling by this rounds
        for _ in range(3):
            assert wrapper.step(model(torch.ones(4, 32)).square().mean(), sgd(model)).applied
        return flat(model.parameters())

    plain = trained(Calling(lambda self, inputs: self.second(self.first(inputs))))
    assert torch.equal(trained(with_custom_function(lambda model: None)), plain)


def test_a_custom_function_may_run_a_nested_backward_pass():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, inputs):
            ctx.layer, ctx.inputs = layer, inputs.detach().requires_grad_()
            return layer(inputs)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                outputs = ctx.layer(ctx.inputs)
            outputs.backward(gradient)
            return None, ctx.inputs.grad

    def norms(mode):
        model = Calling(lambda self, inputs: Recompute.apply(self.second, self.first(inputs)))
        wrapper = wrap(model, mode, loss_scale=64)
        return [wrapper.step(model(torch.ones(4, 32)).square().mean(), sgd(model)).grad_norm for _ in range(3)]

    assert norms("fp16") == pytest.approx(norms("fp32"), rel=0.01)


@pytest.mark.parametrize("mode", ["fp32", "bf16", "mxfp8"])
def test_a_plain_loop_clips_as_it_was_asked_to(mode):
    wrap(model := mlp(), mode, grad_clip=0.01)
    before = flat(model.parameters())
    mse(model).backward()
    sgd(model).step()
    assert (flat(model.parameters()) - before).norm() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_penalty_on_grad_does_not_include_the_scale():
    def gradient(mode):
        wrapper = wrap(model := mlp(), mode, loss_scale=16)
        wrapper.scale(mse(model)).backward(create_graph=True)
        wrapper.scale(sum(param.grad.square().sum() for param in model.parameters())).backward()
        return flat(param.grad for param in model.parameters())

    assert error(gradient("fp16"), gradient("fp32")) < 0.01


def test_a_compiled_model_keeps_every_key_of_its_output():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    wrap(model := LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)), "bf16")
    ids = torch.randint(32, (2, 8))
    assert list(torch.compile(model, backend="eager")(ids, labels=ids))[:2] == ["loss", "logits"]


@pytest.mark.parametrize("mode", ["fp16", "amp", "bf16", "fp8"])
@pytest.mark.parametrize(
    "call", [lambda m, x: torch.exp(1j * m.first(x)).real, lambda m, x: torch.eye(4).to_sparse_csr() @ m.first(x)]
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_complex_constant_and_a_sparse_operand_work(mode, call):
    expected = (model := Calling(call))(inputs := torch.randn(4, 32))
    wrap(model, mode)
    assert error(model(inputs), expected) < 0.1


def test_a_quantized_lstm_has_one_gradient_with_and_without_create_graph():
    def gradient(create_graph):
        torch.manual_seed(1)
        wrap(model := nn.LSTM(32, 32), "mxfp4")
        inputs = torch.randn(4, 32, 32, requires_grad=True)
        return torch.autograd.grad(model(inputs)[0], inputs, torch.randn(4, 32, 32), create_graph=create_graph)[0]

    assert error(gradient(True), gradient(False)) < 0.005


def test_small_writes_to_a_frozen_weight_add_up_in_a_lean_mode():
    (model := Dot(1.0, 1.0)).average = nn.Parameter(torch.ones(2), requires_grad=False)
    wrap(model, "bf16-lean")
    for _ in range(100):
        model.average.add_(1e-3)
    assert model.average.tolist() == pytest.approx([1.1, 1.1], rel=1e-4)


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
def test_a_norms_weight_gradient_is_right_over_many_rows(mode):
    inputs, norm = torch.randn(8192, 8), nn.LayerNorm(8)
    model = nn.Sequential(nn.Linear(8, 8), norm)
    expected = torch.autograd.grad(model(inputs).square().sum() / 4, norm.weight)[0]
    wrap(model, mode)
    assert error(torch.autograd.grad(model(inputs).square().sum() / 4, norm.weight)[0], expected) < 0.01


@pytest.mark.parametrize("mode", ["fp16", "amp", "bf16", "fp8"])
def test_a_sparse_embedding_trains_in_a_run(mode, tmp_path):
    def trained(mode):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(8, 16, sparse=True), nn.Tanh())
        before = flat(model.parameters())
        with Run(tmp_path / mode, precision=mode) as run:
            wrapper = run.wrap(model, grad_clip=0.1, loss_scale=64)
            for _ in range(2):
                wrapper.step(model(torch.tensor([1, 1, 5])).mean(), sgd(wrapper), update=False)
            assert wrapper.update(sgd(wrapper)).applied
        return flat(model.parameters()) - before

    assert error(trained(mode), trained("fp32")) < 0.02


def attending(model, inputs):
    heads = model.first(inputs).view(1, 8, 2, 16).transpose(1, 2)
    return flex_attention(heads, heads, heads).transpose(1, 2).flatten(2)


def branching(model, inputs):
    hidden = model.first(inputs)
    return torch.cond(hidden.sum() > 0, lambda h: model.second(h), lambda h: F.relu(model.second(h)), (hidden,))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("mode", ["bf16", "fp8"])
@pytest.mark.parametrize("call", [attending, branching])
@torch.no_grad()
def test_a_higher_order_operator_runs_in_the_mode(call, mode):
    expected = (model := Calling(call))(inputs := torch.randn(8, 32))
    wrap(model, mode)
    assert 0 < error(model(inputs), expected) < 0.1


@pytest.mark.parametrize("build", [torch.optim.AdamW, torch.optim.SGD, Adam])
def test_bf16_cast_trains_exactly_as_a_cast_model_does(build):
    def built():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 1))

    wrapper, cast = wrap(model := built(), "bf16-cast"), built().to(torch.bfloat16)
    ours, theirs = (
        build(model.parameters(), 1e-2),
        (torch.optim.Adam if build is Adam else build)(cast.parameters(), 1e-2),
    )
    for inputs in torch.randn(5, 8, 4):
        wrapper.step(model(inputs).square().mean(), ours)
        theirs.zero_grad()
        cast(inputs.bfloat16()).float().square().mean().backward()
        theirs.step()
    torch.testing.assert_close(model.state_dict(), cast.state_dict(), rtol=0, atol=0)
    assert {value.dtype for value in copy.deepcopy(wrapper).unwrap().parameters()} == {torch.float32}


def test_bf16_cast_keeps_an_lstms_gradients_in_bf16():
    wrap(model := nn.LSTM(8, 8), "bf16-cast")
    model(torch.randn(3, 4, 8))[0].sum().backward()
    assert {param.grad.dtype for param in model.parameters()} == {torch.bfloat16}


UNWRAPPING = """
import torch, torch._inductor.config as inductor, torch.utils.checkpoint as checkpoint, fpharness
from torch.optim.optimizer import _global_optimizer_post_hooks as after, _global_optimizer_pre_hooks as before

def state():
    functions = checkpoint.CheckpointFunction.forward, checkpoint._CheckpointFrame.__init__, torch.cond
    return functions, len(before), len(after), inductor.emulate_precision_casts

untouched = state()
first, second = (fpharness.wrap(torch.nn.Linear(16, 16), mode) for mode in ("fp8-delayed", "fp16"))
torch.compile(second.model, backend="eager")(torch.ones(2, 16))
patched = state()
first.unwrap()
assert state() == patched != untouched
second.unwrap()
assert state() == untouched
"""


def test_the_last_unwrap_leaves_nothing_patched_in_torch():
    done = subprocess.run([sys.executable, "-c", UNWRAPPING], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
