"""A model that compiles to one graph still does after wrapping, and rounds as it does in eager mode."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint
from toys import flat, sgd

import fpharness
from fpharness import Run, wrap
from fpharness.kernels.backends import tensor_cores


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.first, self.norm = nn.Embedding(9, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.convolution, self.attention = nn.Conv1d(5, 5, 3, padding=1), nn.MultiheadAttention(8, 2)
        self.cell, self.output = nn.GRUCell(8, 8), nn.Linear(8, 9)
        self.output.weight = self.embedding.weight

    def forward(self, inputs, ids):
        hidden = self.embedding(ids) * 2
        hidden += self.first(inputs)
        hidden = self.convolution(self.norm(hidden)).relu_()
        hidden = hidden * torch.rsqrt((hidden**2).mean(-1, keepdim=True) + 1)
        hidden = torch.cat([self.attention(hidden, hidden, hidden)[0], (hidden @ hidden.mT).softmax(-1) @ hidden])
        logits = self.output(self.cell(hidden.flatten(0, 1)))
        return {"logits": logits, "loss": F.cross_entropy(logits, ids.flatten().repeat(2))}


class Checkpointed(Varied):
    def forward(self, inputs, ids):
        logits = self.output(checkpoint(lambda x: self.norm(self.first(x)), inputs, use_reentrant=False))
        return {"logits": logits, "loss": logits.square().mean()}


class Broken(Varied):
    def __init__(self):
        super().__init__()
        self.norm.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())


def one_update(kind, mode, layers, compiled=lambda model: model):
    torch.manual_seed(0)
    model, batch = kind(), (torch.randn(3, 5, 8), torch.randint(9, (3, 5)))
    wrapper = wrap(model, mode, layers=layers, loss_scale=64)
    before, outputs = flat(wrapper.parameters()), compiled(model)(*batch)
    assert wrapper.step(outputs["loss"], sgd(wrapper)).applied
    return outputs["logits"], before - flat(wrapper.parameters())


PLANS = [
    ("fp32", {}),
    ("fp16", {}),
    ("amp", {}),
    ("fp16", {"first": "fp32", "embedding": "fp32", "cell": "bf16"}),
    ("amp-bf16", {"norm": "fp32", "output": "fp16"}),
]


@pytest.mark.parametrize(("mode", "layers"), PLANS, ids=str)
@pytest.mark.parametrize("kind", [Varied, Checkpointed])
def test_one_graph_gives_the_same_outputs_and_gradients(kind, mode, layers):
    outputs, gradients = one_update(kind, mode, layers)
    found = one_update(kind, mode, layers, lambda model: torch.compile(model, backend="aot_eager", fullgraph=True))
    torch.testing.assert_close(found[0], outputs, rtol=0, atol=1e-6)
    assert (found[1] - gradients).norm() < (1e-2 if "bf16" in mode else 1e-3) * gradients.norm()


@pytest.mark.parametrize(("mode", "layers"), PLANS[2:4], ids=str)
def test_a_model_with_a_graph_break_keeps_its_precision(mode, layers):
    found = one_update(Broken, mode, layers, lambda model: torch.compile(model, backend="aot_eager"))
    assert torch.equal(found[0], one_update(Varied, mode, layers)[0])


@pytest.mark.parametrize(("mode", "operator"), [("fp8", "_scaled_mm"), ("int8", "_int_mm")])
def test_compiled_quantized_layers_go_to_the_tensor_cores(monkeypatch, mode, operator):
    monkeypatch.setattr(tensor_cores, "has_quantized_hardware", lambda *_: True)  # a CPU has the same two operators
    wrap(layer := nn.Linear(45, 7), mode)
    inputs, found, graphs = torch.randn(5, 45, requires_grad=True), [], []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or make_boxed_func(graph))
    for call in (layer, torch.compile(layer, backend=backend, fullgraph=True)):
        found.append((outputs := call(inputs), *torch.autograd.grad(outputs.square().sum(), (inputs, layer.weight))))
    assert re.findall(r"aten\.(\w*mm)\.", "".join(graphs)) == [operator] * 3
    torch.testing.assert_close(*found, rtol=2**-6, atol=1e-2)


class Extremes(nn.Module):
    """Each output passes through a value that FP16 cannot hold, on the way forward or back."""

    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Linear(8, 8, bias=False) for _ in range(2))
        with torch.no_grad():
            self.up.weight.copy_(torch.eye(8) * 300)
            self.down.weight.copy_(torch.eye(8) / 1024)

    def forward(self, large, small):
        raised = self.up(large)
        return self.down(raised), self.down(large) * 2**12 * 2**12 / 2**12, self.up(self.down(self.down(small)))


@pytest.mark.skipif(not shutil.which("c++"), reason="Inductor needs a C++ compiler")
@pytest.mark.parametrize("mode", ["fp16", "amp"])
def test_inductor_keeps_every_rounding(mode):
    wrap(model := Extremes(), mode)
    large, small = torch.full((2, 8), 300.0), torch.full((2, 8), 0.01, requires_grad=True)
    found = []
    for call in (model, torch.compile(model, fullgraph=True)):
        outputs = call(large, small)
        found.append((*outputs, *torch.autograd.grad(outputs[2].sum() * 1000, small)))
    assert [value.unique().tolist() for value in found[0][1:3]] == [[torch.inf], [0]]
    assert not found[0][0].isfinite().any() and not found[0][3].isfinite().any()
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("mode", ["fp32", "fp16", "mxfp4"])
def test_torch_export_is_told_to_unwrap_first(mode):
    model, inputs = nn.Linear(8, 8), torch.randn(2, 8)
    expected = model(inputs)
    wrapper = wrap(model, mode)
    with pytest.raises(AttributeError, match=r"first call unwrap\(\)"):
        torch.export.export(model, (inputs,))
    assert torch.equal(torch.export.export(wrapper.unwrap(), (inputs,)).module()(inputs), expected)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_runs_beside_the_compiled_parts(kind):
    wrap(model := nn.Sequential(nn.Linear(4, 4), kind(4, 4)), "bf16")
    inputs = torch.randn(3, 2, 4)
    assert torch.equal(torch.compile(model, backend="aot_eager")(inputs)[0], model(inputs)[0])


def test_a_run_keeps_the_update_out_of_a_compiled_loop(tmp_path):
    compiling = []

    class Spy(torch.optim.SGD):
        def step(self):
            compiling.append(torch.compiler.is_compiling())
            self.param_groups[0]["params"][0].data.mul_(1)

    with Run(tmp_path / "run") as run:
        wrapper = run.wrap(model := nn.Linear(2, 2))
        optimizer = Spy(model.parameters())
        assert torch.compile(lambda: wrapper.step(model(torch.ones(2)).sum(), optimizer), backend="eager")().applied
    assert compiling == [False]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, inputs):
        hidden = self.first(inputs)
        return self.second(-hidden if hidden.sum() > 0 else hidden)


@pytest.mark.parametrize("mode", ["fp32", "bf16"])
def test_a_compiled_model_with_a_graph_break_trains_under_a_run_and_is_counted(mode):
    with fpharness.Run("run", precision=mode) as run:
        run.wrap(model := Branching())
        compiled, optimizer = torch.compile(model, backend="aot_eager"), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            compiled(torch.randn(4, 32)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert json.loads(Path("run/evidence.json").read_text())["coverage"]["share"] == 1
    assert '"notice"' not in Path("run/events.jsonl").read_text()


@pytest.mark.parametrize("name", ["Adam", "LAMB"])
def test_our_optimizers_step_alike_inside_a_compiled_function(name):
    def trained(disable):
        optimizer = getattr(fpharness, name)((model := Branching()).parameters())

        def step():
            optimizer.zero_grad()
            model(torch.ones(4, 32)).square().mean().backward()
            optimizer.step()

        for _ in range(3):
            torch.compile(step, backend="aot_eager", disable=disable)()
        return model.state_dict()

    torch.testing.assert_close(trained(False), trained(True))


def test_a_script_may_compile_for_the_first_time_while_it_validates():
    script = """
import torch, fpharness
with fpharness.Run(precision="bf16") as run:
    wrapper = run.wrap(model := torch.nn.Sequential(torch.nn.Linear(4, 1)))
    wrapper.step(model(torch.ones(2, 4)).mean(), fpharness.Adam(model.parameters()))
    compiled = run.validate(lambda x: torch.compile(model, backend="aot_eager")(x)[:, 0].square(), [torch.ones(2, 4)])
    assert compiled == run.validate(lambda x: model(x)[:, 0].square(), [torch.ones(2, 4)])
"""
    subprocess.run([sys.executable, "-c", script], check=True)
