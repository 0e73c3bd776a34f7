import pytest
import torch
import torch.nn.functional as F
from golden_model import error

from fpharness import wrap
from fpharness.kernels import attention, loss, lstm, onednn
from fpharness.models.build import build_model
from fpharness.models.gnmt import Attention
from fpharness.models.layers import LSTM, Classifier, Dropout
from fpharness.models.settings import ModelSettings
from fpharness.numerics.modes import FP64

COMPACT = {"attention": "dot", "tie_classifier": True, "embedding_scale": 8, "first_residual": 2, "output_layer": True}
KINDS = {"gnmt": {}, "compact": COMPACT, "transformer": {"arch": "transformer"}}
SOURCE = torch.tensor([[2, 5, 6, 7, 8, 3], [2, 9, 3, 0, 0, 0]])
TARGET = torch.tensor([[2, 4, 5, 6], [2, 7, 8, 9]])


@pytest.fixture(params=KINDS)
def model(request):
    return build_model(ModelSettings(hidden_size=16, layers=3, **KINDS[request.param]), 13).eval()


def states(model, source, target):
    return model.decode(model.encode(source), source, target)


def test_padding_changes_nothing(model):
    torch.testing.assert_close(states(model, SOURCE, TARGET)[1:], states(model, SOURCE[1:, :3], TARGET[1:]))


def test_decoding_step_by_step_equals_decoding_at_once(model):
    state, steps = model.start_search(SOURCE), []
    for tokens in TARGET.T:
        step, _, state = model.search_step(tokens[:, None], state)
        steps.append(step)
    torch.testing.assert_close(torch.cat(steps, 1), states(model, SOURCE, TARGET))


@pytest.mark.parametrize("mode", ["fp16", "amp", "bf16", "amp-bf16"])
def test_half_modes_stay_near_fp32(model, mode):
    expected = model(SOURCE, TARGET, torch.arange(6))
    wrap(model, mode)
    torch.testing.assert_close(model(SOURCE, TARGET, torch.arange(6)), expected, rtol=2e-2, atol=0)


def test_gnmt_starts_as_published():
    model = build_model(ModelSettings(hidden_size=64, layers=2), 100)
    params = dict(model.named_parameters())
    assert len(model.classifier.weight) == 104
    assert params.pop("decoder.attention.gain").item() == 1 / 8
    for name, param in params.items():
        zero = "bias_hh" in name or name == "decoder.attention.bias"
        assert param.abs().max() == 0 if zero else 0.08 < param.abs().max() <= 0.1, name


def test_transformer_tiny_has_the_published_size():
    model = build_model(ModelSettings(arch="transformer", hidden_size=128, layers=4, feed_forward=256), 10000)
    assert round(sum(param.numel() for param in model.parameters()), -5) == 2_600_000


@pytest.mark.parametrize("mode", ["fp32", "fp16", "amp"])
@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_row_stays_finite(mode, additive):
    wrap(layer := Attention(8, additive), mode)
    values = torch.randn(2, 3, 8)
    context, weights = layer(values, values, values, torch.tensor([[False, True, True], [True] * 3]))
    assert context.isfinite().all()
    assert weights[0].tolist() == [[1, 0, 0]] * 3


def test_chunked_attention_has_the_right_gradients(monkeypatch):
    monkeypatch.setitem(attention.CHUNK_VALUES, "cpu", 50)
    inputs = [torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 2, 4), (5, 3, 4), (4,))]
    assert torch.autograd.gradcheck(attention._AdditiveScores.apply, [*inputs, FP64])


def test_the_fused_loss_equals_cross_entropy_across_chunks(monkeypatch):
    monkeypatch.setitem(loss.CHUNK_VALUES, "cpu", 1)
    layer, labels = Classifier(8, 40), torch.randint(40, (600,))
    inputs = [torch.randn(600, 8, requires_grad=True), *layer.parameters()]
    likelihood, smoothing = layer(inputs[0], labels)
    losses = (
        0.9 * likelihood + 0.1 * smoothing,
        F.cross_entropy(layer(inputs[0]), labels, label_smoothing=0.1, reduction="sum"),
    )
    ours, theirs = ((loss, *torch.autograd.grad(loss, inputs)) for loss in losses)
    assert max(error(a, b.detach()) for a, b in zip(ours, theirs, strict=True)) < 1e-5


@pytest.mark.parametrize("mode", ["fp16", "amp"])
def test_the_fused_loss_rounds_the_logit_gradient_after_scaling(mode):
    wrap(layer := Classifier(1, 8), mode)
    torch.nn.init.constant_(layer.weight, 1e-5)
    found = {}
    for scale in (1, 8192):
        likelihood, _ = layer(torch.full((1, 1), 1e4), torch.tensor([0]))  # 1e-8 x 1e4 would fit, were it not rounded
        found[scale] = torch.autograd.grad(likelihood * 1e-8 * scale, layer.weight)[0].abs().max().item() / scale
    assert found[1] == 0
    assert 5e-5 < found[8192] < 1e-4


@pytest.mark.parametrize("mode", ["fp16", "amp"])
def test_a_summed_loss_may_pass_65504(mode):
    wrap(layer := Classifier(1, 16), mode)
    assert 65504 < layer(torch.zeros(50_000, 1), torch.arange(50_000) % 16)[0] < 1e6


def test_dropout_keeps_the_mean_and_its_mask_ignores_type_and_layout():
    masks = []
    for values in (torch.ones(300, 333), torch.ones(333, 300).half().T):
        torch.manual_seed(1)
        masks.append(Dropout(0.2)(values).float())
    assert torch.equal(*masks)
    assert masks[0].unique().tolist() == [0, 1.25]
    assert masks[0].mean().item() == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize(("mode", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3), ("amp", 2e-3)])
def test_the_lean_lstm_equals_torchs(monkeypatch, mode, tolerance, steps):
    wrap(layer := LSTM(5, 7), mode, fp32_outputs=False)
    inputs, upstream, found = torch.randn(3, steps, 5, requires_grad=True), torch.randn(3, steps, 7), []
    for width in (8, 7):
        monkeypatch.setattr(lstm, "LEAN_FROM_WIDTH", width)
        outputs = layer(inputs)
        found.append((outputs, *torch.autograd.grad((outputs * upstream).sum(), [inputs, *layer.parameters()])))
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance / 10)


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("mode", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3), ("amp", 5e-3)])
def test_both_product_libraries_give_the_same_loss_and_gradients(model, monkeypatch, mode, tolerance):
    monkeypatch.setattr(onednn, "MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(onednn, "BLOCK_VALUES", 48)
    monkeypatch.setattr(lstm, "LEAN_FROM_WIDTH", 1)
    wrap(model, mode)

    def results(use_onednn):
        monkeypatch.setattr(onednn, "IS_FASTER", use_onednn)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loss = sum(model(SOURCE, TARGET, torch.arange(6)))
            gradients = torch.autograd.grad(loss * 64, list(model.parameters()))
        assert any("_linear_pointwise" in event.name for event in profile.events()) == use_onednn
        return loss, torch.cat([gradient.flatten().float() for gradient in gradients])

    for ours, torchs in zip(results(True), results(False), strict=True):
        assert (ours - torchs).norm() <= tolerance * torchs.norm()
