"""However a matmul with a weight is written, a quantizing mode quantizes it exactly like ``F.linear``."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fpharness import wrap
from fpharness.precision.diagnostics.probe import Probe


class CustomMatmul(nn.Module):
    def __init__(self, call):
        super().__init__()
        torch.manual_seed(0)
        self.call, self.weight = call, nn.Parameter(torch.randn(24, 32))
        self.register_buffer("ones", torch.ones(24, 32))

    def forward(self, inputs):
        return self.call(self, inputs)


def outputs_and_gradients(call, compiled=False):
    wrap(model := CustomMatmul(call), "mxfp4")
    inputs = torch.randn(8, 32, requires_grad=True)
    outputs = (torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)(inputs)
    return outputs, *torch.autograd.grad(outputs, (inputs, model.weight), torch.randn(8, 24))


ENDS = torch.tensor([0, 8], dtype=torch.int32)
SPELLINGS = {
    "transposed": lambda m, x: x @ m.weight.T,
    "copied": lambda m, x: x @ m.weight.t().contiguous().clone(),
    "cast": lambda m, x: x.matmul(m.weight.to(x).T),
    "masked": lambda m, x: torch.mm(x, (m.weight * m.ones).T),
    "joined": lambda m, x: x @ torch.cat(m.weight.chunk(2)).T,
    "padded": lambda m, x: (x @ torch.cat([m.weight, torch.zeros(8, 32)]).T)[:, :24],
    "copied into": lambda m, x: x @ torch.empty(24, 32).copy_(m.weight).T,
    "rescaled": lambda m, x: x @ (m.weight * (m.weight.norm() / m.weight.norm()).detach()).T,
    "on the left": lambda m, x: (m.weight @ x.T).T,
    "addmm": lambda m, x: torch.addmm(x.new_zeros(24), x, m.weight.T, beta=2, alpha=4) / 4,
    "beta of 0": lambda m, x: torch.addmm(x.new_full((8, 24), torch.nan), x, m.weight.T, beta=0),
    "bmm": lambda m, x: torch.bmm(x[None], m.weight.T[None])[0],
    "baddbmm": lambda m, x: torch.baddbmm(x.new_zeros(24), x[None], m.weight.T[None])[0],
    "broadcast": lambda m, x: (x.view(2, 4, 32) @ m.weight.T[None]).flatten(0, 1),
    "einsum": lambda m, x: torch.einsum("hdi,...i->...hd", m.weight.view(2, 12, 32), x).flatten(1),
    "implicit einsum": lambda m, x: torch.einsum("ai,bi", [x, m.weight]),
    "tensordot": lambda m, x: torch.tensordot(x, m.weight, ([1], [1])),
    "inner": lambda m, x: torch.inner(x, m.weight),
    "grouped": lambda m, x: F.grouped_mm(x, torch.stack([m.weight * 0, m.weight]).mT, offs=ENDS),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_gives_the_linear_layers_outputs_and_gradients(name, caplog):
    expected = outputs_and_gradients(lambda m, x: F.linear(x, m.weight))
    torch.testing.assert_close(outputs_and_gradients(SPELLINGS[name]), expected, rtol=0, atol=0)
    assert not caplog.messages


def test_compiled_code_recognizes_a_copied_weight():
    torch.compiler.reset()
    found = outputs_and_gradients(SPELLINGS["copied"], compiled=True)
    torch.testing.assert_close(found, outputs_and_gradients(SPELLINGS["copied"]), rtol=0.01, atol=0)


def test_each_matrix_of_a_batch_is_a_layer_of_its_own():
    wrap(model := CustomMatmul(lambda m, x: torch.einsum("bei,eoi->ebo", x, m.weight.view(2, 12, 32))), "fp8")
    inputs = torch.randn(8, 2, 32)
    found = model(inputs)
    model.call = lambda m, x: torch.stack([F.linear(x[:, e], m.weight.view(2, 12, 32)[e]) for e in range(2)])
    assert torch.equal(found, model(inputs))


def ran_in(call):
    wrap(model := nn.Sequential(CustomMatmul(call)), "mxfp4")
    with (probe := Probe()).watching(model):
        model(torch.randn(8, 32))
    return probe.layers()["0"].dtype


IDS = torch.arange(8).view(2, 4)


ACTIVATIONS = {
    "embedded": lambda m, x: F.embedding(IDS, m.weight),
    "indexed": lambda m, x: m.weight[IDS],
    "a first state": lambda m, x: m.weight.new_ones(8, 32),
    "with positions": lambda m, x: x.tanh() + m.weight[:8],
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_computed_from_a_weight_is_not_taken_for_one(name, caplog):
    rows = ACTIVATIONS[name]
    assert ran_in(lambda m, x: rows(m, x) @ rows(m, x).mT) == "bfloat16" and not caplog.messages


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda m, x: torch.einsum("ai,bi,ai->ab", x, m.weight.clone(), x).float(), "bfloat16"),
        (lambda m, x: torch.zeros(8, 24).addmm_(x, m.weight.T), "bfloat16"),
        (lambda m, x: torch.sparse.mm(x.to_sparse(), m.weight.T), "bfloat16"),
        (
            lambda m, x: F.conv1d(F.linear(x, m.weight)[:, None], F.normalize(m.weight)[:, None, :3]),
            "mxfp4 and bfloat16",
        ),
    ],
)
def test_a_matmul_that_cannot_be_quantized_gets_a_warning(call, expected, caplog):
    assert ran_in(call) == expected and "The matmuls of 0 run in BF16" in caplog.text
