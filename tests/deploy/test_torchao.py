"""``export --format torchao`` writes a script that quantizes the layers that the run quantized."""

import copy
import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from pretrained_models import save_tiny
from runs import sets, summary
from torch import nn
from toys import flat
from transformers import AutoModelForSeq2SeqLM, GPT2Config, GPT2LMHeadModel

from fpharness import Run, wrap
from fpharness.deploy import torchao_plan
from fpharness.deploy.torchao_plan import RECIPES

IDS = torch.randint(64, (7, 15), generator=torch.Generator().manual_seed(0))  # the row count needs padding


def gpt2():
    return GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=64)).eval()


def gradients(model):
    loss = F.cross_entropy(model(IDS[:, :-1]).logits.flatten(0, 1), IDS[:, 1:].flatten())
    return flat(torch.autograd.grad(loss, list(model.parameters())))


def run_once(*models, loss=lambda model: model(torch.ones(2, 128)).sum(), **plan):
    with Run("run", **plan) as run:
        for wrapper in [run.wrap(model) for model in models]:
            wrapper.step(loss(wrapper.model), torch.optim.SGD(wrapper.parameters(), 0))


def exported(cli, file="convert.py"):
    if not Path("out").exists():
        cli("export", "run", "--format", "torchao", "--output", "out")
    assert "fpharness" not in Path("out", file).read_text()
    return runpy.run_path(f"out/{file}")["convert"]


def torchao_layers(model):
    return {name for name, module in model.named_modules() if type(module).__module__.startswith("torchao")}


class Shifted(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) + 100


def mlp():
    return nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 16))


@pytest.mark.parametrize(("mode", "layers"), [("fp8", {"*.mlp": "fp8-rowwise"}), ("mxfp8", None), ("int8", None)])
def test_gpt2_gets_exactly_the_judged_layers_and_their_gradients(cli, mode, layers):
    theirs = copy.deepcopy(ours := gpt2())
    plain, before = copy.deepcopy(ours), dict(theirs.named_parameters())
    run_once(ours, loss=lambda model: model(IDS).logits.mean(), precision=mode, layers=layers, target="b200")
    assert exported(cli)(theirs, emulate=True) is theirs
    judged = {name for name, kind in summary("run")["compute_types"].items() if "float" not in kind}
    assert torchao_layers(theirs) == judged and len(judged) == 4
    assert all(before[name] is param for name, param in theirs.named_parameters())
    assert theirs.state_dict().keys() == plain.state_dict().keys()
    for model in (theirs, plain):  # so that the unquantized layers round as they do under autocast on a GPU
        wrap(model, "amp-bf16")
    expected = gradients(ours)
    assert 3 * (gradients(theirs) - expected).norm() < (gradients(plain) - expected).norm()
    assert f"{mode}, in " in (readme := Path("out/README.md").read_text()) and "not checked" not in readme


def test_a_fine_tuned_t5_keeps_its_fp32_modules_in_fp32(cli, tiny):
    keys = sets("train.max_updates=1", "train.evaluate=false")
    t5 = save_tiny("t5", Path("t5"))
    cli("train", tiny, "--pretrained", t5, "--precision", "int8", "--target", "a100", "--out", "run", *keys)
    model, types = exported(cli)(AutoModelForSeq2SeqLM.from_pretrained("t5"), emulate=True), {}
    assert torchao_layers(model) == {name for name, kind in summary("run")["compute_types"].items() if kind == "int8"}
    for name, layer in model.encoder.block[0].layer[1].DenseReluDense.named_children():
        layer.register_forward_hook(lambda _, args, output, name=name: types.update({name: output.dtype}))
    with torch.autocast("cpu", torch.bfloat16):
        model(IDS, labels=IDS).loss.backward()
        model.encoder.block[0].layer[1].DenseReluDense.wo(input=torch.ones(model.config.d_ff).bfloat16())
    assert (types["wi"], types["wo"]) == (torch.bfloat16, torch.float32)


def test_a_model_that_lacks_a_layer_is_left_as_it_was(cli):
    run_once(mlp(), precision="fp8")
    with pytest.raises(ValueError, match=r"are missing.*: 2$"):
        exported(cli)(model := mlp()[:2])
    assert not torchao_layers(model)
    model = exported(cli)(mlp(), emulate=True)
    assert torchao_layers(model) == {"0", "2"}
    assert model[0](input=torch.ones(0, 128)).shape == (0, 128)
    (own := mlp())[2] = Shifted(128, 16)
    for other in (model, own):
        with pytest.raises(ValueError, match="not plain linear layers, or are already converted"):
            exported(cli)(other)


def test_a_mode_that_no_cpu_runs_is_said_to_be_unchecked_and_each_model_gets_a_script(cli):
    odd = nn.Sequential()
    odd.add_module('"""\nraise SystemExit #', nn.Linear(128, 128))
    run_once(mlp(), odd, precision="nvfp4", layers={"*Exit*": "fp8"}, target="b200")
    result = json.loads(cli("export", "run", "--format", "torchao", "--output", "out", "--json").out)
    assert [(check["mode"], check["converted"] is None) for check in result["checks"]] == [
        ("nvfp4", True),
        ("fp8", False),
    ]
    assert "nvfp4, in 1 layer: not checked" in Path("out/README.md").read_text()
    assert (
        torchao_layers(exported(cli)(mlp())) == {"0"} and len(torchao_layers(exported(cli, "convert_2.py")(odd))) == 1
    )
    with pytest.raises(ValueError, match="cannot emulate nvfp4"):
        exported(cli)(mlp(), emulate=True)


def test_exporting_a_scripts_run_imports_nothing_of_translation():
    run_once(mlp(), precision="fp8")
    script = """
import sys
from fpharness.cli.main import run
assert run(["export", "run", "--format", "torchao", "--output", "out"]) == 0
assert not [name for name in sys.modules if name.startswith("fpharness.translation")]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class TiedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.table = nn.Linear(128, 16), nn.Embedding(32, 16)

    def forward(self, inputs):
        return self.body(inputs) @ self.table.weight.T


@pytest.mark.parametrize(
    ("model", "mode", "flags", "message"),
    [
        (mlp, "bf16", (), "no quantized layer"),
        (mlp, "mxfp4", (), "torchao cannot train in mxfp4"),
        (mlp, "fp8-delayed", (), "Only Transformer Engine"),
        (lambda: nn.Linear(128, 10), "fp8", (), "multiples of 16). Train again with a target"),
        (TiedHead, "fp8", (), "torchao cannot: (model) (not a linear layer)"),
        (mlp, "fp8", ("--precision", "int8"), "--precision does not go with torchao"),
    ],
)
def test_a_plan_that_torchao_would_run_differently_is_refused(cli, model, mode, flags, message):
    run_once(model(), precision=mode)
    assert message in cli("export", "run", "--format", "torchao", "--output", "out", *flags, status=2).err
    assert not Path("out").exists()


def test_a_script_that_rounds_differently_is_not_kept(cli, monkeypatch):
    run_once(mlp(), precision="fp8")
    monkeypatch.setitem(RECIPES, "fp8", RECIPES["fp8-rowwise"])
    assert "failed its check" in cli("export", "run", "--format", "torchao", "--output", "out", status=1).err
    assert not Path("out").exists()


def test_a_script_whose_last_gradient_is_nan_is_not_kept(cli, monkeypatch):
    run_once(mlp(), precision="fp8")
    original = torchao_plan._output_and_gradients

    def with_nan(*arguments):
        *others, last = original(*arguments)
        return [*others, last * torch.nan]

    monkeypatch.setattr(torchao_plan, "_output_and_gradients", with_nan)
    assert "failed its check" in cli("export", "run", "--format", "torchao", "--output", "out", status=1).err


def test_the_readme_keeps_the_runs_name_as_text(cli):
    run_once(mlp(), precision="fp8")
    cli("export", Path("run").rename("[a](b)"), "--format", "torchao", "--output", "out")
    assert Path("out/README.md").read_text().startswith(r"# \[a\](b), for torchao")
