import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from comparisons import in_this_process, losses_of, modes_of, result_of
from runs import column, contents, sets, started, summary, wait_for_update

from fpharness.compare.folder import ComparisonFolder
from fpharness.compare.results.result import ComparisonResult
from fpharness.observer import SILENT
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.data.tokenizers.learnt import tokenizer_for
from fpharness.translation.experiments.compare.one_batch import _against_fp32, observe_update
from fpharness.translation.experiments.compare.preparation import Prepared
from fpharness.translation.recipe.files import load_recipe
from fpharness.translation.stored.opening import recipe_of
from fpharness.translation.training.feed import TrainingData


def test_a_broken_off_comparison_continues_and_keeps_its_modes_paired(cli, tiny):
    options = sets("precision.init_scale=1e6", "train.max_updates=60")
    with started(
        "compare", tiny, "--precision", "fp32,fp16,tf32", "--seeds", 1, "--device", "cpu", "--out", "c", *options
    ) as process:
        wait_for_update(process, "c/fp16-seed1", 2)
        process.terminate()
        _, message = process.communicate(timeout=60)
    assert process.returncode == 143 and "2 runs" in message and "fpharness compare --out c" in message
    finished = Path("c/fp32-seed1/summary.json").stat().st_mtime_ns
    assert "another comparison" in cli("compare", tiny, "--out", "c", status=2).err

    with in_this_process():
        outcome, modes = cli("compare", "--out", "c", "--device", "cpu"), modes_of("c")
    assert Path("c/fp32-seed1/summary.json").stat().st_mtime_ns == finished
    assert column("c/fp16-seed1", "tokens") == column("c/fp32-seed1", "tokens")
    assert [figures["verdict"] for figures in modes.values()] == ["baseline", "inconclusive", "inconclusive"]
    assert [figures["runs"] for figures in modes.values()] == [["fp32-seed1"], ["fp16-seed1"], []]
    assert modes["fp16"]["skipped"]["mean"] > 0 and 0 < modes["fp16"]["gradient_error"] < 0.01
    assert "One seed" in outcome.out and "not run" in outcome.out
    assert "| Verdict | baseline | inconclusive | not run |" in Path("c/comparison.md").read_text()


def test_a_crippled_mode_is_worse_and_the_report_says_why(cli, compared):
    crippled, page = modes_of("c")["crippled"], Path("c/report.html").read_text()
    assert crippled["verdict"] == "worse" and crippled["underflow_share"] > 0.9
    assert [loss["verdict"] for loss in losses_of("c").values()] == ["baseline", "no_worse", "worse"]
    assert "gradients underflow" in page and "Where the translations differ" in page
    assert page.count('src="data:image/svg+xml') == page.count("src=") == 6  # the ladder and five plots
    cli("report", "c")
    assert 'class="verdict worse"' in page and Path("report.html").read_text() == page


def test_the_difference_is_that_of_the_runs_own_validations(compared):
    losses = losses_of("c")
    nll = {arm: [column(f"c/{arm}-seed{seed}", "nll", "validation")[-1] for seed in (1, 2, 3)] for arm in losses}
    for arm in ("control", "crippled"):
        assert losses[arm]["by_seed"] == pytest.approx(np.subtract(nll[arm], nll["fp32"]), abs=1e-5)
        assert losses[arm]["low"] < losses[arm]["difference"] < losses[arm]["high"]
    assert summary("c/control-seed1")["weights_sha256"] != summary("c/fp32-seed1")["weights_sha256"]


def test_continuing_needs_no_arm_file_and_json_is_all_that_is_printed(cli, compared):
    before = contents("c/crippled-seed1")
    printed = json.loads(cli("compare", "--out", "c", "--json", "--loss-margin", 50).out)
    assert printed == result_of("c") and printed["modes"]["crippled"]["held_out_loss"]["verdict"] == "no_worse"
    assert contents("c/crippled-seed1") == before


def test_arms_that_stop_early_or_lose_batches_meet_at_one_update(cli, tiny, here):
    Path("short.toml").write_text("train.max_updates = 7")
    Path("lossy.toml").write_text('precision = {mode = "fp16", on_overflow = "skip", init_scale = 1e7}')
    options = sets("train.epochs=4", "schedule.name=constant", "search.max_length=4")
    cli("compare", tiny, "--precision", "fp32,lossy.toml", "--seeds", 1, "--out", "c", *options)
    assert result_of("c")["scored_update"] == 44 and summary("c/lossy-seed1")["tokens_lost"] > 0
    assert "batches were skipped" in modes_of("c")["lossy"]["unpaired"]

    out = cli("compare", tiny, "--precision", "fp32,short.toml", "--seeds", 1, "--out", "d", *options).out
    assert not list(Path("d/fp32-seed1").glob("checkpoints/*07"))
    assert losses_of("d")["short"]["difference"] == 0 and "update 7, the last that all arms share" in out


def test_an_arm_of_another_shape_is_said_to_be_unpaired(cli, tiny, here):
    Path("wide.toml").write_text("model.hidden_size = 32")
    outcome = cli("compare", tiny, "--precision", "fp32,wide.toml", "--seeds", 1, "--out", "c")
    for text in outcome:
        assert "not paired with the baseline, because it changes model.hidden_size" in text
    assert "Expect about" in outcome.err and "baseline has failed to learn" in outcome.out
    assert modes_of("c")["wide"]["bytes_per_parameter"] == 16


def test_a_diverged_mode_is_a_row_and_does_not_end_the_rest(cli, tiny, here):
    options = sets("precision.policy=static", "precision.init_scale=1e12")
    cli("compare", tiny, "--precision", "fp16,fp32", "--seeds", 1, "--out", "c", *options)
    assert [figures["verdict"] for figures in modes_of("c").values()] == ["diverged", "inconclusive"]
    assert summary("c/fp32-seed1")["status"] == "finished"
    assert [loss["verdict"] for loss in losses_of("c").values()] == ["diverged", "inconclusive"]
    assert "The baseline fp16 failed" in result_of("c")["warnings"][0]
    stored = Path("c/comparison.json")
    assert ComparisonResult.read(stored).to_json() + "\n" == stored.read_text()


def test_an_arm_with_an_l2_penalty_inherits_no_decay_but_keeps_that_of_its_stored_runs(cli, tiny):
    def decays(label):
        return [recipe_of(RunFolder(run)).optimizer.weight_decay for run in sorted(Path("c").glob(f"{label}-seed?"))]

    for label in ("new", "old"):
        Path(f"{label}.toml").write_text(
            'optimizer.name = "adam"\n' + "optimizer.weight_decay = 0.1" * (label == "old")
        )
    options = sets("optimizer.name=adamw", "optimizer.weight_decay=0.1", "train.max_updates=2", "search.max_length=2")
    with in_this_process():
        said = cli("compare", tiny, "--precision", "fp32,new.toml,old.toml", "--seeds", 1, "--out", "c", *options).err
        assert "new: adam trains without adamw's weight decay of 0.1" in said and "old: adam" not in said
        folder = ComparisonFolder(Path("c"))
        arms = dict.fromkeys(("new", "old"), folder.plan().arms["new"])  # as an earlier release stored the second
        folder.plan().model_copy(update={"arms": arms}).write(folder.plan_path)
        cli("compare", "--out", "c", "--seeds", 2)
    assert [*map(decays, ("fp32", "new", "old"))] == [[0.1, 0.1], [None, None], [0.1, 0.1]]


def test_a_report_shows_only_comparable_scores_and_blames_no_precision_for_another_difference(cli, tiny):
    def report(name, *keys, status=0):
        cli("train", tiny, "--out", name, *sets("train.max_updates=1", "search.max_length=2", *keys))
        return cli("report", "base", name, "--output", f"{name}.tex", status=status).err

    report("base")
    report("plain", "precision.mode=bf16")
    table = Path("plain.tex").read_text()
    assert "& fp32 (base) & bf16 (plain) " in table and r"\scriptsize chrF: nrefs:1" in table
    assert "fpharness evaluate base plain" in table and "inconclusive" not in table
    report("faster", "precision.mode=bf16", "optimizer.lr=0.1")
    assert "& fp32 (base) & bf16 (faster) " in Path("faster.tex").read_text()
    assert "different sentences" in report("val", "seed=2", "data.test_src=none", "data.test_tgt=none", status=2)
    assert "score.tokenize" in report("char", "score.tokenize=char", status=2)
    assert not Path("val.tex").exists()


def test_a_report_takes_running_runs_and_keeps_text_as_text(cli, trained):
    other, running = (shutil.copytree(trained, name) for name in ("<i>$x^$[red]", "running"))
    Path(other, "test.hyp").write_text("<script>alert(1)</script>\n" * 25)
    Path(running, "summary.json").unlink()
    log = Path(running, "events.jsonl")
    log.write_bytes(log.read_bytes()[:20_000])
    cli("report", trained, other, running, "--output", "page.html")
    page = Path("page.html").read_text()
    assert "<script>" not in page and "<i>" not in page
    assert "&lt;script&gt;" in page and "as far as they have come: running" in page


@pytest.mark.parametrize(
    ("mode", "held"), [("fp32", 16), ("amp", 16), ("fp16", 18), ("fp16-lean", 12), ("fp16-pure", 8)]
)
def test_bytes_per_parameter(tiny, mode, held):
    recipe = load_recipe(str(tiny), {"precision.mode": mode})
    corpus = load_corpus(recipe.data, SILENT)
    data = TrainingData(corpus, tokenizer_for(corpus, recipe.tokenizer, SILENT), recipe, SILENT)
    assert sum(observe_update(recipe, data, torch.device("cpu"), None, 256)[1].values()) == held


@pytest.mark.parametrize(("narrow", "wide"), [("mxfp4", "amp-bf16"), ("fp16", "fp32")])
def test_the_gradient_error_of_a_switch_is_that_of_its_less_precise_side(tiny, narrow, wide):
    recipe = load_recipe(str(tiny), {})
    corpus = load_corpus(recipe.data, SILENT)
    data = TrainingData(corpus, tokenizer_for(corpus, recipe.tokenizer, SILENT), recipe, SILENT)

    def error(first, later=None):
        switch = {"precision.switch_at": 2, "precision.switch_to": later} if later else {}
        arm = Prepared(load_recipe(str(tiny), {"precision.mode": first, "precision.init_scale": 256} | switch), data)
        final_scale = 256 if (later or first) == "fp16" else 1
        return _against_fp32(arm, torch.device("cpu"), None, final_scale).gradient_error

    assert error(narrow, wide) == error(wide, narrow) == error(narrow) > error(wide)


CLAMPING_MODEL = """
from fpharness import TranslationModel

class Clamping(TranslationModel):
    def encode(self, source):
        return self.embedding(source)

    def decode(self, memory, source, target):
        return self.embedding(target) + ((memory.mean(1, keepdim=True).detach().abs() + 2) * 6e4).clamp(max=1)
"""


def test_a_hidden_overflow_is_told_with_its_arm(cli, tiny):
    Path("own.py").write_text(CLAMPING_MODEL)
    options = sets("model.arch=own.py:Clamping", "train.max_updates=2")
    with in_this_process():
        said = cli("compare", tiny, "--precision", "fp32,fp16", "--seeds", 1, "--out", "c", *options).err
    assert "fp16, on one batch at the weights of fp32-seed1: A value overflows FP16" in " ".join(said.split())


def test_added_seeds_are_not_translated_and_keep_no_weights(cli, tiny, here):
    options = sets("train.max_updates=3", "search.max_length=5")
    cli("compare", tiny, "--precision", "fp32,bf16", "--seeds", "1", "--settle", "5", "--out", "c", *options)
    assert losses_of("c")["bf16"]["verdict"] == "no_worse" and len(modes_of("c")["bf16"]["bleu"]["values"]) == 1
    kept = [[(Path(f"c/bf16-seed{n}") / name).exists() for name in ("checkpoints", "test.hyp")] for n in "13"]
    assert kept == [[True, True], [False, False]] and not any(
        "not alike" in text for text in result_of("c")["warnings"]
    )


def test_a_recipe_key_is_swept(cli, tiny, here):
    options = ["--sweep", "optimizer.lr=1e-6,0.01", *sets("train.max_updates=20", "search.max_length=5")]
    cli("compare", tiny, "--precision", "fp32,bf16", "--seeds", "1", "--out", "c", *options)
    assert "lr = 0.01\n" in Path("c/bf16-seed1/recipe.toml").read_text()
    assert any("is the highest tried" in text for text in result_of("c")["warnings"])
    assert "2 are done already" in cli("compare", "--out", "c").err
