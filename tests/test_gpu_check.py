"""The shell script that runs the checks on a GPU, here with a pretend torch and pretend benchmarks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

TORCH = """
from types import SimpleNamespace
__version__, cuda = "0.1", SimpleNamespace(is_available=lambda: True, get_device_name=lambda: "GPU")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")
def test_gathered_wheels_replace_installed_packages_and_a_failed_step_does_not_stop_the_next():
    pytest.importorskip("pip")
    for folder in ("scripts", "wheels"):
        Path(folder).mkdir()
    shutil.copy(Path(__file__).parents[1] / "scripts/gpu-check", "scripts")
    with ZipFile("wheels/torch-0.1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("torch.py", TORCH)
        wheel.writestr("torch-0.1.dist-info/METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 0.1\n")
        wheel.writestr("torch-0.1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("torch-0.1.dist-info/RECORD", "")
    Path("benchmarks.py").write_text("import sys; print('ran', sys.argv[-1]); sys.exit(sys.argv[-1] == 'host')")
    environment = {key: value for key, value in os.environ.items() if key != "REPORT"} | {"PYTHON": sys.executable}
    assert subprocess.run(["scripts/gpu-check", "host", "wmt"], env=environment).returncode == 1
    report = Path("gpu-check.txt").read_text()
    assert "torch 0.1" in report and "ran wmt" in report and "Failed: host." in report
