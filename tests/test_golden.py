"""Agreement with NVIDIA's GNMT v2."""

import pytest
import torch
from golden_model import FACTS, TENSORS, error, golden_loss, golden_model, renamed
from torch.nn.utils.rnn import pad_sequence
from toys import best_ids

from fpharness import FP16Optimizer, FP32Optimizer, wrap
from fpharness.optim import schedules
from fpharness.translation.data.tokenizers.base import Vocabulary
from fpharness.translation.search.settings import SearchSettings


def test_logits_agree():
    model, source, target = golden_model(), TENSORS["source"], TENSORS["target"]
    logits = model.classifier(model.decode(model.encode(source), source, target[:, :-1]))
    real = target[:, 1:] != 0
    assert error(logits[real], TENSORS["logits"][real]) < 1e-4


def test_loss_and_gradients_agree():
    model = golden_model()
    loss = golden_loss(model)
    loss.backward()
    assert error(loss, TENSORS["loss_sum"]) < 1e-4
    errors = {name: error(param.grad, renamed("grad/")[name]) for name, param in model.named_parameters()}
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 5e-3), ("amp", 5e-3)])
def test_twenty_updates_follow_the_loss_curve(precision, tolerance):
    model = golden_model()
    wrapper = wrap(model, precision, grad_clip=5, loss_scale=256)
    optimizer = torch.optim.Adam(wrapper.fp32_params, lr=2e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: schedules.gnmt(done + 1, 20, 5))
    rates, losses = [], []
    for _ in range(20):
        rates.append(optimizer.param_groups[0]["lr"])
        losses.append(8 * wrapper.step(golden_loss(model) / 8, optimizer, scheduler).loss)
    assert rates == pytest.approx(FACTS["fp32_training"]["lr_of_update"], rel=1e-9)
    assert losses == pytest.approx(FACTS["fp32_training"]["loss_sum_before_update"], rel=tolerance)


def test_schedule_matches():
    expected = FACTS["schedule_1000_updates"]
    ours = {k: 2e-3 * schedules.gnmt(int(k), 1000, schedules.default_warmup(1000)) for k in expected}
    assert ours == pytest.approx(expected, rel=1e-9)


def test_loss_scale_trace_matches():
    facts, model = FACTS["loss_scale"], torch.nn.Linear(1, 1)
    wrapper = FP16Optimizer(model, loss_scale=facts["init"], dls_upscale_interval=facts["growth_interval"])
    optimizer = torch.optim.SGD(wrapper.fp32_params, lr=0)
    sizes = [1e9 if attempt in facts["overflow_at_attempts"] else 0.1 for attempt in range(1, 41)]
    trace = [wrapper.step(model(torch.ones(1)).sum() * size, optimizer).new_scale for size in sizes]
    assert trace == facts["scale_after_attempt"]


@pytest.mark.parametrize(("name", "beam_size"), [("greedy", 1), ("beam5", 5)])
def test_search_matches(name, beam_size):
    facts, model = FACTS["search"], golden_model().eval()
    settings = SearchSettings(
        beam_size=beam_size, coverage_penalty=0, max_length=facts["max_length"], max_length_ratio=0
    )
    source = pad_sequence([torch.tensor(ids) for ids in facts["sources"]], batch_first=True)
    with torch.no_grad(), FP32Optimizer(model).compute():
        assert best_ids(model, source, settings, Vocabulary(24)) == facts[name]
