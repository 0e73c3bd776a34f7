import itertools
import shutil
from pathlib import Path

import pytest
import torch
from runs import column, contents, events, sets, summary
from sacrebleu.metrics import BLEU, CHRF
from safetensors.torch import load_file
from toys import CPU_MODES

from fpharness import Translator
from fpharness.numerics.modes import MODES
from fpharness.translation.data.tokenizers.learnt import Tokenizer
from fpharness.translation.models.build import LOADED_FILES
from fpharness.translation.models.gnmt import GNMT
from fpharness.translation.recipe.files import changed, load_recipe, parse_assignments
from fpharness.translation.search.engine import Engine
from fpharness.translation.training import duration, evaluation

TOO_HIGH = "precision.init_scale=1048576"


@pytest.mark.parametrize("mode", ["fp16", "amp"])
def test_the_log_the_terminal_and_the_summary_tell_one_story(cli, tiny, mode):
    outcome = cli("train", tiny, "--precision", mode, "--out", "run", *sets(TOO_HIGH, "precision.growth_interval=3"))
    result, skips, scales = summary("run"), events("run", "skip"), events("run", "scale")
    attempts = [event for event in events("run") if event["event"] in ("step", "skip")]
    assert [event["attempt"] for event in attempts] == list(range(1, result["attempts"] + 1))
    assert column("run", "update") == list(range(1, 13))
    assert all(event["attempt"] >= 1 and event["update"] >= 1 and event["elapsed"] >= 0 for event in events("run"))
    assert result["attempts"] == result["updates"] + result["skipped"] == 12 + len(skips)
    assert result["skipped_calibrating"] == events("run", "step")[0]["attempt"] - 1 > 0
    assert result["skipped_later"] > 0 and result["tokens_lost"] == sum(skip["tokens_lost"] for skip in skips)
    assert [scale["old"] for scale in scales] + [result["loss_scale"]] == [2**20] + [scale["new"] for scale in scales]
    assert (outcome.err.count(": skipped, "), outcome.err.count(": loss scale ")) == (len(skips), len(scales))
    assert result["test"]["signatures"]["bleu"] in outcome.out
    assert "\x1b" not in outcome.out + outcome.err


def test_a_skip_names_its_corpus_lines_and_the_tokens_lost(cli, tiny):
    cli("train", tiny, "--precision", "fp16", "--out", "run", "--no-eval", *sets(TOO_HIGH))
    skip, tokenizer = events("run", "skip")[0], Tokenizer.load(Path("run/tokenizer.model"), False)
    ((name, numbers),) = skip["lines"].items()
    sides = [Path(name).with_suffix(suffix).read_text().splitlines() for suffix in (".en", ".de")]
    assert skip["tokens_lost"] == sum(map(len, tokenizer.encode(side[n - 1] for side in sides for n in numbers)))
    assert "embedding.weight" in skip["parameters"]


def test_with_retry_every_mode_sees_the_same_batches_and_dropout(cli, tiny):
    for mode in ("fp32", "fp16"):
        cli(
            "train",
            tiny,
            "--precision",
            mode,
            "--out",
            mode,
            "--no-eval",
            *sets(TOO_HIGH, "precision.on_overflow=retry"),
        )
    assert summary("fp16")["skipped"] > 0 == summary("fp16")["tokens_lost"]
    assert column("fp16", "tokens") == column("fp32", "tokens")
    assert column("fp16", "loss")[:6] == pytest.approx(column("fp32", "loss")[:6], rel=1e-3)


def test_retries_are_bounded(cli, tiny):
    options = sets("precision.init_scale=1e9", "precision.on_overflow=retry", "precision.max_retries=2")
    cli("train", tiny, "--precision", "fp16", "--out", "run", "--no-eval", *options)
    assert column("run", "retry", "skip")[:6] == [True, True, False] * 2


@pytest.mark.parametrize("option", ["train.loss_per=sentence", "optimizer.balance=true", "optimizer.sam_rho=0.05"])
def test_accumulation_splits_the_same_batch(cli, tiny, option):
    for parts in (1, 3):
        cli("train", tiny, "--out", parts, "--no-eval", *sets(f"train.accumulate={parts}", "model.dropout=0", option))
    for key in ("loss", "grad_norm", "tokens"):
        assert column("3", key) == pytest.approx(column("1", key), rel=1e-3)


@pytest.mark.parametrize("mode", CPU_MODES)
def test_every_mode_learns_and_records_the_types_that_ran(cli, tiny, mode):
    cli(
        "train",
        tiny,
        "--precision",
        mode,
        "--out",
        "run",
        *sets("train.max_updates=70", "validation.every=70", "train.log_every=10"),
    )
    assert summary("run")["validation_loss"] < 0.65 * column("run", "loss")[0]
    types = summary("run")["compute_types"]
    assert {types[name] for name in ("encoder.rightward", "decoder.output", "classifier")} == {MODES[mode].compute.name}
    assert [bool(norm) for norm in column("run", "weight_norm")] == ([False] * 9 + [True]) * 7


@pytest.mark.parametrize(
    "options",
    [
        ["optimizer.name=lamb", "optimizer.lr=0.05"],
        ["optimizer.name=sgd", "optimizer.lr=0.2"],
        ["optimizer.name=adamw", "optimizer.sam_rho=0.05"],
        ["precision.policy=hysteresis", "precision.init_scale=1e6"],
        ["model.arch=transformer", "optimizer.lr=0.01"],
    ],
    ids=lambda options: options[0],
)
def test_each_technique_learns_in_fp16(cli, tiny, options):
    cli(
        "train",
        tiny,
        "--precision",
        "fp16",
        "--out",
        "run",
        *sets("train.max_updates=120", "validation.every=120", *options),
    )
    assert summary("run")["validation_loss"] < 0.7 * column("run", "loss")[0]


def test_balancing_learns_in_fp16(cli, tiny):
    """Half of its pull is toward the uniform distribution, so its progress shows in translations, not in the loss."""
    options = sets("optimizer.balance=true", "train.max_updates=300", "validation.every=300")
    cli("train", tiny, "--precision", "fp16", "--out", "run", *options)
    assert summary("run")["test"]["bleu"] > 5
    assert set(column("run", "loss_norms")[-1]) == {"likelihood", "smoothing"}


@pytest.mark.parametrize("mode", ["fp16", "bf16", "nvfp4"])
def test_probes_and_validation_do_not_change_the_run(cli, tiny, mode):
    cli("train", tiny, "--precision", mode, "--out", "a", *sets("train.probe_every=1", "validation.every=5"))
    cli("train", tiny, "--precision", mode, "--out", "b", "--no-eval", *sets("train.probe_every=0"))
    assert summary("a")["weights_sha256"] == summary("b")["weights_sha256"]
    assert summary("b")["test"] is None and not events("b", "validation")


def test_the_resolved_recipe_repeats_the_run_and_another_seed_does_not(cli, tiny):
    cli("train", tiny, "--precision", "manual_fp16", "--out", "a", *sets("train.epochs=1", "train.batch_tokens=300"))
    cli("train", "a/recipe.toml", "--out", "b")
    cli("train", "a/recipe.toml", "--out", "c", "--seed", 2)
    assert summary("a")["weights_sha256"] == summary("b")["weights_sha256"] != summary("c")["weights_sha256"]
    assert max(column("a", "tokens")) <= 300 and column("a", "epoch")[-1] == 1


def test_early_stopping_keeps_the_best_and_the_last_checkpoints(cli, tiny):
    options = sets("train.max_updates=400", "validation.every=2", "validation.patience=3", "optimizer.lr=0.2")
    said = cli("train", tiny, "--out", "run", *options).err
    checks = events("run", "validation")
    assert f"early, after {checks[-1]['update']} of 400" in said
    best = min(checks, key=lambda check: check["loss"])
    assert checks.index(best) == len(checks) - 4 and summary("run")["updates"] < 400
    kept = [int(path.name.split("-")[1]) for path in sorted(Path("run/checkpoints").iterdir())]
    assert kept == [check["attempt"] for check in (best, *checks[-2:])]
    assert f"(update {best['update']})" in summary("run")["scored_weights"]
    assert f"(update {checks[-1]['update']})" in cli("evaluate", "run", "--checkpoint", "last").err


def test_the_last_checkpoints_can_be_averaged(cli, tiny):
    cli("train", tiny, "--out", "run", *sets("validation.every=2", "validation.average=4", "validation.metric=bleu"))
    saved = [load_file(f"run/checkpoints/attempt-{attempt:08d}/weights.safetensors") for attempt in (6, 8, 10, 12)]
    mean = torch.stack([weights["embedding.weight"] for weights in saved]).mean(0)
    torch.testing.assert_close(Translator.load("run")._engine.model.embedding.weight, mean)
    assert "average of 4" in summary("run")["scored_weights"]

    translator = Translator.load("run", checkpoint="average:2")
    mean = (saved[2]["embedding.weight"] + saved[3]["embedding.weight"]) / 2
    torch.testing.assert_close(translator._engine.model.embedding.weight, mean)
    assert "updates 10, 12" in cli("evaluate", "run", "--checkpoint", "average:2", "--beam-size", 1).err
    assert "keep_checkpoints=9" in cli("evaluate", "run", "--checkpoint", "average:9", status=2).err
    cli("train", tiny, "--out", "short", *sets("train.max_updates=1"))
    assert "Scoring" not in cli("evaluate", "run", "short", "--checkpoint", "average:2", status=2).err
    assert "average:N" in cli("evaluate", "run", "--checkpoint", "average:0", status=2).err


@pytest.mark.parametrize(("metric", "word_order"), [("chrf", 0), ("chrF++", 2)])
def test_chrf_can_choose_the_best_weights(cli, tiny, monkeypatch, metric, word_order):
    references = (tiny.parent / "val.de").read_text(encoding="utf-8").splitlines()
    # The first system has a few perfect lines. The second has no whole word, but nearly all of the characters.
    systems = [[*references[:4], *["x"] * (len(references) - 4)], [line.replace(" ", "") for line in references]]
    assert BLEU().corpus_score(systems[0], [references]).score > BLEU().corpus_score(systems[1], [references]).score
    outputs = iter([*systems, systems[0]])
    monkeypatch.setattr(Engine, "translate", lambda *_: next(outputs))
    keys = sets("validation.every=1", "train.max_updates=3", "train.final_test=false", f"validation.metric={metric}")
    said = cli("train", tiny, "--out", "run", *keys).err
    checks, expected = events("run", "validation"), CHRF(word_order=word_order).corpus_score(systems[1], [references])
    assert [check["best"] for check in checks] == [True, True, False]
    assert checks[1]["scores"][metric.lower()] == expected.score and f"{expected.score:.2f} (best" in said


def test_use_last_passes_over_the_best_weights_unless_the_run_diverged(cli, tiny, monkeypatch):
    losses = itertools.count(1.0)
    monkeypatch.setattr(evaluation, "validation_loss", lambda *_: (next(losses), 1.0))
    cli("train", tiny, "--out", "run", *sets("validation.every=4", "validation.use_last=true"))
    assert summary("run")["scored_weights"] == "the last weights (update 12)"
    assert "the last weights (update 12)" in cli("evaluate", "run").err
    assert "validation (update 4)" in cli("evaluate", "run", "--checkpoint", "best").err
    cli("train", "--resume", "--out", "run", *sets("train.max_updates=99", "optimizer.lr=1e30"), status=3)
    assert "validation (update 4)" in cli("evaluate", "run").err


@pytest.mark.parametrize(
    "change", [{"validation.metric": "loss"}, {"validation.patience": 2}, {"validation.average": 3}]
)
def test_small_uses_its_last_weights_until_an_override_has_validation_choose(change):
    assert load_recipe("small", {"validation.every": 5}).validation.use_last
    assert not load_recipe("small", change).validation.use_last


def test_an_override_clears_only_the_recipes_keys_and_not_an_earlier_override():
    given = ["train.min_updates=50", "validation.use_last=true", "train.epochs=2", "validation.patience=3"]
    recipe = load_recipe("small", parse_assignments(given))
    assert (recipe.train.min_updates, recipe.validation.use_last) == (50, True)


def test_the_last_weights_and_an_average_exclude_each_other(cli, tiny):
    assert "not both" in cli("train", tiny, *sets("validation.use_last=true", "validation.average=2"), status=2).err


def test_a_run_without_a_test_set_is_scored_on_validation_and_can_be_moved(cli, tiny):
    for language in ("en", "de"):
        shutil.copy(tiny.parent / f"train.{language}", language)
    said = cli("train", "--train-src", "en", "--train-tgt", "de", *sets("train.max_updates=3", "model.hidden_size=8"))
    assert said.err.index("small-transformer") < said.err.index("parameters in fp32")  # the way to an INT8 export
    (run,) = Path("runs").iterdir()
    assert (summary(run)["recipe"], summary(run)["test"]) == ("small", None)
    Path("en").unlink()
    assert f"{summary(run)['val']['chrf']:.2f}" in cli("evaluate", run.rename("moved")).out


def test_init_from_fine_tunes_on_new_data_with_the_same_tokenizer(cli, trained, tiny):
    files = ("--train-src", tiny.parent / "test.en", "--train-tgt", tiny.parent / "test.de", "--init-from", trained)
    before = contents(trained)
    cli("train", *files, "--out", "tuned", *sets("train.max_updates=2"))
    assert Path("tuned/tokenizer.model").read_bytes() == (trained / "tokenizer.model").read_bytes()
    assert column("tuned", "loss")[0] < 0.6 * column(trained, "loss")[0]
    assert "model.hidden_size from 24 to 32" in cli("train", *files, *sets("model.hidden_size=32"), status=2).err
    assert contents(trained) == before


def test_memory_runs_out_before_the_first_update_and_names_the_setting(cli, tiny, monkeypatch):
    real = GNMT.encode

    def greedy(model, source):
        if len(source) > 8:
            torch.empty(2**60, dtype=torch.uint8)
        return real(model, source)

    monkeypatch.setattr(GNMT, "encode", greedy)
    assert "--set train.accumulate=2" in cli("train", tiny, "--out", "run", "--no-eval", status=1).err
    assert not Path("run").exists()
    cli("train", tiny, "--out", "run", "--no-eval", *sets("train.accumulate=2"))


def test_a_model_class_of_ones_own_trains_and_needs_consent_to_be_opened(cli, tiny):
    shutil.copy(Path(__file__).parents[3] / "docs/gru_model.py", "own.py")
    with Path("own.py").open("a") as file:
        file.write("\nfrom pathlib import Path\nPath('imported').open('a').write('once')\n")
    options = sets("model.arch=own.py:GRUModel", "model.options.dropout=0.1", "train.max_updates=40")
    cli("train", tiny, "--precision", "fp16", "--out", "run", *options)
    assert summary("run")["validation_loss"] < 0.7 * column("run", "loss")[0]
    assert Path("imported").read_text() == "once"

    LOADED_FILES.clear()
    Path("imported").unlink()
    Path("own.py").unlink()
    openers = ("translate run --input run/test.src", "evaluate run", "replay run", "train --resume --out run")
    for line in (*openers, "train run/recipe.toml", f"train {tiny} --init-from run", "compare run/recipe.toml"):
        assert "--trust-code" in cli(*line.split(), status=2).err
    with pytest.raises(ValueError, match="trust_code=True"):
        Translator.load("run")
    cli("report", "run")
    assert not Path("imported").exists()
    assert cli("translate", "run", "--input", "run/test.src", "--trust-code").out == Path("run/test.hyp").read_text()


def test_min_updates_adds_whole_epochs_unless_a_length_is_asked_for():
    small = load_recipe("small", {"train.min_updates": 100})
    assert [small.train.planned_updates(batches) for batches in (7, 1000)] == [105, 1000 * small.train.epochs]
    for key, planned in (("train.epochs", 14), ("train.max_updates", 2)):
        assert changed(small, {key: 2}).train.planned_updates(7) == planned


def test_a_long_run_says_how_long_it_will_take_and_is_not_changed_by_that(cli, tiny, monkeypatch):
    options = ("--precision", "nvfp4", "--no-eval", *sets("train.max_updates=4"))
    assert "will take" not in cli("train", tiny, "--out", "short", *options).err
    monkeypatch.setattr(duration, "_FEWEST_UPDATES", 4)
    said = cli("train", tiny, "--out", "long", *options).err
    assert said.index("Training will take about ") < said.index("parameters in nvfp4")
    assert summary("long")["weights_sha256"] == summary("short")["weights_sha256"]


def test_a_patience_without_validation_is_said_to_do_nothing(cli, tiny, monkeypatch):
    monkeypatch.setattr(duration, "_FEWEST_UPDATES", 4)
    options = sets("validation.patience=2", "train.max_updates=4")
    said = cli("train", tiny, "--out", "blind", "--no-eval", *options).err
    assert "validation.patience has no effect" in said and ", or less" not in said
    said = cli("train", tiny, "--out", "watched", *options).err
    assert "no effect" not in said and ", or less" in said and "Stopped early" not in said


def test_a_weight_decay_that_another_optimizer_drops_is_mentioned(cli, tiny):
    shutil.copytree(tiny.parent, "data")
    Path("data/tiny.toml").write_text(tiny.read_text().replace("lr =", 'name = "adamw"\nweight_decay = 0.2\nlr ='))

    def said(*assignments):
        return cli("train", "data/tiny.toml", "--no-eval", *sets("train.max_updates=1", *assignments)).err

    assert "adam trains without adamw's weight decay of 0.2" in said("optimizer.name=adam")
    assert "decay" not in said("optimizer.name=adam", "optimizer.weight_decay=1e-4") + said("optimizer.name=lamb")
