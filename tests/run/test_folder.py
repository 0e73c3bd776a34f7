import json
import shutil
from pathlib import Path

import pytest
from runs import sets, summary

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


def test_a_newer_format_is_refused(cli, trained):
    info = json.loads((trained / "run.json").read_text())
    (trained / "run.json").write_text(json.dumps(info | {"format_version": 2}))
    for arguments in (("evaluate",), ("report",), ("replay",), ("train", "--resume", "--out")):
        assert "upgrade fpharness" in cli(*arguments, trained, status=2).err


def test_a_run_of_format_1_opens_whole_and_resumes(cli):
    """Never write this fixture again: it stands for the runs that people have stored."""
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    stored = summary("run")
    now, then = cli("translate", "run", "--input", "run/test.src").out, Path("run/test.hyp").read_text()
    same = [a == b for a, b in zip(now.splitlines(), then.splitlines(), strict=True)]
    assert sum(same) >= 0.8 * len(same)  # another CPU rounds a few near ties the other way
    assert json.loads(cli("replay", "run", "--attempt", 1, "--json").out)["cause"] == "scale_too_high"
    cli("report", "run")
    cli("train", "--resume", "--out", "run")
    assert summary("run")["weights_sha256"] == stored["weights_sha256"]
    cli("train", "--resume", "--out", "run", *sets(f"train.max_updates={stored['updates'] + 5}"))
    assert summary("run")["validation_loss"] == pytest.approx(stored["validation_loss"], rel=0.02)
