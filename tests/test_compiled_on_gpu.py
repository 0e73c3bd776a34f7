"""The quantized modes and their exports, compiled for a GPU. scripts/gpu-check runs these, and .ci/run a few."""

import copy
import importlib
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from toys import flat

from fpharness import Run, wrap
from fpharness.kernels.backends.hardware import native_quantized_modes

pytestmark = pytest.mark.cuda


@pytest.fixture
def sources(monkeypatch):
    """The code of each graph that Inductor compiles."""
    from torch._inductor import config
    from torch._inductor.graph import GraphLowering

    found, generate = [], GraphLowering.codegen

    def recording(graph):
        found.append((code := generate(graph))[0].value)
        return code

    monkeypatch.setattr(GraphLowering, "codegen", recording)
    torch.compiler.reset()
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield found


def two_layers(width, mode=None):
    if (mode or "fp8") not in native_quantized_modes(torch.device("cuda")):
        pytest.skip("needs tensor cores for this format")
    model = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)).cuda()
    return wrap(model, mode, fp32_outputs=False).model if mode else model  # torchao's outputs are BF16 too


def both_passes(model, inputs, autocast=False):
    with torch.autocast("cuda", torch.bfloat16, autocast):
        outputs = model(inputs)
    return outputs, *torch.autograd.grad(outputs, (inputs, *model.parameters()), inputs.detach().to(outputs.dtype))


def library_calls(sources):
    return Counter(re.findall(r"extern_kernels\.(\w+)\(", "".join(sources)))


def triton_launches(sources):
    return len(re.findall(r"triton_\w+\.run\(", "".join(sources)))


def test_fp8_takes_six_scaled_matmuls_and_no_more_triton_kernels_than_torchao(sources):
    float8, inputs = pytest.importorskip("torchao.float8"), torch.randn(64, 128, device="cuda", requires_grad=True)
    both_passes(torch.compile(float8.convert_to_float8_training(two_layers(128))), inputs, autocast=True)
    torchao, sources[:] = list(sources), []  # it goes first, because wrapping changes Inductor's settings
    both_passes(torch.compile(two_layers(128, "fp8"), fullgraph=True), inputs)
    assert library_calls(sources) == library_calls(torchao) == {"_scaled_mm": 6}
    assert 0 < triton_launches(sources) <= triton_launches(torchao)


@pytest.mark.parametrize(("rows", "width"), [(64, 128), (13, 45)])
@pytest.mark.parametrize(("mode", "call"), [("fp8", "_scaled_mm"), ("fp8-rowwise", "_scaled_mm"), ("int8", "_int_mm")])
def test_compiled_layers_use_the_tensor_cores_and_give_the_eager_gradients(sources, mode, call, rows, width):
    model, inputs = two_layers(width, mode), torch.randn(rows, width, device="cuda", requires_grad=True)
    exact = both_passes(wrap(copy.deepcopy(model), "fp32").model, inputs)
    eager, compiled = both_passes(model, inputs), both_passes(torch.compile(model, fullgraph=True), inputs)
    assert library_calls(sources) == {call: 6}
    eager, compiled, exact = (flat(each).float() for each in (eager, compiled, exact))
    assert (compiled - eager).norm() < 0.5 * (eager - exact).norm()


def train_and_export(cli, model, mode):
    pytest.importorskip("torchao")
    with Run("run", precision=mode, layers={"0": mode}, target="b200") as run:
        run.wrap(model).step(model(torch.ones(4, 256)).sum(), torch.optim.SGD(model.parameters(), 0))
    return cli("export", "run", "--format", "torchao", "--output", mode).out


def test_an_int8_export_is_checked_on_the_cpu_of_a_machine_with_triton(cli):
    assert "int8, in 1 layer: checked" in train_and_export(cli, nn.Sequential(nn.Linear(256, 256)), "int8")


@pytest.mark.parametrize(
    ("mode", "capability"),
    [("int8", (8, 0)), ("fp8", (8, 9)), ("fp8-rowwise", (8, 9)), ("fp8-blockwise", (9, 0)), ("mxfp8", (10, 0))],
)
def test_an_export_runs_on_the_gpu_what_was_judged_on_the_cpu(cli, monkeypatch, mode, capability):
    if torch.cuda.get_device_capability() < capability:
        pytest.skip("needs tensor cores for this format")
    plain = nn.Sequential(nn.Linear(256, 256, bias=False)).bfloat16().float()  # so that a GPU's cast changes nothing
    inputs = torch.randn(100, 256).bfloat16().float().requires_grad_()
    train_and_export(cli, ours := copy.deepcopy(plain), mode)
    judged = both_passes(ours, inputs)
    monkeypatch.syspath_prepend(Path.cwd())
    converted = importlib.import_module(f"{mode}.convert").convert(copy.deepcopy(plain).cuda())

    def errors(model):
        found = both_passes(model, inputs.detach().cuda().requires_grad_(), autocast=True)
        return torch.stack([(a.cpu() - b).norm() for a, b in zip(found, judged, strict=True)])

    unconverted = errors(plain.cuda())
    torch.compiler.reset()
    for model in (converted, torch.compile(converted, fullgraph=True)):
        assert (2 * errors(model) < unconverted).all()
