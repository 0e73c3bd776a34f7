import json
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from runs import column, command, contents, events, interrupt_at, sets, started, summary, wait_for_update
from safetensors.torch import load_file
from toys import CPU_MODES, MAIN_MODES

from fpharness.machine.signals import deferred_signals
from fpharness.observer import SILENT
from fpharness.optim.adam_state import second_moments
from fpharness.translation.recipe import files
from fpharness.translation.training.optimizers import saved_states
from fpharness.translation.training.request import Request
from fpharness.translation.training.session import Session

ROUGH = sets("precision.init_scale=1048576", "precision.growth_interval=4", "train.checkpoint_every=5")
LONG = [*ROUGH, *sets("train.max_updates=60")]


def story(run):
    """The log, without what depends on the clock or on being interrupted."""
    kept = (event for event in events(run) if event["event"] not in ("start", "checkpoint"))
    return [{key: value for key, value in event.items() if key not in ("elapsed", "seconds")} for event in kept]


def assert_same_run(run, unbroken):
    assert summary(run)["weights_sha256"] == summary(unbroken)["weights_sha256"]
    assert summary(run)["test"] == summary(unbroken)["test"]
    assert story(run) == story(unbroken)


@pytest.mark.parametrize("mode", MAIN_MODES)
def test_a_run_killed_in_mid_epoch_resumes_exactly(cli, tiny, mode):
    with started("train", tiny, "--precision", mode, "--out", "run", *LONG) as process:
        wait_for_update(process, "run", 13)
    assert not Path("run/summary.json").exists()
    assert "last good checkpoint" in cli("train", "--resume", "--out", "run").err
    cli("train", tiny, "--precision", mode, "--out", "unbroken", *LONG)
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1], ids=lambda number: number.name)
def test_a_signal_saves_and_prints_the_command_that_resumes(cli, tiny, number):
    with started("train", tiny, "--precision", "fp16", "--out", "my run", *LONG) as process:
        wait_for_update(process, "my run", 3)
        process.send_signal(signal.SIGSTOP)
        assert "Another process is writing" in cli("train", "--resume", "--out", "my run", status=2).err
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        _, message = process.communicate(timeout=120)
    assert process.returncode == 128 + number and "Traceback" not in message
    assert events("my run")[-1]["event"] == "checkpoint"
    cli(*shlex.split(message.split("To go on: fpharness ")[1]))
    cli("train", tiny, "--precision", "fp16", "--out", "unbroken", *LONG)
    assert_same_run("my run", "unbroken")


def test_a_closed_terminal_saves_though_nothing_can_be_printed(tiny):
    ours, theirs = os.openpty()
    arguments = command("train", tiny, "--out", "run", *LONG, *sets("train.max_updates=100000", "validation.every=1"))
    with subprocess.Popen(arguments, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            wait_for_update(process, "run", 2)
            os.close(ours)
            os.close(theirs)
            wait_for_update(process, "run", Path("run/events.jsonl").read_text().count('"step"') + 3)
            process.send_signal(signal.SIGHUP)
            assert process.wait(120) == 128 + signal.SIGHUP
        finally:
            process.kill()
    assert events("run")[-1]["event"] == "checkpoint"


@pytest.mark.parametrize(("handler", "heard"), [(signal.SIG_IGN, 0), (signal.SIG_DFL, signal.SIGHUP)])
def test_a_hang_up_that_nohup_ignores_stays_ignored(handler, heard):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        with deferred_signals() as stop:
            signal.raise_signal(signal.SIGHUP)
        assert (stop.signal_number, signal.getsignal(signal.SIGHUP)) == (heard, handler)
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("technique", ["optimizer.sam_rho=0.05", "optimizer.balance=true"])
@pytest.mark.parametrize("mode", CPU_MODES)
def test_techniques_combine_with_accumulation_and_resume_exactly(cli, tiny, monkeypatch, mode, technique):
    options = sets(
        technique,
        "optimizer.sam_interval=2",
        "train.accumulate=2",
        "train.max_updates=8",
        "precision.on_overflow=retry",
    )
    arguments = ("train", tiny, "--precision", mode, "--no-eval", *ROUGH, *options)
    cli(*arguments, "--out", "unbroken")
    interrupt_at(monkeypatch, events("unbroken", "step")[6]["attempt"])
    cli(*arguments, "--out", "run", status=130)
    assert "at update 5" in cli(*arguments, "--out", "run", "--resume").err
    assert_same_run("run", "unbroken")


@pytest.fixture
def unbroken(cli, tiny):
    cli("train", tiny, "--out", "unbroken", *ROUGH)
    return "unbroken"


def test_a_kill_in_the_middle_of_a_save_costs_only_that_checkpoint(cli, tiny, unbroken):
    script = """
import os, signal
from fpharness.cli.main import main
from fpharness.translation.stored import tensor_file
real = tensor_file.save_file
def dying(tensors, path):
    real(tensors, path)
    if "00000010" in str(path):
        os.kill(os.getpid(), signal.SIGKILL)
tensor_file.save_file = dying
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "train", tiny, "--out", "run", *ROUGH], capture_output=True)
    assert done.returncode == -signal.SIGKILL
    assert "at update 5" in cli("train", "--resume", "--out", "run").err
    assert_same_run("run", unbroken)
    assert not list(Path("run/checkpoints").glob(".*"))


@pytest.mark.parametrize("name", ["weights.safetensors", "optimizer.safetensors", "state.json"])
def test_a_truncated_newest_checkpoint_is_passed_over(cli, unbroken, name):
    shutil.copytree(unbroken, "run")
    for path in (Path("run/checkpoints/attempt-00000012", name), Path("run/events.jsonl")):
        path.write_bytes(path.read_bytes()[:-40])
    message = cli("train", "--resume", "--out", "run").err
    assert "attempt-00000012 is damaged" in message and "at update 11" in message
    assert_same_run("run", unbroken)


def test_a_full_disk_leaves_a_run_that_resumes(cli, tiny, unbroken, monkeypatch):
    interrupt_at(monkeypatch, 7)
    cli("train", tiny, "--out", "run", *ROUGH, status=130)
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # noqa: E731
    with started("train", "--resume", "--out", "run", preexec_fn=limit) as process:
        _, message = process.communicate(timeout=120)
    assert process.returncode == 1 and "--resume" in message and "Traceback" not in message
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["attempt-00000005"]
    assert "at update 5" in cli("train", "--resume", "--out", "run").err
    assert_same_run("run", unbroken)


def test_a_run_that_died_before_its_first_checkpoint_starts_over(cli, tiny, unbroken, monkeypatch):
    interrupt_at(monkeypatch, 3)
    cli("train", tiny, "--out", "run", *ROUGH, status=130)
    assert "no whole checkpoint yet" in cli("evaluate", "run", status=2).err
    assert "from the start" in cli("train", "--resume", "--out", "run").err
    assert_same_run("run", unbroken)


def test_changed_data_or_a_changed_model_is_refused_and_moved_data_is_not(cli, tiny):
    shutil.copytree(tiny.parent, "data")
    cli("train", "data/tiny.toml", "--out", "run", "--no-eval")
    before, resume = contents("run"), ("train", "--resume", "--out", "run")
    assert "model.hidden_size from 24 to 32" in cli(*resume, *sets("model.hidden_size=32"), status=2).err
    Path("data/tiny.toml").write_text(tiny.read_text().replace("layers = 2", "layers = 3"))
    assert "model.layers from 2 to 3" in cli(*resume, "data/tiny.toml", status=2).err
    Path("data/train.de").write_text(Path("data/train.de").read_text().replace("Hund", "Dackel"))
    assert "train data has changed" in cli(*resume, status=2).err
    assert contents("run") == before
    cli(
        *resume,
        "--train-src",
        tiny.parent / "train.en",
        "--train-tgt",
        tiny.parent / "train.de",
        *sets("train.max_updates=13"),
    )
    assert (summary("run")["updates"], summary("run")["test"]) == (13, None)


@pytest.mark.parametrize(("first", "second"), [("fp32", "fp16"), ("fp16", "fp16-pure"), ("fp16-pure", "amp-bf16")])
def test_another_precision_keeps_the_moments_and_the_schedule(cli, tiny, unbroken, monkeypatch, first, second):
    interrupt_at(monkeypatch, 7)
    cli("train", tiny, "--precision", first, "--out", "run", *sets("train.checkpoint_every=5"), status=130)
    cli("train", "--resume", "--out", "run", "--precision", second)
    assert column("run", "lr") == column(unbroken, "lr")
    assert summary("run")["precisions_used"] == [first, second]
    ours, theirs = (load_file(f"{run}/checkpoints/attempt-00000012/optimizer.safetensors") for run in ("run", unbroken))
    assert ours["step/classifier.bias"] == 12
    moments = (second_moments(dict(saved_states(state, {"classifier.bias": "v"})))["v"] for state in (ours, theirs))
    torch.testing.assert_close(*(v.sum() for v in moments), rtol=0.03, atol=0)


def test_more_updates_run_at_the_final_rate_unless_a_new_one_is_set(cli, unbroken):
    rates = column(unbroken, "lr")
    cli("train", "--resume", "--out", unbroken, *sets("train.max_updates=15"))
    assert column(unbroken, "lr") == rates + rates[-1:] * 3
    shutil.copytree(unbroken, "again")
    cli("train", "--resume", "--out", "again", *sets("train.max_updates=17", "optimizer.lr=0.001"))
    assert column("again", "lr") == rates + rates[-1:] * 3 + [0.001] * 2
    cli("train", f"{unbroken}/recipe.toml", "--out", "repeated")
    assert summary("repeated")["weights_sha256"] == summary(unbroken)["weights_sha256"]


def test_a_resume_that_would_harm_or_mislabel_a_finished_run_is_refused(cli, trained):
    resume, recipe = ("train", "--resume", "--out", trained), (trained / "recipe.toml").read_text()
    assert "no updates left" in cli(*resume, "--precision", "fp16", status=2).err
    (trained / "recipe.toml").write_text(recipe.replace("seed = 1", "seed = 2"))
    assert "seed from 1 to 2" in cli(*resume, status=2).err
    (trained / "recipe.toml").write_text(recipe)
    for path in trained.glob("checkpoints/*/optimizer.safetensors"):
        path.unlink()
    before = contents(trained)
    assert "--init-from" in cli(*resume, status=2).err
    assert contents(trained) == before


def test_after_updates_without_validation_the_last_weights_are_used(cli, trained):
    cli("train", "--resume", "--out", trained, "--no-eval", *sets("train.max_updates=152"))
    assert "last weights (update 152)" in cli("evaluate", trained).err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_corpus_whose_path_is_not_utf8_resumes(tiny):
    folder = shutil.copytree(tiny.parent, os.fsdecode(b"caf\xe9"))
    for request in (
        Request(f"{folder}/tiny.toml", out=Path("run")),
        Request(None, {"train.max_updates": 13}, Path("run"), True),
    ):
        Session(request, SILENT).train()
    assert summary("run")["updates"] == 13


def test_a_run_resumes_by_its_shipped_name_after_an_upgrade_changed_that_recipe(cli, tiny, monkeypatch):
    shutil.copytree(tiny.parent, "shipped")
    monkeypatch.setattr(files, "SHIPPED", Path("shipped").resolve())
    cli("train", "tiny", "--out", "run", "--no-eval")
    recipe = Path("shipped/tiny.toml")
    recipe.write_text(recipe.read_text().replace("hidden_size = 24", "hidden_size = 32"))
    longer = ("--out", "run", "--resume", *sets("train.max_updates=14"))
    assert "model.hidden_size from 24 to 32" in cli("train", recipe, *longer, status=2).err
    cli("train", "tiny", *longer)
    assert summary("run")["updates"] == 14


def test_the_closing_line_names_the_precisions_that_the_updates_used(cli, tiny):
    def train(updates, *options):
        return cli("train", *options, "--out", "run", "--no-eval", *sets(f"train.max_updates={updates}"))

    switch = sets("precision.switch_at=2", "precision.switch_to=bf16")
    assert "Trained in fp32: 2 updates" in train(2, tiny, "--precision", "fp32", *switch).out
    said = train(4, "--resume", "--precision", "fp8")  # the switch has passed, so no update runs in fp8
    assert "switching to bf16" in said.err and "Trained in fp32, after update 2 in bf16: 4 updates" in said.out
    said = train(6, "--resume", "--precision", "fp8", *sets("precision.switch_at=5"))
    assert "in fp32, after update 2 in bf16, after update 4 in fp8, after update 5 in bf16: 6" in said.out


@pytest.mark.parametrize(
    ("first", "second", "history"),
    [
        (("--precision", "fp32"), ("--precision", "bf16"), "fp32, after update 3 in bf16"),
        (("--layer", "decoder=bf16"), sets("precision.layers=none"), "fp32 (decoder in bf16), after update 3 in fp32"),
        (
            sets("precision.switch_at=1", "precision.switch_to=bf16"),
            sets("precision.switch_at=none", "precision.switch_to=none"),
            "fp32, after update 1 in bf16, after update 3 in fp32",
        ),
    ],
)
def test_no_precision_is_credited_with_a_run_that_a_resume_changed(cli, tiny, first, second, history):
    def train(out, updates, *options):
        return cli("train", *options, "--out", out, *sets(f"train.max_updates={updates}", "search.max_length=2"))

    train("plain", 3, tiny)
    train("plain", 4, "--resume")
    train("mixed", 3, tiny, *first)
    said = train("mixed", 4, "--resume", *second).err
    assert "from update 4" in said and f"So far, it has trained in {history.rpartition(', after')[0]}." in said
    assert summary("mixed")["precision_history"] == history and "precision_history" not in summary("plain")
    assert json.loads(Path("mixed/evidence.json").read_text())["coverage"]["share"] == pytest.approx(1 / 4, abs=0.01)
    cli("report", "plain", "mixed", "--output", "table.md")
    cli("report", "plain", "mixed")
    assert Path("report.html").read_text("utf-8").count("the last precision throughout") == 1
    table = Path("table.md").read_text()
    assert f"| {history} (mixed) |" in table and "mixed was resumed in another precision" in table
