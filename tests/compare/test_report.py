import csv
import html
import re
import shlex
import tracemalloc
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from comparisons import edit_json, losses_of

from fpharness.compare.report.plots import extremes, skip_marks
from fpharness.compare.results import history
from fpharness.run.files.events import Skip, Step
from fpharness.run.files.folder import RunFolder
from fpharness.translation.experiments.records import record_of

STEP = Step(2.0, 1e-3, 1.0, 1024.0, 0, 100, 0.5, 0.1, None, {})
SKIP = Skip("gradient", ["w"], 2048.0, 1024.0, {}, 0, True, False, 0.25)


def test_a_long_log_keeps_its_sums_its_spike_and_its_skips(monkeypatch):
    monkeypatch.setattr(history, "MOST_BINS", 1024)
    builder = history.HistoryBuilder()
    for update in range(1, 10_002):
        if update in (17, 5003):
            builder.skip(replace(SKIP, attempt=update, update=update))
        builder.step(replace(STEP, update=update, loss=50.0 if update == 7777 else 2.0))
    found = builder.history()
    assert len(found.updates) <= 1024 and found.ends[-1] == 10_001
    assert (found.tokens.sum(), found.skip_seconds.sum(), found.loss.sum()) == (1_000_100, 0.5, 20_050)
    updates, losses = extremes(found.ends, found.highest_loss)
    assert losses.max() == 50 and 0 <= updates[losses.argmax()] - 7777 < found.width
    assert (builder.loss_jump.value, builder.loss_jump.update) == (pytest.approx(48), 7777)
    assert skip_marks([SimpleNamespace(builder=builder)]).tolist() == [[17, 11], [5003, 11]]
    assert np.allclose(found.smoothed(found.seconds, 400), 0.5)


def test_a_records_memory_does_not_grow_with_the_log(trained, monkeypatch):
    monkeypatch.setattr(history, "MOST_BINS", 128)
    held = []
    for steps in (50, 500, 5000):  # the first warms the caches
        (trained / "events.jsonl").write_text((STEP.to_json() + "\n") * steps)
        tracemalloc.start()
        record = record_of(RunFolder(trained))
        held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert record.history.ends[-1] == 5000 and held[2] - held[1] < 4500 * 4


def test_the_page_opens_with_the_answer_and_its_command_and_files_are_the_comparisons(cli, compared):
    page = (compared / "report.html").read_text()
    covered = "in 100% of the matmul FLOPs"
    length = "over 100 updates</small>"
    assert re.search(rf"<h1>.*No worse {length} control<.*Worse {length} crippled, {covered}</span></h1>", page)
    assert re.search(
        rf"<p>Against fp32, .* control is no worse over 100 updates; crippled \(.*\), {covered}, is worse\.", page
    )
    assert RunFolder(compared / "fp32-seed1").info().corpus["val"] in page
    command, arm, settings = map(html.unescape, re.findall(r"<pre[^>]*>(.*?)</pre>", page, re.DOTALL))
    Path("crippled.toml").write_text(arm)
    Path("tiny.toml").write_text(settings)
    assert "9 are done already" in cli(*shlex.split(command)[1:], "--out", compared).err


def test_the_output_follows_its_suffix_and_labels_stay_text(cli, compared):
    label = "=1+1&50%_{x}"
    for path in compared.glob("crippled-seed*"):
        path.rename(path.with_name(path.name.replace("crippled", label)))
    edit_json(compared / "plan.json", modes=["fp32", "control", label])
    for name in ("t.csv", "t.md", "t.tex", "f.svg", "f.pdf", "f.PNG"):
        cli("report", compared, "--output", name)
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert [(row["arm"], row["verdict"]) for row in rows[1:]] == [("control", "no_worse"), (f"'{label}", "worse")]
    assert float(rows[2]["low"]) == losses_of(compared)["crippled"]["low"]
    assert r" & fp32 & control & =1+1\&50\%\_\{x\} \\" in Path("t.tex").read_text()
    assert "| Verdict | baseline | no_worse | worse |" in Path("t.md").read_text()
    assert [Path(name).read_bytes()[:4] for name in ("f.svg", "f.pdf", "f.PNG")] == [b"<?xm", b"%PDF", b"\x89PNG"]
    assert "follows its suffix" in cli("report", compared, "--output", "t.xlsx", status=2).err
    assert "against a baseline" in cli("report", compared / "fp32-seed1", "--output", "one.png", status=2).err
    assert not Path("t.xlsx").exists() and not Path("one.png").exists()


def test_fp16s_range_is_shown_only_where_an_arm_has_fp16(cli, compared):
    cli("report", compared / "fp32-seed1", compared / "control-seed1")
    for words in ("eadroom", "ubnormal"):
        assert words in (compared / "report.html").read_text() and words not in Path("report.html").read_text()


def test_the_remedy_for_too_few_seeds_fits_a_report_on_separate_runs(cli, compared):
    cli("report", compared / "fp32-seed1", compared / "crippled-seed1", "--output", "t.md")
    text = Path("t.md").read_text().replace("\\", "")
    assert "more runs to report" in text and set(re.findall(r"(\w+) --seeds", text)) == {"compare"}
