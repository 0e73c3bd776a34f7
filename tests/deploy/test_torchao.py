"""``export --format torchao`` writes a script that quantizes the layers that the run quantized."""

import ast
import copy
import importlib
import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torchao
from pretrained_models import save_tiny
from runs import sets, summary
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from toys import flat
from transformers import AutoModelForSeq2SeqLM, GPT2Config, GPT2LMHeadModel

from fpharness import Run, wrap
from fpharness.deploy import torchao_plan
from fpharness.deploy.plans import QUANTIZED_MATMULS
from fpharness.numerics.scaling import ROTATION_SIGNS
from fpharness.translation.models.layers import Linear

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
        (mlp, "fp8+mxfp4", (), "torchao cannot train in mxfp4"),
        (mlp, "nvfp4-4over6", (), "cannot train in nvfp4-4over6. Only Transformer Engine"),
        (mlp, "amp+fp8", (), "cannot run the layer 0 in the pair amp+fp8"),
        (mlp, "fp8", ("--precision", "int8"), "--precision does not go with torchao"),
    ],
)
def test_a_plan_that_torchao_would_run_differently_is_refused(cli, model, mode, flags, message):
    run_once(model(), precision=mode)
    assert message in cli("export", "run", "--format", "torchao", "--output", "out", *flags, status=2).err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "plan",
    [{"precision": "mine"}, {"precision": "fp8+mine"}, {"precision": "fp8", "switch_at": 5, "switch_to": "mine"}],
)
def test_a_mode_of_ones_own_is_refused_by_name(cli, plan):
    run_once(mlp(), modes={"mine": {"inputs": "e3m4"}}, **plan)
    assert "cannot train in mine" in cli("export", "run", "--format", "torchao", "--output", "out", status=2).err


def test_a_script_that_rounds_differently_is_not_kept(cli, monkeypatch):
    run_once(mlp(), precision="fp8")
    monkeypatch.setitem(QUANTIZED_MATMULS, "fp8", QUANTIZED_MATMULS["fp8-rowwise"])
    assert "failed its check" in cli("export", "run", "--format", "torchao", "--output", "out", status=1).err
    assert not Path("out").exists()


def test_a_script_whose_last_gradient_is_nan_is_not_kept(cli, monkeypatch):
    run_once(mlp(), precision="fp8")
    original = torchao_plan._with_gradients

    def with_nan(*arguments):
        *others, last = original(*arguments)
        return [*others, last * torch.nan]

    monkeypatch.setattr(torchao_plan, "_with_gradients", with_nan)
    assert "failed its check" in cli("export", "run", "--format", "torchao", "--output", "out", status=1).err


def test_the_readme_keeps_the_runs_name_as_text(cli):
    run_once(mlp(), precision="fp8")
    cli("export", Path("run").rename("[a](b)"), "--format", "torchao", "--output", "out")
    assert Path("out/README.md").read_text().startswith(r"# \[a\](b), for torchao")


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def both_passes(model, rows=50):
    """Return y, dx and the first layer's dW, on fixed inputs."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 128, generator=generator, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x).float()
    return y.detach(), *torch.autograd.grad(y, (x, next(model.parameters())), torch.randn(y.shape, generator=generator))


def one_layer(cli, mode, target="b200", **options):
    """Return a layer that a run has wrapped, and a converted copy."""
    ours = nn.Sequential(nn.Linear(128, 256))
    theirs = copy.deepcopy(ours)
    run_once(ours, precision=mode, layers={"0": mode}, target=target)
    return ours, exported(cli)(theirs, **options)


@pytest.mark.parametrize(
    ("mode", "target"),
    [
        ("fp8-blockwise", "h100"),
        ("fp8", "mi300x"),
        ("fp8-rowwise+fp8", "mi300x"),
        ("mxfp8+int8", "b200"),
        ("amp-bf16+fp8", "rtx4090"),
        ("fp32+fp8-rowwise", "l40s"),
        ("fp8-blockwise+fp32", "b200"),
    ],
)
def test_each_pass_has_the_arithmetic_that_was_judged(cli, mode, target):
    ours, theirs = one_layer(cli, mode, target, emulate=True)
    assert max(map(error, both_passes(theirs), both_passes(ours))) < 0.003  # the other FP8 recipes are over 0.01 away
    assert f"mode={mode}" in repr(theirs)


def pretend_gpu(monkeypatch, capability, architecture="NVIDIA", cuda="12.9"):
    gpu = SimpleNamespace(name="the GPU", gcnArchName=architecture)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    monkeypatch.setattr(torch.version, "cuda", cuda)


A100, RTX4090, H100, B200, RTX5090 = (((major, minor),) for major, minor in [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)])
MI300, MI350 = ((9, 4), "gfx942:sramecc+:xnack-"), ((9, 5), "gfx950")


@pytest.mark.parametrize(
    ("mode", "target", "accepted", "refused"),
    [
        ("fp8", "h100", [RTX4090, H100, RTX5090, MI350], {MI300: "FNUZ", A100: "capability"}),
        ("amp-bf16+fp8", None, [H100], {MI300: "FNUZ"}),
        ("fp8-rowwise", "mi300x", [MI300], {H100: "FNUZ", MI350: "FNUZ"}),
        ("mxfp8", "b200", [B200], {RTX5090: "mxfp8", H100: "mxfp8"}),
        ("fp8+nvfp4", "b200", [B200], {RTX5090: "nvfp4"}),
    ],
)
def test_a_gpu_without_the_judged_formats_is_refused(cli, monkeypatch, mode, target, accepted, refused):
    one_layer(cli, mode, target)
    convert = exported(cli)
    for gpu, cause in refused.items():
        pretend_gpu(monkeypatch, *gpu)
        with pytest.raises(RuntimeError, match=cause):
            convert(model := nn.Sequential(nn.Linear(128, 256)))
        assert not torchao_layers(model)
    for gpu in accepted:
        pretend_gpu(monkeypatch, *gpu)
        assert torchao_layers(convert(nn.Sequential(nn.Linear(128, 256)))) == {"0"}


def torchao_blockwise_quantizers():
    """Load torchao's pure-PyTorch quantizers alone, because their module imports Triton."""
    tree = ast.parse(
        Path(torchao.__file__).with_name("prototype").joinpath("blockwise_fp8_training/kernels.py").read_text()
    )
    tree.body = [node for node in tree.body if getattr(node, "name", "").startswith("torch_blockwise_scale")]
    e4m3 = torch.float8_e4m3fn
    names = {"torch": torch, "Tuple": tuple, "EPS": 1e-12, "e4m3_dtype": e4m3, "FP8_E4M3_DTYPES": {e4m3}}
    exec(compile(tree, "kernels.py", "exec"), names)
    return [names[f"torch_blockwise_scale_{name}"] for name in ("act_quant_lhs", "act_quant_rhs", "weight_quant")]


@pytest.mark.parametrize(
    ("gpu", "cuda", "cublas"), [(H100, "12.9", True), (H100, "12.8", False), (B200, "13.0", False)]
)
def test_blockwise_hands_torchaos_kernels_the_operands_that_they_expect(cli, monkeypatch, gpu, cuda, cublas):
    one_layer(cli, "fp8-blockwise", emulate=True)
    convert, calls = exported(cli), []

    def kernel(*operands, **_):
        calls.append([each for each in operands if torch.is_tensor(each)])
        return torch.zeros(len(operands[0]), operands[1].shape[1])

    names = ["blockwise_scaled_mm"] if cublas else ["triton_fp8_gemm_1x128_128x128", "triton_fp8_gemm_1x128_128x1"]
    package = SimpleNamespace(kernels=SimpleNamespace(**dict.fromkeys(names, kernel)))
    monkeypatch.setitem(sys.modules, "torchao.prototype.blockwise_fp8_training", package)
    pretend_gpu(monkeypatch, *gpu, cuda=cuda)
    layer = convert(nn.Sequential(nn.Linear(256, 256, bias=False)))[0]

    # Every block's amax is 448 times a power of two. Only then do torchao's scales equal the judged ones.
    powers = torch.tensor([[1, 2**-3], [2**-9, 2**4]]).repeat_interleave(128, 0).repeat_interleave(128, 1)
    x, w, dy = (
        torch.rand(256, 256).bfloat16().float().masked_fill(torch.eye(128).repeat(2, 2) > 0, 1.75) * powers
        for _ in range(3)
    )
    layer.weight.data = w
    layer(x.requires_grad_()).backward(dy)
    lhs, rhs, square = torchao_blockwise_quantizers()
    x_columns, x_scales = rhs(x.detach())
    expected = [
        (lhs(x.detach()), [each.T for each in square(w)]),
        (lhs(dy), [each.T for each in square(w.T.contiguous())]),
        (lhs(dy.T.contiguous()), (x_columns, x_scales.T if cublas else x_scales)),
    ]
    for actual, ((a, a_scales), (b, b_scales)) in zip(calls, expected, strict=True):
        torch.testing.assert_close(actual, [a, b, a_scales, b_scales], rtol=0, atol=0, check_stride=True)


def test_nvfp4_keeps_checkpoints_the_rotation_and_few_numbers_of_rows(cli, monkeypatch):
    _, theirs = one_layer(cli, "nvfp4")
    plain, calls = nn.Sequential(nn.Linear(128, 256)), []
    plain.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(plain.state_dict())

    def kernel(rows, weight, bias, seed, signs):
        calls.append((len(rows), signs))
        return rows.new_empty(len(rows), len(weight))

    monkeypatch.setattr("torchao.prototype.moe_training.nvfp4_training.nvfp4_linear.nvfp4_mm_triton.apply", kernel)
    for rows in (sizes := range(4097, 8193, 117)):
        assert len(theirs(torch.empty(rows, 128))) == rows
    assert len({padded for padded, _ in calls}) == 8
    assert all(
        padded % 128 == 0 and rows <= padded < 1.125 * rows for rows, (padded, _) in zip(sizes, calls, strict=True)
    )
    assert {signs for _, signs in calls} == {ROTATION_SIGNS}


@pytest.mark.parametrize(("width", "kernel"), [(128, "TRITON"), (96, "TORCH")])
def test_mxfp8_needs_no_kernel_that_is_built_for_one_cuda(cli, monkeypatch, width, kernel):
    run_once(nn.Sequential(nn.Linear(128, width)), precision="mxfp8")
    model, calls = exported(cli)(nn.Sequential(nn.Linear(128, width))), []
    monkeypatch.setattr(
        "torchao.prototype.moe_training.mxfp8_linear.mx_mm.apply",
        lambda *args: calls.append(args) or F.linear(*args[:2]),
    )
    model(torch.ones(3, 128))
    assert (len(calls[0][0]), calls[0][8].name) == (128, kernel)


def test_int8_and_a_pair_compile_to_one_graph_with_three_matmuls_and_follow_the_switch(cli, monkeypatch):
    run_once(
        nn.Sequential(nn.Linear(128, 256)),
        precision="int8",
        layers={"0": "int8"},
        target="a100",
        switch_at=5,
        switch_to="amp-bf16+int8",
    )
    exported(cli)
    monkeypatch.syspath_prepend(Path("out").resolve())  # torch.compile traces only functions of an importable module
    script = importlib.import_module("convert")
    model, matmuls = script.convert(nn.Sequential(nn.Linear(128, 256)), emulate=True), []

    def count(graph, _):
        matmuls.append(sorted(str(node.target) for node in graph.graph.nodes if "mm." in str(node.target)))
        return make_boxed_func(graph.forward)

    backend = aot_autograd(fw_compiler=count, partition_fn=min_cut_rematerialization_partition)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for done in (4, 5):
        script.set_updates(compiled, done)
        assert max(map(error, both_passes(compiled), both_passes(model))) < 1e-6
    bf16, int8 = "aten.mm.default", "aten._int_mm.default"
    assert matmuls == [[int8], [int8, int8], [bf16], [int8, int8]]


def test_an_encoder_stays_quantized_in_eval_mode(cli):
    def encoder():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True), 1)

    x, padding = torch.randn(4, 8, 32), torch.arange(8).expand(4, 8) > 5
    run_once(encoder(), loss=lambda model: model(x).sum(), precision="fp8", target="h100")
    model = exported(cli)(encoder(), emulate=True)
    with torch.no_grad():
        for mask in (None, padding):
            expected = model.train()(x, src_key_padding_mask=mask)
            assert error(model.eval()(x, src_key_padding_mask=mask), expected) < 1e-3


def in_fp32(layer, x):
    with torch.autocast("cpu", enabled=False):
        return F.linear(x.float(), layer.weight, layer.bias).to(x.dtype)


@pytest.mark.parametrize(
    ("is_plain", "members"),
    [
        (True, {"forward": lambda layer, x: F.linear(x, layer.weight.to(dtype=x.dtype), layer.bias)}),
        (True, {"forward": lambda layer, x: F.linear(x, layer.weight.type_as(x), layer.bias.type_as(x))}),
        (True, {"forward": lambda layer, x: x @ layer.weight.T + layer.bias, "plain_linear": True}),
        (False, {"forward": lambda layer, x: F.linear(x, layer.weight)}),
        (
            False,
            {"forward": lambda layer, x: F.linear(F.dropout(x) if layer.training else x, layer.weight, layer.bias)},
        ),
        (False, {"forward": lambda layer, x: F.linear(x, layer.weight.clamp(-9, 9), layer.bias)}),
        (False, {"forward": in_fp32}),
    ],
)
def test_a_subclass_is_quantized_only_if_its_forward_does_nothing_more(cli, is_plain, members):
    members["forward"].__qualname__ = "Linear.forward"
    ours = nn.Sequential(type("Linear", (nn.Linear,), members)(128, 128))
    theirs = copy.deepcopy(ours)
    run_once(ours, precision="fp8", layers={"0": "fp8"}, target="h100")
    assert (summary("run")["compute_types"]["0"] == "fp8") == is_plain
    if is_plain:
        assert max(map(error, both_passes(exported(cli)(theirs, emulate=True)), both_passes(ours))) < 0.005
    else:
        Path("run").rename("left-out")
        run_once(nn.Sequential(nn.Linear(128, 128)), precision="fp8")
        with pytest.raises(ValueError, match="not plain linear layers"):
            exported(cli)(theirs)


def train(model, optimizer, updates, before_update=lambda done: None, wrapper=None):
    for done in updates:
        before_update(done)
        x = torch.randn(32, 128, generator=torch.Generator().manual_seed(done))
        if wrapper:
            wrapper.step(model(x).float().square().mean(), optimizer)
            continue
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x)
        optimizer.zero_grad()
        y.float().square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(("first", "later"), [("fp8", "amp-bf16"), ("fp8", "fp32"), ("fp32", "mxfp8+int8")])
def test_a_switch_comes_at_the_runs_update_and_survives_a_resume(cli, first, later):
    def start(model):
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    plain = mlp()
    ours, optimizer = start(copy.deepcopy(plain))
    with Run("run", precision=first, target="b200", switch_at=2, switch_to=later) as run:
        train(ours, optimizer, range(4), wrapper=run.wrap(ours))
    convert, set_updates = exported(cli), runpy.run_path("out/convert.py")["set_updates"]
    with pytest.raises(RuntimeError, match="set_updates"):
        convert(mlp(), emulate=True)(torch.ones(128))

    def distance(shift=0, resume_at=4):
        model, optimizer = start(convert(copy.deepcopy(plain), emulate=True))
        train(model, optimizer, range(resume_at), lambda done: set_updates(model, done + shift))
        resumed, new_optimizer = start(convert(mlp(), emulate=True))
        resumed.load_state_dict(model.state_dict())
        new_optimizer.load_state_dict(optimizer.state_dict())
        train(resumed, new_optimizer, range(resume_at, 4), lambda done: set_updates(resumed, done + shift))
        return float((resumed[0].weight - ours[0].weight).detach().norm())

    assert distance() == distance(resume_at=1) == distance(resume_at=3)
    assert 2 * distance() < min(distance(shift=-1), distance(shift=1))


def test_a_switch_at_a_fraction_follows_the_length_of_the_real_run(cli, tiny):
    keys = sets("model.hidden_size=32", "train.max_updates=4", "train.evaluate=false")
    switch = sets("precision.switch_at=0.75", "precision.switch_to=bf16")
    cli("train", tiny, "--precision", "fp8", "--target", "h100", "--out", "run", *keys, *switch)
    said = cli("export", "run", "--format", "torchao", "--output", "out")
    assert "75%" in said.out and "bf16" in said.err
    script, model = runpy.run_path("out/convert.py"), nn.Module()
    model.decoder = nn.Module()
    model.decoder.attention = nn.ModuleDict({"query": Linear(32, 32), "key": Linear(32, 32)})
    model.decoder.output = Linear(32, 32)
    layer, x = script["convert"](model, emulate=True).decoder.output, torch.randn(4, 32)
    for done, is_quantized in [(749, True), (750, False)]:
        script["set_updates"](model, done, length=1000)
        assert (error(layer(x), F.linear(x, layer.weight, layer.bias)) > 0.01) == is_quantized
    with pytest.raises(ValueError, match="length"):
        script["set_updates"](model, 750)


@pytest.mark.parametrize(
    ("first", "later", "target", "message"),
    [
        ("fp8", "fp16", "h100", "switch the layer 0 from fp8 to fp16"),
        ("fp8", "fp8-delayed", "h100", "cannot train in fp8-delayed"),
        ("fp32", "fp8", None, "does not show which matmuls were quantized"),
    ],
)
def test_a_switch_that_torchao_cannot_make_is_refused(cli, first, later, target, message):
    run_once(mlp(), precision=first, switch_at=5, switch_to=later, target=target)
    assert message in cli("export", "run", "--format", "torchao", "--output", "out", status=2).err
