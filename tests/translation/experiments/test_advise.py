import json
import math
import random
import shlex
import tomllib
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from comparisons import modes_of
from runs import contents, sets, summary
from torch import nn
from torch.nn.utils import parameters_to_vector

from fpharness import TranslationModel, wrap
from fpharness.advice.cost_model import Sensitivity, bits_of, cheapest, learning_slope, predicted_rise
from fpharness.advice.layers import Group, grouped, layer_modes, layers_of
from fpharness.advice.sensitivity import SensitivityMeter, Subject
from fpharness.numerics.modes import MODES
from fpharness.numerics.plans import Plan, pattern_for
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.batches import Batch
from fpharness.translation.experiments.advise import procedure
from fpharness.translation.experiments.advise.procedure import GROUPS, SENTENCES, affordable
from fpharness.translation.models.build import build_model
from fpharness.translation.models.settings import ModelSettings
from fpharness.translation.stored.opening import recipe_of

GRU = Path(__file__).parents[3] / "docs/gru_model.py"


def batch(rows, source=7, target=6, vocabulary=40):
    ids = [torch.randint(4, vocabulary, (rows, length)) for length in (source, target)]
    return Batch(*ids, torch.arange(rows * (target - 1)))


def as_layers(work):
    return [Group((name,), (pattern_for(name),), amount, frozenset(MODES)) for name, amount in work.items()]


def subject_of(model):
    wrapper = wrap(model, "fp32")
    return Subject([wrapper], partial(procedure.token_losses, wrapper, 0.0), {})


def work_for_a_token(model, pair):
    return {own.names[0]: own.work / len(pair.positions) for own in layers_of(subject_of(model), [pair], ["fp8"], None)}


class Unusual(TranslationModel):
    def __init__(self, vocab_size=40, size=8):
        super().__init__(vocab_size, size)
        self.mix, self.norm = nn.Parameter(torch.randn(size, size)), nn.BatchNorm1d(size)
        self.gru, self.attention = nn.GRU(size, size), nn.MultiheadAttention(size, 2, batch_first=True)
        self.unused = nn.Linear(size, size)

    def encode(self, source):
        return self.norm(self.gru(self.embedding(source))[0].mT).mT

    def decode(self, memory, source, target):
        return self.attention(self.embedding(target) @ self.mix, memory, memory)[0]


def test_the_widths_are_those_in_the_modes_names():
    widths = {"fp32": 32, "amp-bf16": 16, "fp8": 8, "int8": 8, "mxfp8": 8, "mxfp6": 6, "mxfp4": 4, "nvfp4": 4}
    assert {name: bits_of(MODES[name]) for name in widths} == widths


def test_the_cheapest_plan_agrees_with_an_exhaustive_search():
    rng = random.Random(0)
    for _ in range(20):
        options = [{"bf16": (9, 0)} | {n: (rng.randint(1, 8), rng.random()) for n in "abc"} for _ in range(5)]
        totals = {
            names: tuple(map(sum, zip(*(own[name] for own, name in zip(options, names, strict=True)), strict=True)))
            for names in product(*options)
        }
        assert totals[tuple(cheapest(options, 1.2))] == min(total for total in totals.values() if total[1] <= 1.2)


def test_the_slope_is_that_of_a_logarithmic_curve_and_an_overflow_is_never_cheap():
    assert learning_slope([9 - 0.7 * math.log(update) for update in range(1, 1001)], 4) == pytest.approx(0.7, abs=0.01)
    assert learning_slope([], 3) == learning_slope([1.0, 2.0, 3.0], 3) == learning_slope([math.nan] * 9, 3) > 0
    assert predicted_rise(Sensitivity(0, math.nan, 0, 0), 1) == math.inf


def test_the_work_of_each_layer_is_its_multiplications_for_a_target_token():
    model = build_model(ModelSettings(hidden_size=8, layers=2, attention="dot"), 40)
    work = work_for_a_token(model, batch(1, source=10, target=6))
    assert work["classifier"] == 40 * 8 and work["decoder.layers.1"] == 32 * (16 + 8)
    assert work["encoder.leftward"] == 2 * 32 * (8 + 8) and work["decoder.attention.key"] == 2 * 64
    assert "embedding" not in work and len(work) == 8


def test_in_a_users_model_only_modules_that_can_be_quantized_count_as_layers():
    assert work_for_a_token(Unusual(), batch(1, 6, 7)) == {"": 64, "classifier": 320, "attention": 4 * 64}


@pytest.mark.parametrize("most", [1, 3, 6, 1000])
def test_groups_cover_each_layer_once_and_their_patterns_give_each_its_own_mode(most):
    kinds = ("", ".q", ".ff.out", ".out", ".odd[1]")  # * also matches dots, and a block has weights of its own
    work = {"": 1.0} | {f"blocks.{block}{kind}": 1.0 + block for block in range(40) for kind in kinds}
    groups = grouped(as_layers(work), most)
    assert len(groups) <= most and sorted(name for group in groups for name in group.names) == sorted(work)
    choice = dict(zip(groups, [*MODES][8:] * len(work), strict=False))
    plan = Plan.parse("fp32", layer_modes(choice))
    assert all(plan.mode_of(name).name == mode for group, mode in choice.items() for name in group.names)
    assert most != 6 or "blocks.*.q" in [group.label for group in groups]


def test_a_larger_model_is_measured_in_fewer_groups_and_on_fewer_sentences():
    def effort(size):
        groups, sentences = affordable(as_layers({f"l{n}": size for n in range(300)}), 7, 20, 8000, torch.device("cpu"))
        return len(groups), sentences

    assert effort(1e3) == (GROUPS[1], SENTENCES[1]) and effort(1e7) == (GROUPS[0], SENTENCES[0])


def test_fp32_does_no_damage_whatever_was_measured_before_and_fewer_bits_do_more():
    meter = SensitivityMeter(subject_of(Unusual()), [batch(6), batch(5)])
    found = [meter.measure(Plan.parse(mode)) for mode in ("mxfp4", "mxfp6", "mxfp8", "fp32")]
    assert found[0].forward > found[1].forward > found[2].forward
    assert found[0].noise > found[1].noise > found[2].noise and found[3] == Sensitivity(0, 0, 0, 0)


def test_the_gradients_error_is_what_torch_computes_from_a_wrapped_model():
    model, batches = build_model(ModelSettings(hidden_size=8, layers=2, dropout=0), 40), [batch(4), batch(4)]
    sensitivity = SensitivityMeter(subject_of(model), batches).measure(Plan.parse("mxfp4"))

    def gradients(mode):
        wrap(model, mode)
        losses = (model(each.source, each.target, each.positions)[0] / math.sqrt(20) for each in batches)
        return torch.stack([parameters_to_vector(torch.autograd.grad(loss, [*model.parameters()])) for loss in losses])

    exact = gradients("fp32")
    errors, size = gradients("mxfp4") - exact, exact.square().sum() / 2
    assert sensitivity.noise == pytest.approx(float(errors.square().sum() / 2 / size), rel=1e-3)
    assert sensitivity.bias == pytest.approx(float(errors[0] @ errors[1] / size), rel=1e-3)


@pytest.mark.parametrize("unit", [1, 1000])
@pytest.mark.parametrize("kind", ["likelihood", "squared error"])
def test_the_forward_loss_estimates_the_expected_rise_over_all_labels(kind, unit):
    model, inputs = nn.Linear(32, 10), 3 * torch.randn(8000, 32)
    exact = model(inputs).detach()
    wrap(model, "mxfp6")
    quantized, wrapper = model(inputs).detach(), wrap(model, "fp32")
    if kind == "likelihood":
        labels, loss = exact.softmax(1).multinomial(1)[:, 0], F.cross_entropy
        truth = F.kl_div(quantized.log_softmax(1), exact.softmax(1), reduction="batchmean")
    else:
        labels, loss, truth = exact + torch.randn_like(exact) / 3, F.mse_loss, F.mse_loss(quantized, exact)
    subject = Subject([wrapper], lambda rows: unit * loss(model(inputs[rows]), labels[rows], reduction="none"), {})
    found = SensitivityMeter(subject, torch.arange(8000).split(4000)).measure(Plan.parse("mxfp6"))
    assert found.forward == pytest.approx(unit * float(truth), rel=0.15)


def advice(cli, run, *options, modes="mxfp8,mxfp4"):
    return json.loads(cli("advise", run, "--precision", modes, "--json", *options).out)


def test_a_larger_margin_gives_fewer_bits_and_the_run_is_not_changed(cli, trained):
    before = contents(trained)
    found = [advice(cli, trained, "--loss-margin", margin, modes="mxfp4") for margin in (1e-9, 0.05, 100)]
    bits = [each["plan"]["average_bits"] for each in found]
    assert bits[0] == 32 and 16 > bits[1] > bits[2] == 4 and "Keep fp32" in found[0]["answer"]
    for each in found:
        assert each["plan"]["forecast"]["predicted_difference"] <= each["loss_margin"] / 2
        whole = each["plan"]["forecast"]
        assert whole["low"] <= whole["predicted_difference"] <= whole["high"] <= each["loss_margin"]
        assert f"a run of {each['update']} updates" in each["answer"] and "--horizon N" in each["answer"]
        assert sum(each["plan"]["share_by_bits"].values()) == pytest.approx(1)
    assert tomllib.loads(Path("advised.toml").read_text())["precision"]["layers"] == found[2]["plan"]["layers"]
    assert contents(trained) == before


def test_the_printed_command_tests_the_plan_of_a_users_class(cli, tiny, here):
    options = sets(f"model.arch={GRU}:GRUModel", "train.max_updates=3", "search.max_length=5", "optimizer.name=sgd")
    cli("train", tiny, "--out", "my run", "--no-eval", "--layer", "embedding=bf16", *options)
    assert "--trust-code" in cli("advise", "my run", status=2).err
    out = cli("advise", "my run", "--trust-code", "--loss-margin", "5", "--output", "my plan.toml").out
    assert "This is a prediction" in out and "100.0% at 4 bits" in out and "\nclassifier " in out
    cli(*shlex.split(out.splitlines()[-1])[1:], "--seeds", "1", "--out", "c")
    changes = modes_of("c")["my plan"]["changes"]
    assert changes.keys() == {"precision.mode", "precision.layers.classifier"}


def test_advice_is_never_measured_on_validation_or_test_sentences(cli, tiny, monkeypatch):
    for language in ("en", "de"):
        Path(f"val.{language}").write_text("".join((tiny.parent / f"train.{language}").open().readlines()[:140]))
    options = sets("model.arch=transformer", "train.max_updates=2", "train.evaluate=false")
    cli("train", tiny, "--out", "run", "--val-src", "val.en", "--val-tgt", "val.de", *options)
    used, real = [], procedure.batches_of
    monkeypatch.setattr(procedure, "batches_of", lambda store, pairs: used.append(set(pairs)) or real(store, pairs))
    found = advice(cli, "run", modes="mxfp6")
    assert min(used[0] | used[1]) >= 140 and not used[0] & used[1]
    assert found["layers"]["decoder.*.cross.key"]["modules"] == ["decoder.0.cross.key", "decoder.1.cross.key"]

    held = ["--val-src", tiny.parent / "train.en", "--val-tgt", tiny.parent / "train.de"]
    cli("train", tiny, "--out", "same", *held, *options)
    assert "neither the validation nor the test set" in cli("advise", "same", status=2).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--loss-margin 0", "a number above 0"),
        ("--loss-margin nan", "a number above 0"),
        ("--precision fp16", "narrower than 16 bits"),
        ("--horizon 0", "number of updates"),
        ("--precision mxfp5", "There is no precision"),
        ("--output nowhere/plan.toml", "a folder that exists"),
        ("--output a,b.toml", "without commas"),
        ("--output control.toml", "could not take"),
        ("--output trained/recipe.toml", "the run's own recipe"),
        ("--set optimizer.lr=1", "takes data.* only"),
    ],
)
def test_mistakes_are_refused_before_any_work(cli, trained, options, message):
    assert message in cli("advise", trained, *options.split(), status=2).err
    assert not Path("advised.toml").exists()


def test_a_run_without_weights_is_refused(cli, trained):
    (trained / "checkpoints").rename("elsewhere")
    assert "no whole checkpoint" in cli("advise", trained, status=2).err


def test_advice_uses_a_hugging_face_models_own_layer_names_after_training_with_r_drop(cli, tiny):
    from pretrained_models import save_tiny

    options = sets("train.max_updates=2", "train.r_drop=1", "train.ema_decay=0.5")
    cli("train", tiny, "--pretrained", save_tiny("flan", Path("flan")), "--out", "run", "--no-eval", *options)
    found = advice(cli, "run", "--loss-margin", "1e6", modes="mxfp8")
    assert found["layers"]["lm_head"]["modes"]["mxfp8"]["forward_loss"] > 0 and found["plan"]["average_bits"] == 8
    assert sum(len(layer["modules"]) for layer in found["layers"].values()) == 2 * 7 + 2 * 11 + 1
    assert "decoder.block.*.layer.*.EncDecAttention.q" in found["plan"]["layers"]


def test_the_printed_commands_test_and_train_a_plan_for_a_horizon_at_that_length(cli, tiny):
    cli("train", tiny, "--out", "run", "--no-eval", *sets("train.max_updates=3", "precision.backward=fp8"))
    out = cli("advise", "run", "--precision", "mxfp8", "--horizon", 6, "--loss-margin", 100).out
    train, _, compare = out.splitlines()[-3:]
    assert "after 6 updates" in out and "only its backward pass" in out
    assert "--updates 6 " in compare and "--set precision.backward=none" in compare  # so the baseline is plain fp32
    cli(*shlex.split(train)[1:], "--out", "new")
    assert recipe_of(RunFolder.open(Path("new"))).precision.plan == Plan.parse("mxfp8")
    assert summary("new")["updates"] == 6


def test_a_plans_file_replaces_the_recipes_own_plan_in_train_and_may_set_nothing_else(cli, tiny):
    own = sets("precision.backward=fp8", "precision.switch_at=1", "precision.switch_to=bf16", "train.max_updates=2")
    cli("train", tiny, "--out", "run", "--no-eval", "--layer", "encoder=fp8", *own)
    Path("plan.toml").write_text('[precision]\nmode = "mxfp8"\n')
    cli("train", "run/recipe.toml", "--precision", "plan.toml", "--layer", "decoder=int8", "--out", "new")
    assert recipe_of(RunFolder.open(Path("new"))).precision.plan == Plan.parse("mxfp8", {"decoder": "int8"})
    Path("plan.toml").write_text("[optimizer]\nlr = 1\n")
    assert "optimizer.lr" in cli("train", tiny, "--precision", "plan.toml", status=2).err
