"""The plan applies whichever module is called, and inputs are not rounded on the way in."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint
from toys import flat, mlp, sgd

from fpharness import wrap


class Calling(nn.Module):
    def __init__(self, call, layer=None):
        super().__init__()
        self.call, self.layer = call, layer or nn.Linear(8, 8)

    def forward(self, *inputs):
        return self.call(self.layer, *inputs)


@pytest.mark.parametrize("mode", ["fp16", "amp", "bf16", "fp16-lean", "mxfp4"])
def test_a_submodule_gives_what_it_gives_inside_the_model(mode):
    model, inputs, seen = nn.Sequential(mlp(), nn.Tanh()), torch.randn(32, 4), []
    exact = model[0](inputs)
    wrap(model, mode)
    with model[0].register_forward_hook(lambda _, args, outputs: seen.append(outputs.float())):
        model(inputs)
    (thread := threading.Thread(target=lambda: seen.append(model[0](inputs)))).start()
    thread.join()
    assert torch.equal(*seen) and torch.equal(copy.deepcopy(model[0])(inputs), seen[0])
    assert seen[1].dtype == torch.float32 and not torch.equal(exact, seen[0])


@pytest.mark.parametrize(("mode", "layers"), [("fp16", {}), ("bf16", {}), ("mxfp4", {}), ("fp32", {"layer": "fp8"})])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("own_backward", [False, True])
def test_a_checkpoint_changes_no_gradient(mode, layers, reentrant, inside, own_backward):
    def part(layer, values):
        hidden = F.linear(values, layer.weight.to(values.dtype)) if inside else values
        return layer(layer(hidden).tanh()).tanh()

    def weights_after(saving):
        torch.manual_seed(0)
        run = (lambda *args: checkpoint(part, *args, use_reentrant=reentrant)) if saving else part
        model, inputs = Calling(run), torch.randn(32, 8, requires_grad=True)
        wrapper = wrap(model, mode, layers=layers, loss_scale=64)
        loss = (model(inputs) if inside else run(model.layer, inputs)).square().mean()
        if own_backward:
            wrapper.scale(loss).backward()
        assert (wrapper.update(sgd(wrapper)) if own_backward else wrapper.step(loss, sgd(wrapper))).applied
        return flat(model.parameters())

    assert torch.equal(weights_after(True), weights_after(False))


@pytest.mark.parametrize("mode", ["fp16", "bf16", "fp16-lean", "amp", "fp32"])
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 3000), (torch.float64, 2**40)])
def test_ids_among_the_floats_find_their_rows(mode, dtype, offset):
    table = nn.Embedding.from_pretrained(torch.eye(4), freeze=False)
    wrap(model := Calling(lambda layer, rows: layer((rows[:, 0] - offset).long()), table), mode)
    inputs = torch.tensor([[offset + 1, 0.5], [offset + 3, 0.5]], dtype=dtype)
    assert model(inputs).argmax(1).tolist() == [1, 3] and not vars(inputs)


@pytest.mark.parametrize("mode", ["fp16", "fp32"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_inputs_of_any_floating_type_reach_torchs_layers(mode, dtype):
    model, inputs = nn.Sequential(nn.LayerNorm(8), nn.LSTM(8, 8)), torch.randn(3, 8).bfloat16()
    wrap(model, mode)
    assert torch.equal(model(inputs.to(dtype))[0], model(inputs.float())[0])


def test_the_caller_sees_what_the_model_writes_to_its_arguments():
    wrap(model := Calling(lambda layer, cache: cache.append(layer(cache[0].add_(1)))), "bf16")
    model(cache := [torch.zeros(8)])
    assert len(cache) == 2 and cache[0].sum() == 8


PRODUCTS = {
    "with a weight cast to the input's type": (lambda m, x: F.linear(2 * x, m.weight.type_as(x)), torch.float16),
    "of the inputs alone": (lambda m, x: x.tanh() @ x.T, torch.float16),
    "of operands that the model casts": (lambda m, x: F.linear(x.float(), m.weight.float()), torch.float32),
    "with a sparse input": (
        lambda m, x: F.embedding_bag(x.argsort(), m.weight, mode="sum", per_sample_weights=x),
        torch.float16,
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_first_matmul_rounds_unless_the_model_chooses_fp32(name):
    call, dtype = PRODUCTS[name]
    wrap(model := Calling(call), "fp16", fp32_outputs=False)
    assert model(torch.randn(8, 8)).dtype == dtype


def added_in_place(scores, masked):
    scores += masked * -1e9
    return scores


def assigned(scores, masked):
    scores[masked] = -1e9
    return scores


MASKINGS = {
    "masked_fill": lambda scores, masked: scores.masked_fill(masked, -1e9),
    "masked_fill_": lambda scores, masked: scores.masked_fill_(masked, value=torch.finfo(torch.float32).min),
    "where": lambda scores, masked: torch.where(masked, -1e9, scores),
    "where, with a tensor": lambda scores, masked: torch.where(masked, torch.tensor(-1e9), scores),
    "added": lambda scores, masked: scores + masked.to(scores.dtype) * -1e9,
    "subtracted": lambda scores, masked: scores - 1e9 * masked.type_as(scores),
    "divided after": lambda scores, masked: scores.masked_fill(masked, -1e9) / 0.5,
    "subtracted in place": lambda scores, masked: scores.sub_(masked * 1e9),
    "made like the scores": lambda scores, masked: scores + masked * scores.new_tensor(-1e9),
    "added in place": added_in_place,
    "assigned": assigned,
}
ATTENTIONS = {
    **{name: (nn.Linear, lambda m, x, masked, f=f: f(m(x), masked).softmax(1)) for name, f in MASKINGS.items()},
    "fused": (nn.Linear, lambda m, x, masked: F.scaled_dot_product_attention(m(x), x, x, masked * -1e9)),
    "module": (lambda *_: nn.MultiheadAttention(8, 2), lambda m, x, masked: m(x, x, x, attn_mask=masked * -1e9)[0]),
}


@pytest.mark.parametrize("mode", ["amp", "fp16"])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_a_row_that_is_all_masked_is_as_in_fp32(mode, name, caplog):
    kind, call = ATTENTIONS[name]
    model, inputs, masked = Calling(call, kind(8, 8)), torch.randn(8, 8), torch.ones(8, 8, dtype=torch.bool).triu()
    expected, wrapper = model(inputs, masked), wrap(model, mode, loss_scale=64)
    torch.testing.assert_close(found := model(inputs, masked), expected, rtol=0, atol=5e-3)
    assert wrapper.step(found.square().mean(), sgd(wrapper)).applied and not caplog.messages


@pytest.mark.parametrize("kind", [parametrizations.weight_norm, parametrizations.orthogonal])
def test_a_parametrized_weight_is_exact_outside_a_pass(kind):
    model = kind(nn.Linear(8, 4))
    exact = model.weight
    wrap(model, "bf16")
    model(torch.ones(8))
    assert torch.equal(parametrize.remove_parametrizations(model, "weight").weight, exact)


def test_wrapping_again_reaches_beneath_another_librarys_forward():
    model, inputs = nn.Linear(8, 8), torch.randn(8)
    expected = model(inputs)
    wrap(model, "mxfp4")
    ours = model.forward
    model.forward = lambda values: ours(values)
    assert torch.equal(wrap(model, "fp32").unwrap()(inputs), expected)


def test_a_trace_keeps_a_half_mode_and_is_refused_in_a_quantized_one():
    wrap(model := mlp(), "bf16")
    inputs = torch.randn(32, 4)
    torch.testing.assert_close(torch.jit.trace(model, inputs)(inputs), model(inputs), rtol=0, atol=1e-6)
    wrap(model, "mxfp4")
    with pytest.raises(ValueError, match=r"first call unwrap\(\)"):
        torch.jit.trace(model, inputs)


@pytest.mark.parametrize("mode", ["fp16", "fp8"])
def test_a_scripted_submodule_stays_in_fp32_with_a_warning(mode, caplog):
    model, inputs = nn.Sequential(nn.Linear(4, 4), torch.jit.script(mlp())), torch.randn(32, 4)
    expected, wrapper = model(inputs), wrap(model, mode, loss_scale=64)
    torch.testing.assert_close(model(inputs), expected, rtol=0, atol=0.05)
    assert wrapper.step(model(inputs).mean(), sgd(wrapper)).applied
    assert caplog.messages == ["Keeping 1, 1.0, 1.1 and 1 more in FP32, since TorchScript runs there."]


def test_each_examples_gradient_can_be_taken_with_vmap():
    model, inputs = mlp(), torch.randn(3, 4)
    wrap(model, "bf16")
    slope = torch.func.grad(lambda params, row: torch.func.functional_call(model, params, row)[0])
    found = torch.vmap(slope, (None, 0))(dict(model.named_parameters()), inputs)["0.weight"]
    expected = torch.stack([torch.autograd.grad(model(row), model[0].weight)[0] for row in inputs])
    assert (found - expected).norm() < torch.finfo(torch.bfloat16).eps * expected.norm()


def test_inference_mode_gives_what_no_grad_gives():
    wrapper, inputs = wrap(model := mlp(), "bf16"), torch.randn(3, 4)
    with torch.inference_mode(), wrapper.compute():
        found = model(inputs)
    assert torch.equal(found, model(inputs))
