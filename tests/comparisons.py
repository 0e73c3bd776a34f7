"""Helpers and fixtures that make tiny comparisons, and read what they wrote."""

import io
import json
import os
import runpy
import shutil
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
from runs import sets

from fpharness import opened_files
from fpharness.cli.main import run


def _train_here(arguments, environment, log):
    opened_files.forget()  # as in a new process
    with redirect_stdout(io.StringIO()) as text, redirect_stderr(text):
        status = run(arguments)
    log.write(text.getvalue().encode())
    return Mock(returncode=status, poll=lambda: status)


def in_this_process():
    """Run a recipe's jobs in this process, which saves the seconds that a new process takes to import torch."""
    return patch("fpharness.translation.experiments.compare.job.start_child", _train_here)


def _script_here(command, env, stdout, **_):
    text, status = io.StringIO(), 0
    opened_files.forget()  # as in a new process
    with patch.dict(os.environ, env), patch("sys.argv", command[1:]), redirect_stdout(text), redirect_stderr(text):
        try:
            runpy.run_path(command[1], run_name="__main__")
        except Exception:
            traceback.print_exc()
            status = 1
    stdout.write(text.getvalue().encode())
    return Mock(returncode=status, poll=lambda: status)


def scripts_in_this_process():
    """Run the jobs of a command of the form ``python SCRIPT ARGUMENTS`` in this process."""
    return patch("fpharness.compare.script.job.subprocess", Mock(Popen=_script_here))


@pytest.fixture
def here():
    with in_this_process():
        yield


@pytest.fixture(scope="session")
def _compared(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    (folder / "crippled.toml").write_text('[precision]\nmode = "fp16"\npolicy = "static"\ninit_scale = 1e-7\n')
    arguments = ["compare", str(tiny), "--precision", f"fp32,control,{folder / 'crippled.toml'}", "--device", "cpu"]
    options = sets("train.max_updates=100", "validation.every=100", "search.max_length=20")
    options += sets("train.dropout_masks=torch")  # with these masks, BLEU also separates the arms of so short a run
    with in_this_process():
        assert run([*arguments, "--out", str(folder / "c"), *options]) == 0
    (folder / "crippled.toml").unlink()  # the comparison must continue without the arm's file
    return folder / "c"


@pytest.fixture
def compared(_compared, here):
    """A copy of a finished comparison of fp32, control and a crippled fp16, with three seeds."""
    return Path(shutil.copytree(_compared, "c"))


def result_of(folder):
    return json.loads(Path(folder, "comparison.json").read_text())


def modes_of(folder):
    return result_of(folder)["modes"]


def losses_of(folder):
    return {label: figures["held_out_loss"] for label, figures in modes_of(folder).items()}


def edit_json(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))
