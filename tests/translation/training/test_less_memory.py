"""LoRA, recomputation and small moments in the trainer, and its estimate of memory and disk."""

import json
import re
import shutil
from functools import reduce
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from comparisons import in_this_process
from pretrained_models import PAIRS, language_keys, save_tiny
from runs import column, interrupt_at, sets, summary
from safetensors.torch import load_file
from torch import nn

from fpharness import TranslationModel, Translator
from fpharness.kernels.ops import cross_entropy
from fpharness.machine import memory
from fpharness.observer import SILENT
from fpharness.run.files.example_losses import FOLDER, ExampleLosses
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.stored.opening import recipe_of
from fpharness.translation.training.recompute import recompute_activations
from fpharness.translation.training.trainer import Trainer

SOURCES, TARGETS = map(list, zip(*PAIRS[:6], strict=True))
SHORT = sets("train.max_updates=6", "train.batch_sentences=8", "search.beam_size=1", "search.max_length=8")
UNQUANTIZED = sets("model.hidden_size=64")  # so that its matrices are large enough for blocks


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    home = tmp_path_factory.mktemp("pretrained")
    return lambda family: home / family if (home / family).exists() else save_tiny(family, home / family)


@pytest.fixture
def tune(cli, tiny, models):
    def call(family, *more, out="run", status=0):
        keys = sets(*language_keys(family), "optimizer.lr=0.01")
        return cli("train", tiny, "--pretrained", models(family), "--out", out, *SHORT, *keys, *more, status=status)

    return call


def last(run, file):
    return load_file(max(Path(run).glob("checkpoints/attempt-*")) / f"{file}.safetensors")


def scores(run, **options):
    return Translator.load(run, precision="fp32", **options).score(SOURCES, TARGETS)


@pytest.mark.parametrize("family", ["t5", "flan", "marian", "nllb"])
def test_an_export_merges_the_adapter_that_the_checkpoints_hold_alone(cli, tune, family):
    said = tune(family, "--lora", 2, "--precision", "bf16", "--no-eval").err
    learnt = {name: each for name, each in last("run", "weights").items() if not name.endswith((".ids", ".scale"))}
    adapter = sum(weight.numel() for name, weight in learnt.items() if ".lora_" in name)
    assert f"Training {adapter:,} of {summary('run')['parameters']:,} parameters" in said
    assert all(".lora_" in name or name == "final_logits_bias" for name in last("run", "weights"))
    assert scores("run") != pytest.approx(scores("run/initial-weights"), rel=1e-3)
    cli("export", "run", "--format", "transformers", "--output", "out")
    assert not [name for name in load_file("out/model.safetensors") if "lora" in name or "base_layer" in name]
    transformers.AutoModelForSeq2SeqLM.from_pretrained("out")
    tune(family, "--pretrained", "out", "--no-eval", *sets("train.max_updates=1"), out="merged")
    assert scores("merged/initial-weights") == pytest.approx(scores("run"), rel=1e-4)


@pytest.mark.parametrize(("mode", "dtype"), [("bf16", torch.bfloat16), ("amp", torch.float16), ("fp32", torch.float32)])
def test_the_base_is_held_once_in_the_modes_type_and_never_changes(tune, monkeypatch, mode, dtype):
    seen, snapshot = [], Trainer.snapshot
    monkeypatch.setattr(Trainer, "snapshot", lambda own: seen.append(own) or snapshot(own))
    tune("t5", "--lora", 2, "--precision", mode, *sets("precision.init_scale=1"))
    initial = last("run/initial-weights", "weights")
    for name, weight in seen[0].base.items():
        assert weight.dtype == (torch.float32 if weight.dim() == 1 or ".wo." in name else dtype)
        rows = min(len(initial[name]), 100)  # added characters come after those
        assert torch.equal(weight[:rows], initial[name][:rows].to(weight.dtype)) and not weight.requires_grad
    assert seen[0].base.keys() == initial.keys()


def test_a_lora_run_stands_alone_and_resumes_exactly(cli, tiny, tune, models, monkeypatch):
    shutil.copytree(models("t5"), "model")
    flags = "--lora", 2, "--precision", "bf16", "--pretrained", "model", *sets("train.ema_decay=0.5")
    tune("t5", *flags, out="whole")
    interrupt_at(monkeypatch, 3)
    tune("t5", *flags, status=130)
    shutil.rmtree("model")
    Path("run").rename("moved")
    Path("moved/before-training.json").unlink()
    cli("train", "--resume", "--out", "moved")
    for key in ("weights_sha256", "before_training", "test"):
        assert summary("moved")[key] == summary("whole")[key]
    sources = Path("moved/test.src").read_text("utf-8").splitlines()
    assert Translator.load("moved").translate(sources) == Path("moved/test.hyp").read_text("utf-8").splitlines()
    cli("replay", "moved")
    assert "cannot change train.lora" in cli("train", "--resume", "--out", "moved", "--lora", 4, status=2).err
    for out, more in (("full", ()), ("again", ("--lora", 3))):
        cli("train", tiny, "--init-from", "moved", "--out", out, "--no-eval", *SHORT, *more)
        assert scores(f"{out}/initial-weights") == pytest.approx(scores("moved"), rel=1e-4)
        assert scores(out) != scores("moved")
    shutil.rmtree("moved/initial-weights")
    assert "initial-weights is missing" in cli("evaluate", "moved", status=2).err


def test_compare_and_advise_take_a_lora_run(cli, tiny, models):
    with in_this_process():
        flags = "--pretrained", models("marian"), "--lora", 2, "--precision", "fp32,bf16", "--seeds", 2, "--json"
        result = json.loads(cli("compare", tiny, *flags, *SHORT, "--out", "both").out)
    assert 0 < result["modes"]["bf16"]["gradient_error"] < 0.5
    advice = json.loads(
        cli("advise", next(Path("both").glob("**/fp32*/run.json")).parent, "--precision", "fp8", "--json").out
    )
    assert "base_layer" in json.dumps(advice)


def test_the_loss_in_fp32_is_that_of_the_base_before_it_was_rounded(tune):
    tune(
        "t5", "--lora", 2, "--precision", "bf16", *sets("validation.sentence_losses_every=6", "train.label_smoothing=0")
    )
    kept = ExampleLosses.read(max(Path("run", FOLDER).iterdir()))
    pairs = load_corpus(recipe_of(RunFolder.open("run")).data, SILENT).val
    exact = Translator.load("run", precision="fp32").score(*zip(*pairs, strict=True))
    assert sum(kept.in_fp32) == pytest.approx(-sum(exact), rel=1e-5)


def test_recomputing_a_users_blocks_changes_nothing():
    class Model(TranslationModel):
        def __init__(self):
            super().__init__(4, 4)
            layers = nn.Linear(4, 4), nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Linear(4, 4)
            self.layers = nn.ModuleList(layers)

    found = []
    for prepare in (recompute_activations, id):
        torch.manual_seed(0)
        prepare(model := Model())
        reduce(lambda x, layer: layer(input=x), model.layers, torch.randn(5, 4)).square().sum().backward()
        found.append((model.state_dict(), model.layers[0].weight.grad))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_lora_needs_a_pretrained_model(cli, tiny, trained):
    assert "Add --pretrained" in cli("train", tiny, "--lora", 2, status=2).err
    assert "did not begin from one" in cli("train", tiny, "--lora", 2, "--init-from", trained, status=2).err


def saved_bytes(monkeypatch):
    """What the first pass of each run leaves for its backward pass."""
    sizes, dry_run = [], Trainer.dry_run

    def counting(trainer, work):
        sizes.append(0)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            dry_run(trainer, work)

    def count(tensor):
        sizes[-1] += tensor.nbytes
        return tensor

    monkeypatch.setattr(Trainer, "dry_run", counting)
    monkeypatch.setitem(cross_entropy.CHUNK_VALUES, "cpu", 1)
    monkeypatch.setattr(cross_entropy, "MIN_CHUNK_ROWS", 16)
    return sizes


@pytest.mark.parametrize(
    ("arch", "mode"),
    [("gnmt", "fp16"), ("gnmt", "nvfp4"), ("transformer", "bf16"), ("transformer", "fp8-delayed"), ("t5", "bf16")],
)
def test_recomputation_keeps_less_and_changes_no_bit(cli, tiny, tune, monkeypatch, arch, mode):
    sizes = saved_bytes(monkeypatch)
    for out, recompute in (("kept", "false"), ("recomputed", "true")):
        flags = "--precision", mode, "--no-eval", *sets(f"train.recompute={recompute}", "model.dropout=0.1")
        if arch == "t5":
            tune(arch, *flags, "--lora", 2, out=out)
        else:
            cli("train", tiny, "--out", out, *SHORT, *flags, *sets(f"model.arch={arch}"))
    assert summary("kept")["weights_sha256"] == summary("recomputed")["weights_sha256"]
    assert sizes[1] < 0.6 * sizes[0]
    cli("replay", "recomputed")


@pytest.mark.parametrize(("moments", "size"), [("int8", 2.125), ("int4", 1.125)])
def test_small_moments_are_stored_small_resume_exactly_and_can_change(cli, tiny, monkeypatch, moments, size):
    flags = "--precision", "bf16-lean", "--no-eval", *SHORT, *UNQUANTIZED, *sets(f"optimizer.moments={moments}")
    cli("train", tiny, *flags, "--out", "whole")
    stored = [t for key, t in last("whole", "optimizer").items() if key.endswith("/embedding.weight") and t.dim()]
    assert sum(t.nbytes for t in stored) == size * last("whole", "weights")["embedding.weight"].numel()
    interrupt_at(monkeypatch, 3)
    cli("train", tiny, *flags, "--out", "run", status=130)
    shutil.copytree("run", "changed")
    cli("train", "--resume", "--out", "run")
    assert summary("run")["weights_sha256"] == summary("whole")["weights_sha256"]
    cli("train", "--resume", "--out", "changed", "--precision", "fp32", *sets("optimizer.moments=fp32"))
    assert last("changed", "optimizer")["exp_avg_sq/embedding.weight"].dtype == torch.float32
    assert column("changed", "loss") == pytest.approx(column("whole", "loss"), rel=0.01)
    cli("train", "--resume", "--out", "changed", *sets("optimizer.moments=int4", "train.max_updates=8"))
    assert "int4_codes/embedding.weight" in last("changed", "optimizer")
    cli("advise", "whole", "--precision", "fp8")


def test_a_run_that_cannot_fit_is_told_the_cheapest_remedy_that_would(cli, tiny, monkeypatch):
    def remedy(gib):
        monkeypatch.setattr(memory, "machine_memory", lambda: gib * 2**30)
        error = cli("train", tiny, *sets("model.hidden_size=4096", "model.layers=4"), status=1).err
        return re.search(r"GiB\. (.*)", error)[1]

    assert remedy(20).startswith("With --set optimizer.moments=int8 it would take about")
    assert remedy(14).startswith("With --precision bf16-lean --set optimizer.moments=int8 it would")
    assert remedy(4).startswith("Lower model.hidden_size")


def test_the_estimate_covers_the_folder_and_warns_of_a_full_disk(cli, tiny, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=40 * 2**20))
    said = cli("train", tiny, "--out", "run", *SHORT, *sets("model.hidden_size=128", "train.checkpoint_every=1")).err
    expected = int(re.search(r"Expect about \d+ MiB of memory, and up to (\d+) MiB of disk", said)[1]) * 2**20
    assert 0.45 < sum(file.stat().st_size for file in Path("run").rglob("*")) / expected < 1
    assert "are free. With --set optimizer.moments=int8 it would" in said
