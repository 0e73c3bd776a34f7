import shutil
from pathlib import Path

import numpy as np
import pytest
from comparisons import losses_of, modes_of, result_of
from runs import contents, events


def logged_differences(update):
    def nll(run):
        return next(event["nll"] for event in events(f"old/{run}", "validation") if event["update"] == update)

    return [nll(f"bf16-seed{seed}") - nll(f"fp32-seed{seed}") for seed in (1, 2, 3)]


def test_a_comparison_of_the_first_release_gains_the_verdict_and_keeps_its_figures(cli, first_release):
    then, runs = modes_of("old"), [contents(run) for run in sorted(first_release.glob("*-seed?"))]
    cli("report", "old")
    assert "fpharness compare --out old" in Path("report.html").read_text()
    assert "Scoring the stored weights of 6 runs" in cli("compare", "--out", "old", "--loss-margin", 0.05).err
    assert runs == [contents(run) for run in sorted(first_release.glob("*-seed?"))]
    loss = losses_of("old")["bf16"]
    assert loss["verdict"] == "no_worse" and loss["by_seed"] == pytest.approx(logged_differences(16), abs=2e-4)
    assert loss["in_fp32"]["difference"] != loss["difference"]
    for label, figures in modes_of("old").items():
        for key in then[label].keys() - {"cost", "gradient_error", "underflow_share", "reason"}:
            now, stored = figures[key], then[label][key]
            if isinstance(stored, dict):
                now, stored = now["values"], stored["values"]
            assert now == stored or np.allclose(now, stored, rtol=1e-3), key


def test_damaged_weights_fall_back_on_the_update_before_and_then_on_no_verdict(cli, first_release):
    Path("old/bf16-seed2/checkpoints/attempt-00000016/weights.safetensors").write_text("damaged")
    cli("compare", "--out", "old")
    assert result_of("old")["scored_update"] == 8
    assert losses_of("old")["bf16"]["by_seed"] == pytest.approx(logged_differences(8), abs=2e-4)

    for folder in ("old/rescored", "old/fp32-seed1/checkpoints/attempt-00000008"):
        shutil.rmtree(folder)
    cli("compare", "--out", "old")
    loss = losses_of("old")["bf16"]
    assert (loss["verdict"], loss["difference"]) == ("inconclusive", None)
    assert "no weights of a common update (fp32-seed1 has 16;" in loss["reason"]
