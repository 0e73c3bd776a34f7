import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from comparisons import modes_of
from runs import events, sets, summary
from scipy import stats

from fpharness.compare.folder import ComparisonFolder, Sharing
from fpharness.compare.jobs import devices_for
from fpharness.compare.verdicts.speed_and_memory import cost_of, hardware_note, is_emulated
from fpharness.machine.load import LoadWatch, core_count
from fpharness.numerics.formats import BFLOAT16
from fpharness.numerics.modes import MODES
from fpharness.numerics.roles import Roles
from fpharness.translation.experiments.records import record_of


def timed(arm, seconds):
    """The arm's runs, with each update of a seed taking that long."""
    runs = ComparisonFolder(Path("c")).runs_of(arm)
    for run, each in zip(runs, seconds, strict=True):
        lines = (event | {"seconds": each} if event["event"] == "step" else event for event in events(run.path))
        run.events_path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return [record_of(run) for run in runs]


def test_a_slowed_run_widens_the_interval_or_if_it_was_seen_is_left_out(compared):
    baseline, records = timed("fp32", [1, 1, 1]), timed("control", [1, 2.8, 1.01])
    Path("c/sharing.json").unlink()
    unseen = cost_of(baseline, records, "fp32")
    expected = stats.ttest_1samp(-np.log([1, 2.8, 1.01]), 0).confidence_interval()
    assert (unseen.speed.low, unseen.speed.high) == pytest.approx(np.exp(expected))
    assert re.search(r"0\.71 .* no clear difference.* not recorded", unseen.sentence)

    Sharing(side_by_side=[], other_work={"control-seed2": 0.5}).write(Path("c/sharing.json"))
    seen = cost_of(baseline, timed("control", [1, 2.8, 1.01]), "fp32")
    assert seen.speed.seeds == [1, 3] and "leaves out 1 of 3 seeds" in seen.sentence


def test_a_run_is_not_marked_as_shared_because_another_comparison_has_one_of_its_name(cli, compared):
    shutil.copytree(compared, "d")
    Sharing(side_by_side=["fp32-seed1"], other_work={}).write(Path("c/sharing.json"))
    Path("d/sharing.json").unlink()
    cli("report", "c/fp32-seed1", "d/fp32-seed1", "--output", "t.md")
    row = next(line for line in Path("t.md").read_text().splitlines() if "Tokens per second" in line)
    assert ["shared" in cell for cell in row.split("|")[2:4]] == [True, False]


def test_a_mode_with_narrow_operands_is_emulated_even_on_half_units(compared, monkeypatch):
    record = record_of(ComparisonFolder(compared).run("fp32", 1))
    assert not is_emulated(record)
    monkeypatch.setitem(MODES, "fp32", replace(MODES["fp32"], operands=Roles(BFLOAT16, BFLOAT16, BFLOAT16)))
    assert is_emulated(record_of(record.run))


@pytest.mark.parametrize(("has_bfloat16", "lacking"), [(True, "float16"), (False, "bfloat16, float16")])
def test_the_note_names_only_the_units_that_were_lacking(compared, has_bfloat16, lacking):
    records = []
    for seed, mode in enumerate(["fp16", "bf16"], 1):
        run = ComparisonFolder(compared).run("fp32", seed)
        kept = summary(run.path)
        kept["hardware"]["half_units"] = {"float16": False, "bfloat16": has_bfloat16}
        (run.path / "summary.json").write_text(json.dumps(kept))
        recipe = run.path / "recipe.toml"
        recipe.write_text(recipe.read_text().replace('mode = "fp32"', f'mode = "{mode}"'))
        records.append(record_of(run))
    note = hardware_note({"fp32": [record_of(ComparisonFolder(compared).run("fp32", 3))], "half": records})
    assert f"Matmuls in {lacking} are emulated" in note and "of half say" in note and "fp32" not in note


def test_runs_side_by_side_give_no_speed_and_import_nothing_from_the_working_folder(cli, tiny, monkeypatch):
    Path("click.py").write_text("raise SystemExit(9)")
    Path("slow.toml").write_text("optimizer.lr = 1e-4")
    options = sets("search.max_length=4")
    cli("compare", tiny, "--precision=fp32,slow.toml", "--seeds=1", "--jobs=2", "--device=cpu", "--out=c", *options)
    out = cli("compare", "--out", "c").out  # it remembers
    assert "speed is not known, because the runs shared the cores" in out and "(shared)" in out
    assert modes_of("c")["slow"]["speed_ratio"] is None and summary("c/slow-seed1")["status"] == "finished"
    cli("report", "c/fp32-seed1", "c/slow-seed1")
    assert "shared the cores" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("device", "gpus", "jobs", "nproc", "expected"),
    [
        ("cuda", 4, 3, 1, "cuda:0 cuda:1 cuda:2"),
        ("cuda", 5, 3, 2, "cuda:0 cuda:2 cuda:0"),
        ("cuda:1", 4, 2, 1, "cuda:1 cuda:1"),
        ("cpu", 4, 2, 1, "cpu cpu"),
    ],
)
def test_jobs_spread_over_the_gpus(device, gpus, jobs, nproc, expected):
    assert devices_for(device, gpus, jobs, nproc) == expected.split()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_work_that_is_not_ours_is_seen():
    code = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ninput()"
    watch = LoadWatch()
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert watch.share_of_others() * core_count() > 0.02  # it counts as ours only once it has been waited for
        other.communicate(b"\n")
