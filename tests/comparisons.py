"""Making tiny comparisons, and reading what they wrote."""

import io
import json
import os
import runpy
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import Mock, patch

from fpharness import opened_files
from fpharness.cli.main import run


def _train_here(arguments, environment, log):
    with redirect_stdout(io.StringIO()) as text, redirect_stderr(text):
        status = run(arguments)
    log.write(text.getvalue().encode())
    return Mock(returncode=status, poll=lambda: status)


def in_this_process():
    """A comparison's runs then spare the seconds that a new process takes to import torch."""
    return patch("fpharness.translation.experiments.compare.jobs.start_child", _train_here)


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
    """Likewise for a command of the form ``python SCRIPT ARGUMENTS``."""
    return patch("fpharness.translation.experiments.compare.script_job.subprocess", Mock(Popen=_script_here))


def result_of(folder):
    return json.loads(Path(folder, "comparison.json").read_text())


def modes_of(folder):
    return result_of(folder)["modes"]


def losses_of(folder):
    return {label: figures["held_out_loss"] for label, figures in modes_of(folder).items()}


def edit_json(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))
