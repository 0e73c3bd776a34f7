import pytest
import torch

from fpharness import wrap
from fpharness.kernels.backends import onednn
from fpharness.kernels.ops import lstm
from fpharness.translation.models.build import build_model
from fpharness.translation.models.settings import ModelSettings

COMPACT = {"attention": "dot", "tie_classifier": True, "embedding_scale": 8, "first_residual": 2, "output_layer": True}
PRE_NORM = {"arch": "transformer", "pre_norm": True, "decoder_layers": 2}
KINDS = {"gnmt": {}, "compact": COMPACT, "transformer": {"arch": "transformer"}, "pre-norm": PRE_NORM}
KINDS["shortcuts"] = COMPACT | {"shortcuts": True}
SOURCE = torch.tensor([[2, 5, 6, 7, 8, 3], [2, 9, 3, 0, 0, 0]])
TARGET = torch.tensor([[2, 4, 5, 6], [2, 7, 8, 9]])


@pytest.fixture(params=KINDS)
def model(request):
    return build_model(ModelSettings(hidden_size=16, layers=3, **KINDS[request.param]), 13).eval()


def states(model, source, target):
    return model.decode(model.encode(source), source, target)


@pytest.mark.parametrize("aligned", [False, True])
def test_an_aligned_transformer_begins_by_favoring_the_source_and_not_its_own_input(aligned):
    torch.manual_seed(0)
    model = build_model(ModelSettings(hidden_size=96, layers=2, aligned_init=aligned, **PRE_NORM), 500).eval()
    source, target = (4 + torch.randperm(496)[:480]).view(2, 60, 4)
    logits = model.classifier(states(model, source, target))
    scores = (logits - logits.mean(2, keepdim=True)) / logits.std(2, keepdim=True)
    of_source, of_input = (scores.gather(2, ids[:, :, None]).mean() for ids in (source, target))
    assert (of_source > 1, of_input < 1) == (aligned, aligned)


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


@pytest.mark.parametrize("pre_norm", [False, True])
def test_an_encoder_layer_matches_torch(pre_norm):
    ours = build_model(ModelSettings(arch="transformer", hidden_size=16, pre_norm=pre_norm), 13).encoder[0].eval()
    theirs = torch.nn.TransformerEncoderLayer(16, 4, 64, 0, batch_first=True, norm_first=pre_norm)
    theirs.linear1, theirs.linear2, theirs.self_attn.out_proj = ours.expand, ours.contract, ours.attention.output
    theirs.self_attn.in_proj_weight.data = torch.cat([part.weight for part in ours.attention.children()][:3])
    values = 3 * torch.randn(2, 6, 16)
    torch.testing.assert_close(ours(values, SOURCE == 0), theirs(values, src_key_padding_mask=SOURCE == 0))


@pytest.mark.parametrize("key", ["attention_dropout", "activation_dropout"])
def test_the_inner_dropouts_act_only_in_training(key):
    model = build_model(ModelSettings(arch="transformer", hidden_size=16, layers=1, dropout=0, **{key: 0.5}), 13)
    for training in (True, False):
        assert torch.equal(*(states(model.train(training), SOURCE, TARGET) for _ in range(2))) != training


def test_shortcuts_carry_the_embeddings_past_zeroed_lstms():
    model = build_model(ModelSettings(hidden_size=16, layers=2, first_residual=2, shortcuts=True), 13).eval()
    for name, param in model.named_parameters():
        param.data.mul_(0 if "_l0" in name else 10)
    source, target = model.embedding(SOURCE[:1]), model.embedding(TARGET[:1])
    queries, keys = model.decoder.second_attention.query(target), model.decoder.attention.key(source)
    context = torch.nn.functional.scaled_dot_product_attention(queries, keys, source)
    torch.testing.assert_close(states(model, SOURCE[:1], TARGET[:1]), target + context)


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


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("mode", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3), ("amp", 5e-3)])
def test_onednn_and_torch_give_the_same_loss_and_gradients(model, without_kernels, monkeypatch, mode, tolerance):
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
