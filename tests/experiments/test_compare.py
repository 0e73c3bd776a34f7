import json
import shutil
from pathlib import Path

import pytest
import torch
from runs import column, sets, started, summary, wait_for_update

from fpharness.data.corpus import load_corpus
from fpharness.data.tokenizer import tokenizer_for
from fpharness.experiments.comparison_result import ComparisonResult
from fpharness.experiments.one_batch import observe_update
from fpharness.observer import SILENT
from fpharness.recipe.files import load_recipe
from fpharness.training.feed import TrainingData


def modes_of(folder):
    return json.loads(Path(folder, "comparison.json").read_text())["modes"]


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

    outcome, modes = cli("compare", "--out", "c", "--device", "cpu"), modes_of("c")
    assert Path("c/fp32-seed1/summary.json").stat().st_mtime_ns == finished
    assert column("c/fp16-seed1", "tokens") == column("c/fp32-seed1", "tokens")
    assert [figures["verdict"] for figures in modes.values()] == ["baseline", "inconclusive", "inconclusive"]
    assert [figures["runs"] for figures in modes.values()] == [["fp32-seed1"], ["fp16-seed1"], []]
    assert modes["fp16"]["skipped"]["mean"] > 0 and 0 < modes["fp16"]["gradient_error"] < 0.01
    assert "One seed" in outcome.out and "not run" in outcome.out
    assert "| Verdict | baseline | inconclusive | not run |" in Path("c/comparison.md").read_text()


def test_a_crippled_mode_is_worse_and_the_report_says_why(cli, tiny):
    options = sets(
        "precision.policy=static", "precision.init_scale=1e-7", "train.max_updates=200", "validation.every=200"
    )
    cli("compare", tiny, "--precision", "fp32,fp16", "--seeds", 3, "--out", "c", *options)
    crippled, page = modes_of("c")["fp16"], Path("c/report.html").read_text()
    assert crippled["verdict"] == "worse" and crippled["underflow_share"] > 0.9
    assert "gradients underflow" in page and "Where the translations differ" in page
    assert page.count('src="data:image/svg+xml') == page.count("src=") == 5
    cli("report", "c")
    assert 'class="verdict worse"' in Path("report.html").read_text()


def test_a_diverged_mode_is_a_row_and_does_not_end_the_rest(cli, tiny):
    options = sets("precision.policy=static", "precision.init_scale=1e12")
    cli("compare", tiny, "--precision", "fp16,fp32", "--seeds", 1, "--out", "c", *options)
    assert [figures["verdict"] for figures in modes_of("c").values()] == ["diverged", "inconclusive"]
    assert summary("c/fp32-seed1")["status"] == "finished"
    stored = Path("c/comparison.json")
    assert ComparisonResult.read(stored).to_json() + "\n" == stored.read_text()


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
