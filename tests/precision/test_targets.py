import json
import tomllib
from pathlib import Path

import pytest
import torch
from runs import events, sets, summary
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from fpharness import Run, wrap
from fpharness.advice.cost_model import cheapest, cheapest_of_few_kinds
from fpharness.errors import InputError
from fpharness.numerics.modes import MODES
from fpharness.numerics.targets import TARGETS
from fpharness.precision.diagnostics.probe import Probe
from fpharness.precision.linear_layers import output_layers
from fpharness.run.files.info import ARM_VARIABLE


class Doubling(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(32, 16)
        self.wide, self.narrow, self.odd = nn.Linear(32, 128), nn.Linear(128, 128), nn.Linear(128, 40)
        self.lstm, self.attention, self.own = nn.LSTM(40, 32), nn.MultiheadAttention(32, 2), Doubling(32, 32)
        self.matrix = nn.Parameter(torch.randn(32, 32))

    def forward(self, inputs):
        states = self.lstm(self.odd(self.narrow(self.wide(inputs).tanh()).tanh()))[0]
        return self.head(self.own(self.attention(states, states, states)[0]) @ self.matrix)


def narrowed(model, inputs):
    with (probe := Probe()).watching(model):
        model(inputs)
    return {name: layer.dtype for name, layer in probe.layers().items() if layer.rounding}


@pytest.mark.parametrize(
    ("mode", "layers", "expected"),
    [
        ("int8", {}, {"wide": "int8", "narrow": "int8", "odd": "int8"}),
        ("fp8", {}, {"wide": "fp8", "narrow": "fp8"}),
        ("fp8-blockwise", {}, {"narrow": "fp8-blockwise"}),
        ("fp8", {"head": "fp8-rowwise", "wide": "fp32"}, {"head": "fp8-rowwise", "narrow": "fp8"}),
        ("amp-bf16", {"lstm": "fp8", "n*": "fp8"}, {"narrow": "fp8"}),
    ],
)
def test_only_linear_layers_that_fit_are_quantized(mode, layers, expected):
    wrap(model := Mixed(), mode, layers=layers, target="h100")
    assert narrowed(model, torch.randn(3, 2, 32)) == expected


def test_unquantized_layers_are_listed_once_with_their_reasons(caplog):
    wrap(model := Mixed(), "fp8", target="h100")
    model(torch.randn(3, 2, 32))
    assert caplog.messages == [
        "For h100, these stay in amp-bf16: (model), lstm, attention (not a linear layer); head (the output layer, "
        "which no pattern names); odd (sizes that are not multiples of 16); attention.out_proj (inside "
        "nn.MultiheadAttention, which never calls it); own (a custom forward or a computed weight)."
    ]


@pytest.mark.parametrize("mode", ["fp8", "fp8-rowwise", "fp8-delayed", "fp8-rowwise+fp8"])
@pytest.mark.parametrize(("target", "e4m3", "e5m2"), [("mi300x", "e4m3fnuz", "e5m2fnuz"), ("l40s", "e4m3fn", "e5m2")])
def test_a_target_computes_in_its_own_fp8_formats(mode, target, e4m3, e5m2):
    def rounded(values, name, axis, rowwise=mode == "fp8-rowwise"):
        dtype = getattr(torch, f"float8_{name}")
        scale = values.abs().amax(axis if rowwise else (0, 1), keepdim=True) / torch.finfo(dtype).max
        scale = scale.log2().ceil().exp2() if rowwise else scale
        return (values / scale).to(dtype).double() * scale

    # Each row of x and dy has a single value, so that no sum hides how the subnormals are rounded.
    torch.manual_seed(0)
    x = torch.diag(torch.logspace(0, -22, 64, 2)).requires_grad_()
    dy = torch.diag(torch.logspace(0, -36, 64, 2)).bfloat16().float()
    layer = nn.Linear(64, 64, bias=False)
    weight = layer.weight.detach().mul_(torch.exp2(-20 * torch.rand(64, 64))).clone()
    wrap(layer, "amp-bf16", layers={"": mode}, target=target)
    (y := layer(x)).backward(dy)
    expected_y = rounded(x.detach(), e4m3, 1, "rowwise" in mode) @ rounded(weight, e4m3, 1, "rowwise" in mode).T
    expected_dx = rounded(dy, e4m3 if mode == "fp8-rowwise" else e5m2, 1) @ rounded(weight, e4m3, 0)
    torch.testing.assert_close([y.double(), x.grad.double()], [expected_y, expected_dx], rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("target", "speedups"),
    [
        ("a100", {"int8": 2}),
        ("h100", {"int8": 2, "fp8-blockwise": 2}),
        ("b200", {"mxfp8": 2, "nvfp4": 4}),
        ("rtx4090", {"int8": 4, "fp8": 2}),
        ("l40s", {"int8": 2, "fp8": 2}),
        ("mi300x", {"fp8": 2}),
    ],
)
def test_a_target_has_a_rate_for_each_of_its_modes(target, speedups):
    rates = {name: TARGETS[target].rate(MODES[name]) for name in ("fp32", "amp-bf16", *TARGETS[target].modes)}
    assert {name: rates[name] / rates["amp-bf16"] for name in speedups} == pytest.approx(speedups, rel=0.02)
    assert min(rates, key=rates.get) == "fp32"


def test_gpt2s_blocks_are_quantized_and_its_head_is_not():
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=64))
    wrap(model, "mxfp8", target="b200")
    found = narrowed(model, torch.ones(2, 5, dtype=torch.long))
    assert sorted(found) == [f"transformer.h.0.{n}" for n in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["0", "1", "2"], ["2"]),
        (["proj", "blocks.0.up", "blocks.0.down"], ["proj"]),
        (["value_head", "policy_head", "body"], ["value_head", "policy_head"]),
        (["blocks.0.up", "blocks.0.output", "blocks.0.heads.0.key", "blocks.0.multi_head.query"], []),
        (["0", "1.up", "2.head"], ["2.head"]),
        (["heads.0", "heads.1", "body"], ["heads.0", "heads.1"]),
        (["head_mix", "fc1", "fc_out"], ["fc_out"]),
        (["pre_classifier", "classifier"], ["classifier"]),
        (["lm_head.base_layer", "lm_head.lora_A.default", "body"], ["lm_head.base_layer", "lm_head.lora_A.default"]),
    ],
)
def test_the_output_layer_is_found_wherever_it_was_defined(names, expected):
    model = nn.Module()
    for name in names:
        for depth in range(1, name.count(".") + 1):
            if (parent := ".".join(name.split(".")[:depth])) not in dict(model.named_modules()):
                model.set_submodule(parent, nn.Module())
        model.set_submodule(name, nn.Linear(2, 2))
    assert output_layers(model) == set(map(model.get_submodule, expected))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8", "target": "a100"}, "a100 cannot train in fp8. Below 16 bits, it has int8."),
        ({"precision": "bf16", "layers": {"odd": "mxfp4"}, "target": "b200"}, "mxfp4.*mxfp8, nvfp4"),
        ({"precision": "fp8", "target": "t4"}, "The choices are a100, h100, b200"),
    ],
)
def test_a_mode_that_the_target_lacks_is_refused(options, message):
    for make in (lambda: wrap(Mixed(), **options), lambda: Run(**options)):
        with pytest.raises(InputError, match=message):
            make()


def test_a_run_trains_scores_and_translates_under_its_target(cli, tiny):
    options = sets("model.hidden_size=32", "train.max_updates=2", "validation.every=1", "search.max_length=4")
    said = cli("train", tiny, "--precision", "fp8", "--target", "h100", "--out", "run", *options).err
    assert said.count("these stay in amp-bf16") == 1 and "in fp8 for h100" in said
    narrow = {name for name, kind in summary("run")["compute_types"].items() if kind == "fp8"}
    assert narrow == {"decoder.attention.query", "decoder.attention.key", "decoder.output"}
    assert events("run", "start")[0]["layer_plans"].keys() == {"", *narrow}
    assert cli("translate", "run", "--input", "run/test.src").out == Path("run/test.hyp").read_text()
    said = cli("evaluate", "run", "--precision", "fp32,int8,mxfp4").err
    assert "in int8 for h100 on" in said and "in mxfp4 on" in said
    assert "cannot train in mxfp8" in cli("train", tiny, "--precision", "mxfp8", "--target", "h100", status=2).err

    advice = json.loads(cli("advise", "run", "--json", "--loss-margin", 1).out)
    plan = tomllib.loads(Path("advised.toml").read_text())["precision"]
    assert list(advice["modes"]) == ["int8", "fp8", "fp8-rowwise", "fp8-blockwise"] and plan["target"] == "h100"
    assert {name for name, mode in plan["layers"].items() if mode != "amp-bf16"} == narrow
    assert len(set(plan["layers"].values())) == 2 and advice["plan"]["average_bits"] > 14
    assert "3 of its 3 quantized layers are too small to run faster on h100" in advice["answer"]


def test_an_arm_in_which_the_target_quantizes_nothing_gets_no_verdict(cli, tiny):
    options = sets("model.hidden_size=24", "train.max_updates=1", "search.max_length=2", "train.probe_every=0")
    line = ("compare", tiny, "--precision", "fp32,fp8,int8", "--target", "h100", "--seeds", 1, "--json", *options)
    result = json.loads(cli(*line).out)
    assert "none of its matmul FLOPs" in result["modes"]["fp8"]["held_out_loss"]["withheld"]
    assert result["modes"]["fp8"]["coverage"] == 0 < result["modes"]["int8"]["coverage"] < 0.2


def test_one_mode_is_preferred_to_two_that_cost_the_same():
    options = [{"wide": (2, 0), "a": (1, 1), "b": (1, 2)}, {"wide": (2, 0), "a": (1, 3), "b": (1, 1)}]
    assert cheapest(options, 5) == ["a", "b"] and cheapest_of_few_kinds(options, 5) == ["b", "b"]
    assert cheapest_of_few_kinds(options, 2) == ["a", "b"]


@pytest.mark.parametrize(("compared", "expected"), [(None, "h100"), ("b200", "b200")])
def test_a_scripts_own_target_holds_unless_the_comparison_has_one(monkeypatch, compared, expected):
    settings = {"seed": 1, "precision": "fp8", "layers": {}, "scaler": {}, "target": compared}
    monkeypatch.setenv(ARM_VARIABLE, json.dumps({"out": "run", "settings": settings}))
    with Run(target="H100") as run:
        wrapper = run.wrap(model := Mixed())
        wrapper.step(model(torch.ones(1, 1, 32)).sum(), torch.optim.SGD(model.parameters()))
    [start] = events("run", "start")
    assert start["target"] == expected and start["layer_plans"].keys() == {"", "wide", "narrow"}
