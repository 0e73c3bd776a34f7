"""The moving average, R-Drop, subword dropout and the weights of corpora, in training."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from runs import column, interrupt_at, sets, summary
from safetensors.torch import load_file

from fpharness.kernels.ops import r_drop
from fpharness.machine.world import World
from fpharness.numerics.modes import MODES
from fpharness.observer import SILENT
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.data.tokenizers.learnt import tokenizer_for
from fpharness.translation.recipe.files import load_recipe, parse_assignments
from fpharness.translation.training.feed import TrainingData
from fpharness.translation.training.strategies import DataParallel
from fpharness.translation.training.trainer import Trainer

ALL = ("train.ema_decay=0.8", "train.r_drop=5", "train.subword_dropout=0.1", "data.train_weights=[1.5]")


def trainer_of(tiny, *assignments):
    recipe = load_recipe(str(tiny), parse_assignments(assignments))
    corpus = load_corpus(recipe.data, SILENT)
    data = TrainingData(corpus, tokenizer_for(corpus, recipe.tokenizer, SILENT), recipe, SILENT)
    return Trainer(recipe, data, DataParallel(World(torch.device("cpu"))))


def test_the_twin_loss_and_its_gradient_are_torchs_in_any_chunks(monkeypatch):
    monkeypatch.setitem(r_drop._CHUNK_VALUES, "cpu", 30)
    logits, labels = torch.randn(14, 10, dtype=torch.float64).mul(3).requires_grad_(), torch.randint(10, (7,)).repeat(2)
    p, q = logits.log_softmax(1).chunk(2)
    both_ways = sum(F.kl_div(a, b, reduction="sum", log_target=True) for a, b in ((p, q), (q, p)))
    plain = [F.cross_entropy(logits, labels, reduction="sum", label_smoothing=share) for share in (0.0, 1.0)]
    expected, found = torch.stack([*plain, both_ways / 2]), torch.stack(r_drop.r_drop_terms(logits, labels))
    upstream = torch.tensor([0.9, 0.1, 5.0], dtype=torch.float64)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(terms, logits, upstream) for terms in (found, expected)))


def test_r_drop_is_half_the_papers_loss_over_two_passes_with_different_masks(tiny):
    trainer = trainer_of(tiny, "train.r_drop=5", "model.dropout=0.3")
    (part,), model = trainer.feed.at(0).parts, trainer.wrapper.model
    seen = []
    with model.classifier.register_forward_hook(lambda module, args, logits: seen.append(logits.detach())):
        loss = trainer.attempt().loss
    labels = part.batch.target[:, 1:].flatten()[part.batch.positions]
    p, q = seen[0].log_softmax(1).chunk(2)
    divergence = ((p.exp() - q.exp()) * (p - q)).sum() / 2
    papers = F.cross_entropy(seen[0], labels, reduction="sum", label_smoothing=0.1) + 5 * divergence
    assert divergence > 0 and torch.equal(*labels.chunk(2)) and loss == pytest.approx(float(papers) / 2 / len(p))


@pytest.mark.parametrize("mode", ["fp16", "fp16-lean"])
def test_the_average_weighs_the_applied_updates_alone_and_leaves_training_as_it_was(tiny, mode):
    rough = (f"precision.mode={mode}", "precision.init_scale=1048576")
    averaged, plain, history = trainer_of(tiny, *rough, "train.ema_decay=0.5"), trainer_of(tiny, *rough), {}
    while plain.progress.update < 4:
        averaged.attempt(), plain.attempt()
        history[plain.progress.update] = {name: value.clone() for name, value in plain.weights().items()}
    assert plain.progress.attempt > 4
    for name, value in averaged.weights().items():
        expected = sum(share / 15 * history[update][name].double() for update, share in enumerate((1, 2, 4, 8), 1))
        torch.testing.assert_close(value, expected.float(), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("mode", [name for name in MODES if name != "tf32" and not name.endswith("-ocp")])
def test_all_of_them_go_on_exactly_from_a_snapshot_in_every_mode(tiny, mode):
    first, second = (trainer_of(tiny, *ALL, f"precision.mode={mode}", "precision.init_scale=64") for _ in range(2))
    first.attempt()
    second.restore(first.snapshot())
    first.attempt(), second.attempt()
    assert second.progress.update == 2
    torch.testing.assert_close(first.snapshot().tensors, second.snapshot().tensors, rtol=0, atol=0)


def test_a_run_resumes_exactly_and_its_model_is_the_average(cli, tiny, monkeypatch):
    options = [tiny, *sets(*ALL, "data.train_tags=<de>", "data.test_tags=<de>", "search.max_length=9")]
    options += sets("train.max_updates=18", "train.checkpoint_every=5")
    cli("train", *options, "--out", "unbroken")
    interrupt_at(monkeypatch, 8)
    cli("train", *options, "--out", "run", status=130)
    for change in ("train.ema_decay=0.9", "data.train_weights=[2]", "data.train_tags=<fr>"):
        assert "cannot change" in cli("train", "--resume", "--out", "run", "--set", change, status=2).err
    cli("train", "--resume", "--out", "run")
    assert summary("run")["weights_sha256"] == summary("unbroken")["weights_sha256"]
    assert column("run", "batches_per_epoch", "start")[0] == 16  # 161 pairs, 1.5 times, by 16
    assert cli("translate", "run", "--input", "run/test.src").out == Path("run/test.hyp").read_text()
    weights, state = (
        load_file(f"run/checkpoints/attempt-00000018/{name}.safetensors") for name in ("weights", "optimizer")
    )
    assert not torch.equal(weights["embedding.weight"], state["trained/embedding.weight"])


def test_r_drop_without_dropout_is_refused(cli, tiny):
    assert "cannot be 0" in cli("train", tiny, *sets("train.r_drop=5", "model.dropout=0"), status=2).err
