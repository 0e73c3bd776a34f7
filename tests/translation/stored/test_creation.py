import shutil
from pathlib import Path

from runs import sets

from fpharness import storage
from fpharness.run.files.folder import RunFolder

QUICK = ("--no-eval", *sets("train.max_updates=1"))


def test_a_run_killed_at_any_write_of_its_folder_can_start_again(cli, tiny, trained, monkeypatch):
    """Copy the folder at each flush to disk. Each copy is what a kill at that moment would leave."""
    left = []

    def copy(path):
        if Path("run").exists() and not Path("run/events.jsonl").exists():
            left.append(shutil.copytree("run", f"killed-{len(left)}"))

    with monkeypatch.context() as patch:
        patch.setattr(storage, "_sync", copy)
        cli("train", tiny, "--init-from", trained, "--out", "run", *QUICK)
    *unfinished, whole = left
    assert len(unfinished) > 15
    for folder in unfinished:
        RunFolder(Path(folder)).refuse_if_taken()
    assert "without --resume" in cli("train", "--resume", "--out", unfinished[-1], status=2).err
    cli("train", "--resume", "--out", whole)

    files = ("--train-src", tiny.parent / "train.en", "--train-tgt", tiny.parent / "train.de")
    cli("train", *files, "--out", unfinished[-1], *QUICK, *sets("model.hidden_size=8"))
    names = {path.name for path in Path(unfinished[-1]).iterdir()}
    assert "val.src" in names and not names & {"test.src", "initial-weights", ".being-made"}
