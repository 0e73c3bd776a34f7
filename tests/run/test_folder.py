import json
import shutil
from pathlib import Path

import pytest
from runs import contents, sets, summary

from fpharness.run.files.folder import RunFolder
from fpharness.run.files.summary import summarize_log
from fpharness.translation.models import layers
from fpharness.translation.stored.opening import overlap_with

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


def test_a_newer_format_is_refused(cli, trained):
    info = json.loads((trained / "run.json").read_text())
    (trained / "run.json").write_text(json.dumps({"format_version": 2, "title": info["name"]}))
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
    assert overlap_with(RunFolder.open("run"), Path("data/train.en").read_text().splitlines()[:3]) == 3
    cli("train", "--resume", "--out", "run", *sets(f"train.max_updates={stored['updates'] + 5}"))
    assert summary("run")["validation_loss"] == pytest.approx(stored["validation_loss"], rel=0.02)


def test_a_run_from_before_hashed_masks_keeps_torchs(cli, monkeypatch, trained):
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    monkeypatch.setattr(layers, "dropout", lambda values, p, hashed: asked.append(hashed) or values)
    for run, hashed in (("run", False), (trained, True)):
        asked = []
        cli("train", "--resume", "--out", run, *sets(f"train.max_updates={summary(run)['updates'] + 1}"))
        assert set(asked) == {hashed}
    assert (
        "dropout_masks" in cli("train", "--resume", "--out", "run", *sets("train.dropout_masks=hashed"), status=2).err
    )


def test_stored_records_come_back_typed_and_with_the_same_keys():
    run, stored = RunFolder.open(FIXTURE / "run"), summary(FIXTURE / "run")
    found = run.summary()
    assert (run.info().name, found.hardware.threads, found.best_validation.update) == ("tiny", 1, 120)
    assert found.scores_on("test").of("chrf") == stored["test"]["chrf"]
    assert json.loads(found.to_json()) == stored
    assert json.loads(summarize_log(run.events()).to_json()).items() <= stored.items()


def test_unknown_keys_do_no_harm_and_outlast_a_resume(cli, trained):
    for path in (trained / "run.json", trained / "summary.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"later": [1]}))
    cli("train", "--resume", "--out", trained)
    assert json.loads((trained / "run.json").read_text())["later"] == [1]


@pytest.mark.parametrize("name", ["run.json", "summary.json", "events.jsonl"])
@pytest.mark.parametrize("text", ["[]\n", "{}\n"])
def test_a_damaged_file_gets_one_message_and_is_left_alone(cli, trained, name, text):
    with (trained / name).open("a" if name == "events.jsonl" else "w") as file:
        file.write(text)
    before = contents(trained)
    for arguments in (("report",), ("train", "--resume", "--out")):
        assert f"{name} is damaged" in cli(*arguments, trained, status=2).err
    assert contents(trained) == before


def test_the_folder_alone_knows_its_training_sentences_in_any_case_and_spacing(trained, tiny):
    run, known = RunFolder.open(trained), (tiny.parent / "train.en").read_text().splitlines()
    assert overlap_with(run, [*known, known[0].lower().replace(".", " ."), "A new sentence.", ""]) == len(known) + 1
    assert overlap_with(RunFolder.open(FIXTURE / "run"), known) == 0
