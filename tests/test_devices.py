"""The checks of scripts/gpu-check. Those that can also run on the CPU do, so that the tests themselves stay sound."""

import json
import runpy
import sys
import warnings
from pathlib import Path

import pytest
import torch
from golden_model import TENSORS, error, golden_model, renamed
from runs import column, sets, summary
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from toys import CPU_MODES, flat, sgd

from fpharness import Adam, wrap
from fpharness.kernels.backends import choice, native, tensor_cores
from fpharness.kernels.backends.hardware import native_quantized_modes
from fpharness.kernels.dispatch import matmul_handlers
from fpharness.numerics.modes import MODES
from fpharness.precision.diagnostics.overflow import FIRST_WATCHED
from fpharness.precision.diagnostics.probe import Probe

GPT = Path(__file__).parents[1] / "examples/gpt.py"
NARROW = [name for name, mode in MODES.items() if mode.operands]
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def golden_batch(device):
    target = TENSORS["target"]
    return [tensor.to(device) for tensor in (TENSORS["source"], target, torch.nonzero(target[:, 1:].flatten())[:, 0])]


def loss_of(model, batch):
    likelihood, smoothing = model(*batch)
    return 0.9 * likelihood + 0.1 * smoothing


@devices
@pytest.mark.parametrize(
    ("mode", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2), ("amp", 1e-2), ("bf16", 0.1), ("amp-bf16", 0.1)]
)
def test_gradients_agree_with_the_golden_ones_in_the_type_asked_for(device, mode, tolerance):
    wrapper, probe = wrap(model := golden_model().to(device), mode, loss_scale=64), Probe()
    before = flat(wrapper.parameters())
    with probe.watching(model):
        assert wrapper.step(loss_of(model, golden_batch(device)), sgd(wrapper)).applied
    expected = flat(renamed("grad/")[name] for name, _ in wrapper.named_parameters())
    assert error((before - flat(wrapper.parameters())).cpu(), expected) < tolerance
    assert probe.layers()["encoder.layers.1"].dtype == MODES[mode].compute.name


@devices
@pytest.mark.parametrize("mode", ["fp16", "amp", "fp16-pure"])
def test_an_overflow_is_skipped_and_explained(device, mode):
    wrapper, batch = wrap(model := golden_model().to(device), mode, loss_scale=2**20), golden_batch(device)
    assert wrapper.step(loss_of(model, batch), Adam(wrapper.parameters())).reason == "gradient"
    assert wrapper.diagnose(lambda: loss_of(model, batch)).cause == "scale_too_high"


@devices
@pytest.mark.parametrize("mode", ["fp8", "fp8-rowwise", "int8"])
def test_narrow_units_are_used_where_there_are_any_and_give_what_the_emulation_gives(monkeypatch, device, mode):
    wrap(layer := torch.nn.Linear(45, 7).to(device), mode)
    x, dy, calls = torch.randn(5, 45, device=device, requires_grad=True), torch.randn(5, 7, device=device), []
    claimed, matmul = mode in native_quantized_modes(torch.device(device)), tensor_cores.matmul
    monkeypatch.setattr(tensor_cores, "matmul", lambda *operands: calls.append(1) or matmul(*operands))
    if device == "cpu":  # torch has the same two products there
        monkeypatch.setattr(tensor_cores, "has_quantized_hardware", lambda *_: True)
    found = []
    for chosen in ((tensor_cores, native), (native,)):
        monkeypatch.setattr(choice, "BACKENDS", chosen)
        found.append((y := layer(x), *torch.autograd.grad(y, (x, layer.weight), dy)))
    assert len(calls) == 3 * (claimed or device == "cpu")
    torch.testing.assert_close(*found, rtol=2**-6, atol=1e-2)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", NARROW)
def test_a_gpu_rounds_a_narrow_layer_as_a_cpu_does_also_under_a_checkpoint(mode):
    found = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        wrapper = wrap(layer := torch.nn.Linear(45, 37).to(device), mode)
        x, dy = (torch.randn(70, 45) ** 3).to(device).requires_grad_(), torch.randn(70, 37).to(device)
        y = checkpoint(layer, x, use_reentrant=True)
        wrapper.step((y * dy).sum(), sgd(wrapper), update=False)
        found.append([part.detach().cpu() for part in (y, x.grad, layer.weight.grad)])
    assert max(map(error, *found)) < 2e-3


def linear_layer(device):
    layer, x, dy = torch.nn.Linear(512, 256).to(device), torch.randn(256, 512), torch.randn(256, 256)
    return layer, lambda: (layer(x.to(device)) * dy.to(device)).square().mean()


def gpt(device):
    model, ids = runpy.run_path(str(GPT))["GPT"]().to(device), torch.randint(256, (4, 65)).to(device)
    return model, lambda: cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:])


def gradients(make, mode, device):
    torch.manual_seed(0)
    model, loss = make(device)
    wrapper = wrap(model, mode, loss_scale=1024)
    wrapper.step(loss(), sgd(wrapper), update=False)
    return flat(param.grad.cpu() for param in model.parameters())


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["fp16", "amp", "bf16", "amp-bf16", "fp8", "fp8-rowwise"])
@pytest.mark.parametrize(("make", "most_apart"), [(linear_layer, 0.5), (gpt, 2)])
def test_a_gpus_gradients_agree_with_the_cpus_emulation(capsys, make, most_apart, mode):
    """Distances are in units of the emulation's own error against FP32.

    One layer must make nearly the same errors on both devices. In a deep model, one different rounding changes all the
    later ones, so only the size of the error must agree. Two independent errors of one size are 1.41 apart.
    """
    exact, emulated, real = (gradients(make, *each) for each in (("fp32", "cpu"), (mode, "cpu"), (mode, "cuda")))
    unit = (emulated - exact).norm()
    size, apart = (real - exact).norm() / unit, (real - emulated).norm() / unit
    with capsys.disabled():  # for the report of scripts/gpu-check
        sys.stdout.write(f"emulated error {unit / exact.norm():.1e}; the GPU's is {size:.2f} of it, {apart:.2f} apart ")
    assert 1 / 1.5 < size < 1.5 and apart < most_apart


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["fp16", "amp", "bf16", "amp-bf16"])
@pytest.mark.parametrize("masking", [None, torch.bool, torch.float32])
def test_what_is_left_to_torch_on_a_gpu_is_what_the_rules_give(monkeypatch, mode, masking):
    layers = (torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0) for _ in range(2))
    wrapper, x = wrap(model := torch.nn.ModuleList(layers).cuda(), mode), torch.randn(5, 3, 16).cuda()
    mask = masking and (torch.ones(5, 5).triu(1).bool() if masking == torch.bool else torch.ones(5, 5).triu() * -1e9)
    found, mask = [], mask if mask is None else mask.cuda()
    for _ in range(2):
        with wrapper.compute():
            y = model[1](model[0](x, mask), mask)
        found.append(flat([y, *torch.autograd.grad(y[..., 0].sum(), [*model.parameters()])]))
        monkeypatch.setattr(matmul_handlers, "_native_call_suffices", lambda *_: False)
    assert torch.equal(*found) and found[0].isfinite().all()


@devices
@pytest.mark.parametrize("mode", ["amp", "amp-bf16", "bf16"])
def test_a_large_mask_stays_finite_in_a_models_own_fp16_block(device, mode):
    layers, x = torch.nn.ModuleList([torch.nn.MultiheadAttention(16, 2)]).to(device), torch.randn(5, 3, 16).to(device)
    with wrap(layers, mode).compute(), torch.autocast(device, torch.float16):
        assert layers[0](x, x, x, attn_mask=torch.full((5, 5), -1e9, device=device))[0].isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["fp32", "tf32", "fp16", "amp", "bf16", *NARROW])
def test_an_update_waits_for_the_gpu_once_and_cudnn_has_flat_weights(mode):
    wrapper, batch = wrap(model := golden_model().cuda(), mode, grad_clip=5, loss_scale=64), golden_batch("cuda")
    optimizer = torch.optim.Adam(wrapper.parameters(), fused=True)
    for _ in range(FIRST_WATCHED):
        wrapper.step(loss_of(model, batch), optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            wrapper.step(loss_of(model, batch), optimizer)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    messages = [str(warning.message) for warning in caught]
    assert sum("called a synchronizing" in message for message in messages) == 1
    assert not any("contiguous chunk" in message for message in messages)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", [*CPU_MODES, "tf32", "fp8", "mxfp8", "int8"])
@pytest.mark.parametrize("arch", ["gnmt", "transformer"])
def test_a_run_trains_on_the_gpu_resumes_there_and_opens_on_the_cpu(cli, tiny, arch, mode):
    learning = ["model.pre_norm=true"] if arch == "transformer" else []  # without it, this rate is too high anywhere
    options = sets("train.max_updates=70", f"model.arch={arch}", *learning)
    cli("train", tiny, "--precision", mode, "--device", "cuda", "--out", "run", *options)
    cli("train", "--resume", "--out", "run", "--device", "cuda", *sets("train.max_updates=75"))
    assert summary("run")["validation_loss"] < 0.65 * column("run", "loss")[0]
    on_cpu = json.loads(cli("evaluate", "run", "--device", "cpu", "--json").out)
    assert on_cpu["chrf"] == pytest.approx(summary("run")["test"]["chrf"], abs=3)
