"""Starting a GPU, a process group or a child process. Failures and other systems are simulated with mocks."""

import os
import select
import signal
import subprocess
import sys
import warnings
from subprocess import PIPE
from types import SimpleNamespace

import pytest
import torch

from fpharness.errors import InputError, LostProcessError
from fpharness.machine import launch
from fpharness.machine.devices import choose_device
from fpharness.machine.world import joined_world


def old_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(warnings.warn("The driver is too old", stacklevel=1)))


def old_card(monkeypatch):
    answers = {"is_available": True, "get_arch_list": ["sm_75", "sm_90a"], "get_device_capability": (7, 0)}
    for name, answer in (answers | {"get_device_name": "V100"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.mark.parametrize(("fault", "words"), [(old_driver, "driver is too old"), (old_card, "no kernels for the V100")])
def test_an_unusable_gpu_gets_a_warning_or_an_error(monkeypatch, caplog, fault, words):
    fault(monkeypatch)
    assert choose_device(None).type == "cpu" and words in caplog.text
    with pytest.raises(InputError, match=words):
        choose_device("cuda")


def test_a_machine_without_a_gpu_gets_no_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device(None).type == "cpu" and not caplog.text


def test_a_failure_to_join_the_process_group_gives_its_cause(monkeypatch):
    def without_nccl(*arguments):
        raise RuntimeError("Distributed package doesn't have NCCL built in")

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "init_process_group", without_nccl)
    with pytest.raises(LostProcessError, match="have NCCL built in"), joined_world(torch.device("cpu"), 1):
        pass


@pytest.mark.parametrize(("system", "sent"), [("linux", [signal.SIGINT, signal.SIGTERM]), ("win32", [signal.SIGTERM])])
def test_a_child_is_sent_only_the_signals_that_its_system_has(monkeypatch, system, sent):
    monkeypatch.setattr(launch, "sys", SimpleNamespace(platform=system))
    found = []
    monkeypatch.setattr(launch, "os", SimpleNamespace(killpg=lambda group, number: found.append(number)))
    for number in (signal.SIGINT, signal.SIGTERM):
        launch.pass_on(SimpleNamespace(send_signal=found.append, pid=None), number)
    assert found == sent


def test_a_child_ends_with_its_parent_and_leaves_standard_input_free():
    """On Windows, importing NumPy hangs while another thread reads standard input. Reading it there shows the same."""
    code = "from fpharness.machine.launch import *; follow_parent(); print(os.read(0, 1), flush=True); time.sleep(30)"
    environment = os.environ | {launch._LIFELINE: "1"}
    with subprocess.Popen([sys.executable, "-c", code], stdin=PIPE, stdout=PIPE, env=environment) as child:
        assert select.select([child.stdout], [], [], 30)[0] and child.stdout.readline() == b"b''\n"
        assert child.poll() is None
        child.stdin.close()
        assert child.wait() == 1


def test_windows_is_given_the_program_that_a_shell_would_find(monkeypatch, tmp_path):
    for program in (python := tmp_path / "venv/python", script := tmp_path / "project/train.bat"):
        program.parent.mkdir()
        program.touch(0o755)
    monkeypatch.setenv("PATH", str(python.parent))
    monkeypatch.setattr(launch, "sys", SimpleNamespace(platform="win32"))
    found = [launch.with_program_found([name, "-x"], str(script.parent)) for name in ("python", "./train.bat", "other")]
    assert found == [[str(python), "-x"], [str(script), "-x"], ["other", "-x"]]
