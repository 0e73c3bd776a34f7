"""`translate --output` and `score --output`: stopping, going on, and compression."""

import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest
from runs import started

from fpharness.cli import streaming
from fpharness.cli.display import Display
from fpharness.cli.output_file import OutputFile
from fpharness.translation.data.formats.files import lines_of

TRANSLATE = ("translate", "trained", "--input", "in.en", "--set", "search.max_length=6")
OUT = ("--output", "out.de")


@pytest.fixture(autouse=True)
def lines(trained, monkeypatch):
    """An input of 26 lines, one of them blank. In this process, a chunk has 10 lines."""
    monkeypatch.setattr(streaming, "_LINES_AT_ONCE", 10)
    lines = ["\n", *(trained / "test.src").read_text().splitlines(True)]
    Path("in.en").write_text("".join(lines))
    return lines


@pytest.fixture
def stop(cli, monkeypatch):
    """Runs a command, and interrupts it once it has written two chunks."""
    real = OutputFile.add

    def add(file, chunk, text):
        if file.done == 20:
            raise KeyboardInterrupt
        real(file, chunk, text)

    def call(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(OutputFile, "add", add)
            assert "20 lines" in cli(*arguments, status=130).err
        return next(Path().glob("*.partial"))

    return call


def files():
    return sorted(path.name for path in Path().iterdir() if path.is_file())


@pytest.mark.parametrize(
    "command",
    [
        (*TRANSLATE, "--n-best", 3),
        (*TRANSLATE, "--sample", "--n-best", 2, "--json"),
        (*TRANSLATE, "--precision", "fp8-delayed", "--beam-size", 1, "--json"),
        ("score", "trained", "--src", "in.en", "--tgt", "in.en", "--json"),
    ],
    ids=["n-best", "sampling", "fp8", "score"],
)
def test_a_stopped_command_goes_on_to_the_result_of_an_unbroken_one(cli, stop, command):
    Path("out.de").write_text("earlier work")
    Path("out.de").chmod(0o600)
    stop(*command, *OUT)
    assert Path("out.de").read_text() == "earlier work"
    assert "from line 21" in cli(*command, *OUT).err
    assert Path("out.de").read_text() == cli(*command).out
    assert files() == ["in.en", "out.de"] and Path("out.de").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "change",
    ["--seed=2", "--temperature=2", "--json", "--precision=bf16", "--set=search.max_length=4", "--ensemble=trained"],
)
def test_lines_from_other_settings_are_never_joined(cli, stop, change):
    stop(*TRANSLATE, "--sample", *OUT)
    assert "from line 1," in cli(*TRANSLATE, "--sample", change, *OUT).err
    assert Path("out.de").read_text() == cli(*TRANSLATE, "--sample", change).out and files() == ["in.en", "out.de"]


def test_lines_from_a_model_that_has_trained_on_are_never_joined(cli, stop):
    command = (*TRANSLATE, "--checkpoint=last", "--json")
    stop(*command, *OUT)
    cli("train", "--resume", "--out", "trained", "--set=train.max_updates=151", "--no-eval")
    assert "from line 1," in cli(*command, *OUT).err and Path("out.de").read_text() == cli(*command).out


def test_a_mistyped_command_loses_no_lines_and_the_batch_size_may_change(cli, stop):
    stop(*TRANSLATE, *OUT)
    stop(*TRANSLATE, "--sample", *OUT)
    assert "from line 21" in cli(*TRANSLATE, "--batch-size=3", *OUT).err
    assert Path("out.de").read_text() == cli(*TRANSLATE).out


@pytest.mark.parametrize(("edited", "first"), [(5, 1), (115, 111), (125, 121)])
def test_an_edited_input_is_translated_from_the_chunk_of_the_edit(cli, lines, monkeypatch, edited, first):
    lines = [*lines[:10], *["\n"] * 100, *lines[10:]]
    Path("in.en").write_text("".join(lines))
    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "_finish", lambda _: signal.default_int_handler(signal.SIGINT, None))
        cli(*TRANSLATE, "--json", *OUT, status=130)
    lines[edited] = "A cow.\n"
    Path("in.en").write_text("".join(lines))
    assert f"from line {first}" in cli(*TRANSLATE, "--json", *OUT).err
    assert Path("out.de").read_text() == cli(*TRANSLATE, "--json").out


@pytest.mark.parametrize("suffix", ["", "-log"])
def test_a_file_that_was_cut_short_is_used_as_far_as_it_is_whole(cli, stop, suffix):
    damaged = Path(f"{stop(*TRANSLATE, *OUT)}{suffix}")
    damaged.write_bytes(damaged.read_bytes()[:-1])
    assert "from line 11" in cli(*TRANSLATE, *OUT).err and Path("out.de").read_text() == cli(*TRANSLATE).out


def test_a_full_disk_keeps_the_finished_lines(cli):
    whole, limits = cli(*TRANSLATE, "--json").out, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) // 2, limits[1]))
    try:
        said = cli(*TRANSLATE, "--json", *OUT, status=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "10 lines" in said and not Path("out.de").exists()
    assert "from line 11" in cli(*TRANSLATE, "--json", *OUT).err and Path("out.de").read_text() == whole


def test_a_killed_command_that_read_a_pipe_goes_on(cli, lines, monkeypatch):
    monkeypatch.setattr(streaming, "_LINES_AT_ONCE", 256)
    Path("in.en").write_text(text := "".join([*lines, *["\n"] * 230, *lines]))
    with started(*TRANSLATE, "--input=-", "--batch-size=8", *OUT, stdin=subprocess.PIPE) as process:
        process.stdin.write(text)
        process.stdin.flush()
        while not any(path.stat().st_size for path in Path().glob("*.partial-log")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        assert "Another process" in cli(*TRANSLATE, *OUT, status=2).err
    assert not Path("out.de").exists() and "from line 257" in cli(*TRANSLATE, *OUT).err
    assert Path("out.de").read_text() == cli(*TRANSLATE).out and files() == ["in.en", "out.de"]


def test_a_link_keeps_its_file_until_the_output_is_complete(cli, stop):
    Path("real.de").write_text("earlier work")
    Path("out.de").symlink_to("real.de")
    stop(*TRANSLATE, *OUT)
    assert Path("real.de").read_text() == "earlier work"
    cli(*TRANSLATE, *OUT)
    assert Path("out.de").is_symlink() and Path("real.de").read_text() == cli(*TRANSLATE).out


def test_a_file_that_is_already_open_is_appended_to(cli):
    with Path("log").open("a") as log:
        print("earlier work", file=log, flush=True)
        Path("stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        cli(*TRANSLATE, "--output", "stdout")
        assert os.path.samestat(os.fstat(log.fileno()), Path("log").stat())
    assert Path("log").read_text() == "earlier work\n" + cli(*TRANSLATE).out


def test_the_finished_lines_may_not_be_the_input(cli, stop):
    partial = stop(*TRANSLATE, *OUT)
    assert "overwrite the input" in cli(*TRANSLATE, "--input", partial, *OUT, status=2).err and partial.exists()


@pytest.mark.parametrize(
    ("suffix", "magic"), [("gz", b"\x1f\x8b"), ("BZ2", b"BZh"), ("xz", b"\xfd7zXZ"), ("zst", b"(\xb5/")]
)
def test_the_suffix_chooses_the_compression(cli, stop, suffix, magic):
    stop(*TRANSLATE, "--output", name := f"out.{suffix}")
    cli(*TRANSLATE, "--output", name)
    assert Path(name).read_bytes().startswith(magic) and files() == ["in.en", name]
    assert list(lines_of(name)) == cli(*TRANSLATE).out.splitlines()


@pytest.mark.parametrize("name", ["out.zip", "out.tar.gz"])
def test_plain_text_is_not_written_under_the_name_of_an_archive(cli, name):
    assert "archive" in cli(*TRANSLATE, "--output", name, status=2).err and files() == ["in.en"]


def test_the_bar_runs_once_through_the_whole_file(cli, stop, monkeypatch):
    stop(*TRANSLATE, *OUT)
    seen = []
    monkeypatch.setattr(Display, "progress", lambda _, task, done, total: seen.append((done, total)))
    cli(*TRANSLATE)
    cli(*TRANSLATE, *OUT, "--batch-size=3")
    assert seen == [(10, 26), (20, 26), (26, 26), (23, 26), (26, 26)]
